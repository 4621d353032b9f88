"""Errors, files, the terminal, signals, the machine's limits, pixels and downloads. No torch."""
