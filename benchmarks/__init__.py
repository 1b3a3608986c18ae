"""Benchmarks beside other tools. Each `run(quick)` returns Markdown; see `python -m benchmarks -h`."""
