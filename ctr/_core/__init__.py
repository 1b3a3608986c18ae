"""Plumbing that every layer shares: compiling, threads, progress, files and state arrays."""
