"""Metrics of labels and scores, with confidence intervals. The inputs are assumed to be valid."""
