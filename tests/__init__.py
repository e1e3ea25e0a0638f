"""The Python tests and the benchmarks.

Run a script from the root, as a module: `python -m tests.bench.speed`.
"""
