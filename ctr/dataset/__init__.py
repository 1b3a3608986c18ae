"""Parsed rows, and the datasets that training reads them from: in memory, spilled, or read once."""
