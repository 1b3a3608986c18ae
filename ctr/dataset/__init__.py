"""Parsed rows, and the dataset that training reads them from."""
