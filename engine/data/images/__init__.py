"""From bytes to pixels. No torch."""
