"""Finds files, opens them, and reads their bytes in blocks."""
