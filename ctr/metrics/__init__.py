"""Functions of labels and scores, with their intervals."""
