"""Benchmarks of jaxcheck against its peers. Run them with `python -m benchmarks`."""
