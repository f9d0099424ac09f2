"""Images, as files or arrays of H × W × C values, read in windows; and grey-scale PNG output."""
