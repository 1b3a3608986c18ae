"""What is checked and corrected in a log before training: leaks, copies, late labels, position and trend."""
