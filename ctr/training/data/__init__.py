"""From a log to training rows: loading them, what they are like, and which of them validate."""
