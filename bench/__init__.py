"""Benchmarks and checks. Each module runs by its own name, whatever its group: `python -m bench.sweep`."""

__path__ += [f"{__path__[0]}/{group}" for group in ("speed", "quality", "checks")]
