"""Finding files, opening them, and reading their bytes in blocks."""
