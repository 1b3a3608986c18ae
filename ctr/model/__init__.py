"""The spec, the fitted model and its file."""
