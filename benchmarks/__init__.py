"""Benchmarks. Run each as `python -m benchmarks.NAME --help`, with nothing else on the machine."""
