"""From cells of text to keys, numbers, times, labels, lists and vectors."""
