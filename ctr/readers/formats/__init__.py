"""One reader for each input format. Each turns bytes, a frame or records into a `CellTable`."""
