"""One reader for each input format, from bytes or frames to cells of text."""
