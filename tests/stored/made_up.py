"""All that a stored run needs and does not hold: its weights, its images and a user's own networks.

The pinned runs depend on every number here, so add to this file and change nothing in it.
"""

import json
import math
import os
import zlib

import numpy as np
from PIL import Image
from torch import nn


def numbers(name, *shape):
    """Return numbers from 0 to 1 that depend on the name alone. NumPy never changes this generator."""
    return np.random.RandomState(zlib.crc32(name.encode())).random_sample(shape)


def weights(name, shape):
    """Return a tensor's values, at a scale that keeps both the network and its optimiser working."""
    values = numbers(name, *shape)
    if name.split(".")[1:2] == ["v"] or name.endswith(("running_var", "shares")):
        return 0.1 + 0.2 * values
    if len(shape) > 1:
        return (values - 0.5) * math.sqrt(12 / math.prod(shape[1:]))
    return 0.5 + values if name.endswith("weight") else 0.2 * (values - 0.5)


def filled(checkpoint, values=weights):
    """Return a safetensors file with `values` in place of all that was learned. Scalars and counts stay."""
    start = 8 + int.from_bytes(checkpoint[:8], "little")
    result = bytearray(checkpoint)
    for name, entry in json.loads(checkpoint[8:start]).items():
        if entry.get("dtype") == "F32" and entry["shape"]:
            first, last = (start + offset for offset in entry["data_offsets"])
            result[first:last] = values(name, entry["shape"]).astype("<f4").tobytes()
    return bytes(result)


def pixels(name, *shape):
    return (256 * numbers(name, *shape)).astype(np.uint8)


def write_images(root, task):
    """Write two folders of 12 images, as classes or as the halves of pairs. BMP's bytes never vary."""
    for folder in ("input", "target") if task == "translate" else ("cat", "dog"):
        (root / folder).mkdir(parents=True)
        for number in range(12):
            coarse = pixels(f"{folder}{number}", 4, 4, 3)
            Image.fromarray(coarse.repeat(4, 0).repeat(4, 1)).save(path := root / folder / f"{number}.bmp")
            os.utime(path, (1e9, 1e9))
            if task == "paint":
                shape = {"label": folder, "points": [[3, 4], [11, 2 + number], [6, 13]]}
                path.with_suffix(".json").write_text(json.dumps({"shapes": [shape]}))
    return root


def own_networks():
    generator = nn.Sequential(
        nn.ConvTranspose2d(4, 2, 8),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.ConvTranspose2d(2, 3, 4, 2, 1),
        nn.Tanh(),
    )
    discriminator = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 4, 2, 1)),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(128, 1),
        nn.Sigmoid(),
    )
    return {"generator": generator, "discriminator": discriminator}
