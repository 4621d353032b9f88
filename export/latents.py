"""The latent of a (seed, index) pair, in 32-bit integer arithmetic that any language can repeat."""

import numpy as np
from numpy.typing import NDArray

LIMIT = 2**32  # seeds and indices lie below this
_GOLDEN = np.uint32(0x9E3779B9)  # keeps 0, the fixed point of `_mix`, away from small inputs


def _mix(x: np.ndarray) -> np.ndarray:
    """Apply MurmurHash3's finaliser to uint32 values."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def latents(seed: int, indices: range, size: int) -> NDArray[np.float32]:
    """Return standard normal values, [len(indices), size]. A row depends on its own index alone."""
    image = _mix(_mix(np.array([seed], np.uint32) + _GOLDEN) + np.array(indices, np.uint32))
    slot = _mix(np.arange(2 * size, dtype=np.uint32) + _GOLDEN)
    uniform = (_mix(image[:, None] ^ slot) + 0.5) / LIMIT
    normal = np.sqrt(-2 * np.log(uniform[:, 0::2])) * np.cos(2 * np.pi * uniform[:, 1::2])  # Box-Muller
    return normal.astype(np.float32)
