"""Networks, made of the fused blocks."""
