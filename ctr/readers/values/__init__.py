"""Parses cells of text as keys, numbers, times, labels, lists and vectors."""
