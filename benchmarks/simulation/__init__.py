"""One real rank of a large layout, among simulated ones. `benchmarks/wide.py` runs it."""
