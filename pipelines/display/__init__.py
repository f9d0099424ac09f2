"""What people look at: HTML for notebooks, and pictures."""
