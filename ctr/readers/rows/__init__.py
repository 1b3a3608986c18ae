"""Applies a schema to cells, to give `Rows`: for files, streams and a request's candidates."""
