"""An estimate of a defect's outline, from its box and the photo."""

import numpy as np
from PIL import Image

from ganforge.data.images.defects import Defect

SIDE = 96  # a larger box is looked at in reduced size
BINS = 8
SMOOTH = 0.015  # the blur of the odds, as a share of the box
THRESHOLD = 0.5  # the log odds that the centre needs; the inscribed ellipse's edge needs 1 more
LEAST = 0.05  # of the box; if less is found, the photo has told nothing


def _from_centre(height: int, width: int) -> np.ndarray:
    """Return each pixel's squared distance from the centre, which is 1 on the inscribed ellipse."""
    down, across = ((2 * np.arange(count) + 1) / count - 1 for count in (height, width))
    return down[:, None] ** 2 + across**2


def outlined(box: Defect, photo: Image.Image) -> Defect:
    """Return the defect with the pixels whose colour and roughness are likelier in its box than around it."""
    from scipy import ndimage

    height, width = box.mask.shape
    start, end = np.array([box.left, box.top]), np.array([box.left + width, box.top + height])
    ring = max(min(width, height) // 3, 4)
    outer = np.clip([start - ring, end + ring], 0, photo.size)
    scale = min(SIDE / max(width, height), 1)
    size = np.ceil((outer[1] - outer[0]) * scale).astype(int).tolist()
    crop = photo.resize(size, Image.Resampling.BOX, tuple(outer.ravel().tolist())).convert("YCbCr")
    luma, blue, red = np.asarray(crop, np.float32).transpose(2, 0, 1)
    (left, top), (right, bottom) = np.floor((start - outer[0]) * scale), np.ceil((end - outer[0]) * scale)
    window = np.s_[int(top) : int(bottom), int(left) : int(right)]
    inside = np.zeros(luma.shape, bool)
    inside[window] = True
    roughness = ndimage.gaussian_filter(np.abs(luma - ndimage.uniform_filter(luma, 3)), 1.5)
    odds = np.zeros(luma.shape)
    for feature in () if inside.all() else (luma, blue, red, roughness):
        bins = ((feature - feature.min()) * BINS / (np.ptp(feature) + 1)).astype(int)
        within, around = (np.bincount(bins[at], minlength=BINS) / at.sum() + 0.01 for at in (inside, ~inside))
        odds += np.log(within / around)[bins]
    odds = ndimage.gaussian_filter(odds[window], SMOOTH * max(odds[window].shape))
    scores = np.asarray(
        Image.fromarray(odds.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    )
    distance = _from_centre(height, width)
    mask = ndimage.binary_fill_holes(scores > THRESHOLD + distance)
    return box._replace(mask=mask if mask.mean() >= LEAST else distance <= 1)
