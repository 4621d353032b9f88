import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from ganforge.base.errors import UserError

SIZE = (48, 32)
TURNS = dict(
    zip(
        range(2, 9),
        "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_90 TRANSVERSE ROTATE_270".split(),  # noqa: SIM905
        strict=True,
    )
)


def png(width, height, depth, colour, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    body = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))


@pytest.fixture(params=["cache", "dali"])
def shown(request, user):
    """The first batch of each loader, in name order, given one class folder for each image."""
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")

    def first_batch(**settings):
        dataset = user.open(loader=request.param, **{"size": SIZE, "channels": 3} | settings)
        images, labels = user.batch(dataset.batches(dataset.count, 0), 0)
        return {dataset.classes[label]: image for label, image in zip(labels, images, strict=True)}

    return first_batch


def test_every_encoding_is_what_a_viewer_shows(user, shown):
    scene = user.scene()
    grey, palette, bits = scene.convert("L"), scene.quantize(), scene.convert("1")
    deep = np.asarray(grey).astype(np.uint16) * 257
    bgr = Image.merge("RGB", scene.split()[::-1])
    cases = {
        "plain/a.jpg": (scene, {}, scene),
        "progressive/a.jpg": (scene, {"progressive": True}, scene),
        "grey/a.jpg": (grey, {}, grey),
        "cmyk/a.jpg": (scene.convert("CMYK"), {}, scene),
        "profile/a.jpg": (bgr, {"icc_profile": swapped_profile()}, scene),
        "broken profile/a.jpg": (scene, {"icc_profile": b"junk"}, scene),
        "broken exif/a.jpg": (scene, {"exif": b"Exif\0\0junk"}, scene),
        "misnamed/a.jpg": (user.encoded(scene, "WEBP", lossless=True), {}, scene),
        "palette/a.png": (palette, {}, palette),
        "bits/a.png": (bits, {}, bits),
        "gif/a.gif": (palette, {"save_all": True, "append_images": [bits]}, palette),
        "bmp/a.bmp": (scene, {}, scene),
        "tiff/a.tif": (scene, {"compression": "tiff_lzw"}, scene),
        "avif/a.avif": (scene, {"quality": 100, "subsampling": "4:4:4"}, scene),
        "deep png/a.png": (deep, {}, grey),
        "deep tiff/a.tif": (deep.astype(">u2"), {}, grey),
        "deep colour/a.png": (
            png(*SIZE, 16, 2, (np.asarray(scene).astype(int) * 257).astype(">u2")),
            {},
            scene,
        ),
        "float/a.tif": (deep.astype(np.float32) / 65535, {}, grey),
        "float bytes/a.tif": (grey.convert("F"), {}, grey),
    }
    for name, (content, options, _) in cases.items():
        user.put(name, content, **options)
    images = shown()
    for name, (_, _, expected) in cases.items():
        assert np.abs(images[name.split("/")[0]] - np.asarray(expected.convert("RGB"))).mean() < 1.5, name


def test_rotated_photos_are_upright(user, shown):
    scene = user.scene(size=(192, 96))
    for orientation, undo in TURNS.items():
        exif = Image.Exif()
        exif[274] = orientation
        user.put(f"{orientation}/a.jpg", scene.transpose(Image.Transpose[undo]), exif=exif)
    user.put("xmp/a.jpg", scene.rotate(90, expand=True), xmp=b'<x tiff:Orientation="6"/>')
    user.put("tiff/a.tif", scene.rotate(90, expand=True), tiffinfo={274: 6})
    images = shown()
    assert len(images) == 9
    for name, image in images.items():
        assert np.abs(image - np.asarray(ImageOps.fit(scene, SIZE))).mean() < 1.5, name


def test_reduced_decoding_does_not_shift_the_picture(user, shown):
    edges = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8)).resize((201, 185))
    user.put("1/a.jpg", edges)
    for orientation, undo in TURNS.items():
        exif = Image.Exif()
        exif[274] = orientation
        user.put(f"{orientation}/a.jpg", edges.transpose(Image.Transpose[undo]), exif=exif)
    for name, image in shown(size=(16, 16), channels=1).items():
        assert np.abs(image[..., 0] - np.asarray(ImageOps.fit(edges, (16, 16)))).mean() < 2, name


