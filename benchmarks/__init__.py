"""Speed and memory, each beside its peer. Run as `python -m benchmarks.NAME`; docs/benchmarks.md has the method."""
