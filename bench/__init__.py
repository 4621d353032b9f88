"""Benchmarks and hardware checks. Nothing here is installed."""
