"""Triton where it is installed. Elsewhere kernels stay plain functions that nothing calls."""

import importlib.util
import os

__all__ = [
    "INSTALLED",
    "INTERPRETED",
    "TensorDescriptor",
    "gdc_launch_dependents",
    "gdc_wait",
    "jit",
    "tl",
    "triton",
]

INSTALLED = importlib.util.find_spec("triton") is not None
INTERPRETED = INSTALLED and os.environ.get("TRITON_INTERPRET") == "1"

if INSTALLED:
    import triton
    import triton.language as tl
    from triton import jit
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor
else:
    triton = tl = TensorDescriptor = gdc_launch_dependents = gdc_wait = None
    jit = staticmethod
