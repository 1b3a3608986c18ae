"""Choosing settings on validation rows. Every trial is run by an evaluator of `evaluator.py`."""
