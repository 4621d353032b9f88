"""Draws from an exported generator with onnxruntime and numpy alone.

python draw.py MODEL.onnx OUT.npy [SEED [INDEX [LABEL]]]
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before the import, or it reports to Microsoft

import numpy as np
import onnxruntime


def mix(x: int) -> int:
    """MurmurHash3's finaliser."""
    x %= 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def latent(seed: int, index: int, size: int) -> np.ndarray:
    """That of `ganforge sample`. If you need not match it, any standard normal values will do."""
    image = mix(mix(seed + 0x9E3779B9) + index)
    u = np.array([mix(image ^ mix(k + 0x9E3779B9)) + 0.5 for k in range(2 * size)]) / 2**32
    return (np.sqrt(-2 * np.log(u[0::2])) * np.cos(2 * np.pi * u[1::2])).astype(np.float32)


def draw(model: str, seed: int = 0, index: int = 0, label: int = 0) -> np.ndarray:
    """uint8 [H, W, C]."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    noise, *conditional = session.get_inputs()
    inputs = {"latent": latent(seed, index, noise.shape[1])[None]}
    if conditional:
        inputs["label"] = np.array([label], np.int64)
    return session.run(["image"], inputs)[0][0]


if __name__ == "__main__":
    np.save(sys.argv[2], draw(sys.argv[1], *map(int, sys.argv[3:])))
