"""Benchmarks of what a model learns."""
