"""What every matrix offers: sources, views of them, and their grids."""
