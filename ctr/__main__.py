"""Runs the command line, as `python -m ctr`."""

from ctr.cli import main

if __name__ == "__main__":
    main()
