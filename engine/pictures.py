"""uint8 images, [H, W, C], as sheets and PNG files."""

import io
import math

import numpy as np
from PIL import Image

GAP = 2


def sheet(images: np.ndarray) -> np.ndarray:
    """[N, H, W, C] side by side on white, in rows, about as many across as down."""
    count, height, width, channels = images.shape
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    cells = np.full((down * across, height + GAP, width + GAP, channels), 255, np.uint8)
    cells[:count, :height, :width] = images
    rows = cells.reshape(down, across, *cells.shape[1:]).swapaxes(1, 2)
    return rows.reshape(down * (height + GAP), across * (width + GAP), channels)[:-GAP, :-GAP]


def png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(buffer, "PNG")
    return buffer.getvalue()