def test_alpha_is_composited_or_kept_without_its_junk(user, shown):
    pixels = np.zeros((32, 48, 4), np.uint8)
    pixels[:, :16], pixels[:, 16:32], pixels[:, 32:] = (200, 0, 0, 255), (0, 0, 100, 128), (0, 255, 0, 0)
    user.put("a/a.png", pixels)
    user.put("b/a.jpg")
    assert shown()["a"][0, ::16].tolist() == [[200, 0, 0], [127, 127, 177], [255, 255, 255]]
    assert shown(background=0)["a"][0, 40].tolist() == [0, 0, 0]
    kept = shown(channels=4)
    assert kept["a"][0, ::16].tolist() == [[200, 0, 0, 255], [0, 0, 100, 128], [0, 0, 0, 0]]
    assert kept["b"][..., 3].min() == 255
    assert shown(channels=4, size=(24, 16))["a"][..., 1].max() == 0  # resizing bleeds no green in


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(31, 17), (20, 45), (300, 171)])
def test_fits_agree_with_pillows_own(user, shown, size, channels):
    scene = Image.open(user.put("a/a.jpg", user.scene(size=(240, 160)))).convert({1: "L", 3: "RGB"}[channels])
    crop, stretch, pad = (
        shown(size=size, channels=channels, fit=fit)["a"] for fit in ("crop", "stretch", "pad")
    )
    assert np.abs(crop - np.atleast_3d(ImageOps.fit(scene, size))).mean() < 1.5
    assert np.abs(stretch - np.atleast_3d(scene.resize(size))).mean() < 1.5
    inner = np.atleast_3d(ImageOps.contain(scene, size))
    top, left = (size[1] - inner.shape[0]) // 2, (size[0] - inner.shape[1]) // 2
    expected = np.full(pad.shape, 255)
    expected[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
    assert np.abs(pad - expected).mean() < 1.5


def test_shrinking_is_antialiased_and_nearest_keeps_the_palette(user, shown):
    user.put("fine/a.jpg", (np.indices((500, 500)).sum(0) % 2 * 255).astype(np.uint8))
    art = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    user.put("art/a.png", art)
    assert np.abs(shown()["fine"] - 127.5).max() < 4
    assert np.array_equal(shown(resample="nearest")["art"], art.repeat(4, 0).repeat(4, 1))


@pytest.mark.parametrize(
    ("name", "values", "white", "cure"),
    [
        ("a.png", np.uint16([[0, 1365, 4095]]), 4095, "to 4095"),
        ("a.tif", np.float32([[0, 300, 900]]), 900, "to 900"),
    ],
)
def test_an_unknown_range_is_refused_until_it_is_stated(user, name, values, white, cure):
    user.put(name, values)
    with pytest.raises(UserError, match=f"{cure}.*white_level"):
        user.open()
    assert user.pixels(size=(3, 1), white_level=white).ravel().tolist() == [0, 85, 255]


def test_unusable_files_are_skipped_with_their_reasons(user):
    whole = user.put("good.jpg").read_bytes()
    reasons = {
        "cut.jpg": (whole[: len(whole) * 3 // 4], "truncated"),
        "empty.jpg": (b"", "empty"),
        "text.jpg": (b"<html>404</html>", "not an image"),
        "bomb.png": (png(60_000, 60_000, 8, 0, []), "178,956,970 pixels"),
        "nan.tif": (np.float32([[0, np.nan]]), "NaN"),
        "dim.png": (png(2, 1, 16, 2, np.full((1, 6), 4000, ">u2")), "12 bits"),
        "phone.HEIC": (b"x", "convert it to JPEG"),
        "shot.cr2": (b"x", "RAW"),
        "clip.mp4": (b"x", "ffmpeg"),
    }
    for name, (content, _) in reasons.items():
        user.put(name, content)
    assert user.open().count == 1
    assert "Skipped files: 9" in user.told
    for name, (_, why) in reasons.items():
        assert why in next(line for line in user.said if name in line)


@pytest.mark.parametrize(
    ("sizes", "grey", "size"),
    [
        ([(28, 28)] * 2, True, (28, 28)),
        ([(24, 32)] * 2, False, (24, 32)),
        ([(300, 200), (90, 70)], False, (64, 64)),
        ([(30, 40), (50, 32), (500, 400)], True, (32, 32)),
    ],
)
def test_size_and_channels_suit_the_data(user, sizes, grey, size):
    for number, own in enumerate(sizes):
        scene = user.scene(number, own)
        user.put(f"{number}.jpg", scene.convert("L").convert("RGB") if grey or number == 0 else scene)
    dataset = user.open()
    assert (dataset.size, dataset.channels) == (size, 1 if grey else 3)
