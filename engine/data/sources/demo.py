"""The `demo` set: small landscapes drawn by code, each a pure function of its index."""

import random
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageOps

COUNT = 2048
SIDE = 128

Colour = tuple[int, ...]
# Top of the sky, horizon, sun or moon, land, water.
LIGHTS = (
    ((50, 130, 230), (190, 228, 250), (255, 226, 70), (84, 172, 72), (24, 104, 186)),  # day
    ((96, 62, 150), (255, 168, 88), (255, 240, 180), (92, 104, 54), (74, 56, 128)),  # sunset
    ((10, 14, 52), (52, 74, 140), (240, 240, 222), (30, 78, 66), (14, 32, 84)),  # night
    ((110, 180, 200), (255, 218, 196), (255, 128, 84), (204, 176, 84), (44, 146, 160)),  # dawn
)
PAINTS = ((222, 56, 48), (250, 190, 40), (244, 240, 228), (236, 110, 40))


def _house(pen: ImageDraw.ImageDraw, x: float, y: float, r: float, paint: Colour) -> None:
    pen.rectangle((x - r, y - 1.2 * r, x + r, y), (246, 234, 206))
    pen.polygon([(x - 1.3 * r, y - 1.2 * r), (x, y - 2.3 * r), (x + 1.3 * r, y - 1.2 * r)], (196, 54, 44))
    pen.rectangle((x - 0.7 * r, y - 0.85 * r, x - 0.15 * r, y), (96, 58, 36))
    pen.rectangle((x + 0.2 * r, y - 0.85 * r, x + 0.7 * r, y - 0.35 * r), (70, 130, 200))


def _tree(pen: ImageDraw.ImageDraw, x: float, y: float, r: float, paint: Colour) -> None:
    pen.rectangle((x - 0.2 * r, y - 1.2 * r, x + 0.2 * r, y), (104, 62, 34))
    leaves = (36, 132, 56) if paint == PAINTS[2] else paint
    for dx, dy in ((-0.55, 1.45), (0.55, 1.45), (0, 2.05)):
        pen.circle((x + dx * r, y - dy * r), 0.68 * r, leaves)


def _boat(pen: ImageDraw.ImageDraw, x: float, y: float, r: float, paint: Colour) -> None:
    deck = y - 0.5 * r
    pen.polygon(
        [(x - 1.3 * r, deck), (x + 1.3 * r, deck), (x + 0.85 * r, y), (x - 0.85 * r, y)], (150, 70, 40)
    )
    foot = deck - 0.15 * r
    pen.polygon([(x + 2, foot), (x + 2, foot - 2.1 * r), (x + 1.2 * r, foot)], (250, 250, 246))
    pen.polygon([(x - 2, foot), (x - 2, foot - 1.7 * r), (x - r, foot)], paint)


SUBJECTS: dict[str, Callable[..., None]] = {"boat": _boat, "house": _house, "tree": _tree}
CLASSES = tuple(SUBJECTS)


def draw(index: int) -> Image.Image:
    """Draw a sky, a sun or moon, hills or sea, and one subject of class `index % 3`."""
    rng = random.Random(index)
    subject = CLASSES[index % len(CLASSES)]
    top, low, sun, land, water = (
        tuple(min(max(value + rng.randint(-10, 10), 0), 255) for value in colour)
        for colour in rng.choice(LIGHTS)
    )
    horizon = rng.randint(76, 92)
    picture = Image.new("RGB", (SIDE, SIDE), water if subject == "boat" else land)
    sky = Image.new("RGB", (1, 2), top)
    sky.putpixel((0, 1), low)
    picture.paste(sky.resize((SIDE, horizon), Image.Resampling.BILINEAR))
    pen = ImageDraw.Draw(picture)
    pen.circle((rng.uniform(16, 34), rng.uniform(18, 40)), rng.uniform(10, 14), sun)
    if subject != "boat":
        hill, rise = rng.uniform(0, SIDE), rng.uniform(8, 20)
        far = tuple((2 * a + b) // 3 for a, b in zip(land, top, strict=True))
        pen.chord((hill - 70, horizon - rise, hill + 70, horizon + rise), 180, 360, far)
    SUBJECTS[subject](
        pen, rng.uniform(62, 86), rng.uniform(106, 116), rng.uniform(25, 31), rng.choice(PAINTS)
    )
    return ImageOps.mirror(picture) if rng.random() < 0.5 else picture
