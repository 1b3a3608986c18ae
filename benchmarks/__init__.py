"""Benchmarks beside other tools. Each module's `run(quick)` returns Markdown; see `python -m benchmarks -h`."""
