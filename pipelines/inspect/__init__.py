"""Looking at what is stored: `info`, `status` and `verify`."""
