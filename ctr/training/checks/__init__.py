"""What is checked and corrected in a log before training: leaks, copies, counts and position effects."""
