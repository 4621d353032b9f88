"""Judges a generator: quickly while it trains (`monitor`), and thoroughly afterwards (`evaluation`)."""
