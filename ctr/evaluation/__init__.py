"""Offline evaluation of click probabilities, from this library's models or any other tool."""
