"""Applies a schema to tables of cells to give `Rows`, for files, streams and ranking requests."""
