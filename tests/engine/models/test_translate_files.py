"""`colorize` and `translate` on files as users have them."""

import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import ganforge
from ganforge import UserError
from ganforge.models.photos import mark_of

LUMA = [0.299, 0.587, 0.114]


def grey(seed=0, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4), np.uint8)).resize(size)


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or grey()).save(path, **options)
    return path


@pytest.fixture
def colorize(colouriser_file, tmp_path):
    return lambda *inputs, **options: ganforge.colorize(colouriser_file, inputs, tmp_path / "out", **options)


def written(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("size", [(640, 480), (333, 517), (7, 7), (1, 1), (2000, 3)])
def test_size_and_brightness_stay_and_the_file_agrees_with_the_run(size, colouriser, colouriser_file):
    image = np.asarray(grey(1, size))
    run, file = (ganforge.load(model).translate(image).astype(int) for model in (colouriser, colouriser_file))
    assert run.shape == (*image.shape, 3) and np.abs(run - file).max() <= 1
    assert np.abs(file @ LUMA - image).max() <= 0.52
    assert size == (1, 1) or np.ptp(file, axis=2).max() > 20


def test_a_tree_is_mirrored_and_no_two_inputs_share_an_output(colorize, tmp_path):
    names = ["a/x.jpg", "a/x.tif", "a/x-2.bmp", "a/deep/er/照片 1.PNG", "b/x.png"]
    for seed, name in enumerate(names):
        put(tmp_path / name, grey(seed))
    (tmp_path / "a/notes.txt").write_text("not a photo")
    done = colorize(tmp_path / "a", tmp_path / "b/x.png", tmp_path / "a/x.jpg")
    assert written(tmp_path / "out") == ["deep/er/照片 1.png", "x-2.png", "x-3.png", "x-4.png", "x.png"]
    assert done.outputs[tmp_path / "a/x-2.bmp"].name == "x-2.png"
    for given, output in done.outputs.items():
        assert np.abs(np.asarray(Image.open(output)) @ LUMA - Image.open(given)).max() < 1


def test_a_rerun_skips_only_what_this_model_made_of_this_file(colorize, colouriser, tmp_path):
    photos = tmp_path / "photos"
    first = colorize(put(photos / "x.tif")).outputs[photos / "x.tif"]
    mine = put(tmp_path / "out/y.png", grey(5))
    stamps = [path.stat().st_mtime_ns for path in (first, mine)]
    put(photos / "x.jpg", grey(1))  # sorts first, and must not be taken for finished
    put(photos / "y.png", grey(2))
    done = colorize(photos)
    assert done.finished == 1 and done.outputs[photos / "x.tif"] == first
    assert ganforge.colorize(colouriser, photos, tmp_path / "out").finished == 3  # the same model, as a run
    assert written(tmp_path / "out") == ["x-2.png", "x.png", "y-2.png", "y.png"]
    assert stamps == [path.stat().st_mtime_ns for path in (first, mine)]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["png", "tiff"])
def test_a_damaged_file_in_the_output_folder_is_no_error(format, colorize, tmp_path):
    (output,) = colorize(put(tmp_path / "x.png"), format=format).outputs.values()
    whole, mark, rng = output.read_bytes(), mark_of(output), np.random.default_rng(0)
    found = set()
    for place, byte in zip(rng.integers(300, size=1000), rng.integers(256, size=1000), strict=True):
        output.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        found.add(mark_of(output))
    assert len(mark) == 32 and {mark, None} <= found and mark_of(tmp_path) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("exif", [b"garbage", b"II*\0", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09"])
def test_broken_exif_gives_no_dpi(exif, colorize, tmp_path):
    (output,) = colorize(put(tmp_path / "x.jpg", exif=b"Exif\0\0" + exif)).outputs.values()
    assert "dpi" not in Image.open(output).info


def test_outputs_inside_the_input_folder_are_not_inputs(colorize, colouriser_file, tmp_path):
    put(tmp_path / "x.png")
    assert [len(colorize(tmp_path).outputs) for _ in "ab"] == [1, 1]
    with pytest.raises(UserError, match="--out is the input folder"):
        ganforge.colorize(colouriser_file, tmp_path, tmp_path)


def test_bad_files_are_named_and_the_rest_are_done(colorize, tmp_path, capsys):
    photos = tmp_path / "photos"
    (photos / "cut.png").write_bytes(put(photos / "good.png").read_bytes()[:80])
    (photos / "phone.heic").write_bytes(b"...")
    assert {path.name for path in colorize(photos).skipped} == {"cut.png", "phone.heic"}
    assert "cut.png: damaged" in capsys.readouterr().err and written(tmp_path / "out") == ["good.png"]
    for given, message in (("cut.png", "cut.png: damaged"), ("absent.png", "does not exist")):
        with pytest.raises(UserError, match=message):
            colorize(photos / "good.png", photos / given)


def test_a_sepia_scan_gets_the_colours_of_its_grey(colorize, tmp_path):
    sepia = ImageOps.colorize(grey(), "#1a0f05", "#fff4e0", "#a07850")
    done = colorize(put(tmp_path / "sepia.png", sepia), put(tmp_path / "grey.png", sepia.convert("L")))
    np.testing.assert_array_equal(*map(Image.open, done.outputs.values()))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("format", ["png", "tiff"])
def test_a_turned_photo_comes_out_upright_with_its_dpi(suffix, format, colorize, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    path = put(tmp_path / f"x.{suffix}", grey().rotate(90, expand=True), exif=exif, dpi=(600, 300))
    output = Image.open(colorize(path, format=format).outputs[path])
    assert np.abs(np.asarray(output) @ LUMA - grey()).mean() < 2 and output.getexif().get(0x0112, 1) == 1
    assert list(map(float, output.info["dpi"])) == pytest.approx([300, 600], abs=0.01)


def test_transparency_stays(colorize, tmp_path):
    path = put(tmp_path / "x.png", Image.merge("LA", [grey(), grey(1)]))
    for format in ("png", "tiff"):
        output = np.asarray(Image.open(colorize(path, format=format).outputs[path]))
        assert np.array_equal(output[..., 3], grey(1)) and np.abs(output[..., :3] @ LUMA - grey()).max() < 1


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize(
    "how", [{}, {"byteorder": ">"}, {"compression": "zlib"}, {"compression": "zlib", "byteorder": ">"}]
)
def test_a_16_bit_scan_keeps_its_levels_as_a_tiff(channels, how, colorize, tmp_path):
    scan = np.random.default_rng(0).integers(20_000, 45_000, (30, 40, *channels), np.uint16)
    tifffile.imwrite(path := tmp_path / "scan.tif", scan, resolution=(1200, 1200), **how)
    output = tifffile.imread(colorize(path, format="tiff").outputs[path])
    whole = ((output > 0) & (output < 65535)).all(2)
    error = np.abs(output @ LUMA - (scan @ LUMA if channels else scan))
    assert output.dtype == np.uint16 and whole.mean() > 0.3 and error[whole].max() <= 1 and error.max() < 257
    assert colorize(path, format="tiff").finished == 1
    assert Image.open(colorize(path).outputs[path]).mode == "RGB"


def test_odd_16_bit_files_come_out_right_or_are_refused(colorize, tmp_path):
    scan = np.asarray(grey(), np.uint16) * 257
    tifffile.imwrite(path := tmp_path / "white-is-zero.tif", ~scan, photometric="miniswhite")
    assert np.abs(tifffile.imread(colorize(path, format="tiff").outputs[path]) @ LUMA - scan).max() < 257
    tifffile.imwrite(path := tmp_path / "planes.tif", np.stack([scan] * 3), photometric="rgb", planarconfig=2)
    with pytest.raises(UserError, match="separate planes"):
        colorize(path)


def test_no_dpi_is_invented_and_no_page_is_silently_dropped(colorize, tmp_path, capsys):
    (exif := Image.Exif())[0x0112] = 1
    pages = put(tmp_path / "y.tif", save_all=True, append_images=[grey(1)])
    done = colorize(put(tmp_path / "x.jpg", exif=exif), pages)
    assert not any("dpi" in Image.open(path).info for path in done.outputs.values())
    assert "y.png is only the first page" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_12_bit_scan_needs_its_white_level(mode, colorize, tmp_path):
    tifffile.imwrite(path := tmp_path / "scan.tif", np.asarray(grey().convert(mode), np.uint16) * 16)
    with pytest.raises(UserError, match="white_level"):
        colorize(path)
    output = Image.open(colorize(path, white_level=4080).outputs[path])
    assert np.abs(np.asarray(output) @ LUMA - grey()).max() < 1


def test_each_kind_of_model_refuses_the_others_commands(colouriser_file, exported, tmp_path):
    with pytest.raises(UserError, match="use `ganforge colorize"):
        ganforge.sample(colouriser_file)
    with pytest.raises(UserError, match="draws from noise"):
        ganforge.translate(exported, put(tmp_path / "x.png"), tmp_path / "out")
    with pytest.raises(UserError, match="expected a uint8 image"):
        ganforge.load(colouriser_file).translate(np.zeros((4, 4)))


def test_the_command_runs_a_file_without_torch(colouriser_file, tmp_path):
    arguments = ["colorize", colouriser_file, put(tmp_path / "x.jpg"), "--out", tmp_path / "out"]
    script = "import sys; sys.modules['torch'] = None; from ganforge.cli import main; main()"
    said = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=tmp_path, text=True)
    assert said.startswith("Wrote 1 image to") and written(tmp_path / "out") == ["x.png"]


def test_a_photo_of_twelve_megapixels(colouriser_file):
    image = np.asarray(grey(1, (400, 300)).resize((4000, 3000)))
    coloured = ganforge.load(colouriser_file).translate(image)
    assert coloured.shape == (3000, 4000, 3) and np.abs(coloured[::7] @ LUMA - image[::7]).max() <= 0.52


def linear_grey_profile():
    """An ICC profile with a white point of D50 and a gamma of 1."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    head = struct.pack(">I4xI", 192, 0x02100000) + b"mntrGRAYXYZ " + bytes(12) + b"acsp"
    table = struct.pack(">I4sII4sII", 2, b"wtpt", 156, 20, b"kTRC", 176, 16)
    tags = b"XYZ " + bytes(4) + white + b"curv" + struct.pack(">IIHH", 0, 1, 256, 0)
    return (head.ljust(68, b"\0") + white).ljust(128, b"\0") + table + tags


@pytest.mark.parametrize(("white", "dtype"), [(255, np.uint8), (65535, np.uint16)])
def test_a_grey_profile_gives_the_brightness_that_a_viewer_shows(white, dtype, colorize, tmp_path):
    values = np.tile(np.linspace(0.02, 0.9, 48) * white, (8, 1)).astype(dtype)
    path = put(tmp_path / "linear.tif", Image.fromarray(values), icc_profile=linear_grey_profile())
    shown = 255 * (1.055 * (values / white) ** (1 / 2.4) - 0.055)
    assert np.abs(np.asarray(Image.open(colorize(path).outputs[path])) @ LUMA - shown).max() < 1.5
    deep = tifffile.imread(colorize(path, format="tiff").outputs[path])
    assert np.abs(deep @ LUMA * 255 / white - shown).max() < 1.5


@pytest.mark.parametrize("pairs", ["auto", "right-left"])
def test_a_model_of_side_by_side_pairs_takes_the_input_half_of_one(pairs, tiny, tmp_path):
    halves = [np.asarray(grey(seed, (16, 16))) for seed in range(4)]
    for number in range(3):
        pair = put(tmp_path / f"data/{number}.png", Image.fromarray(np.hstack(halves[number : number + 2])))
    settings = tiny | {"size": 16, "latent": None, "pairs": pairs}
    run = ganforge.train(tmp_path / "data", tmp_path / "run", recipe="translate", steps=1, **settings)
    half = put(tmp_path / "half.png", Image.fromarray(halves[2 + (pairs != "auto")]))
    wide = put(tmp_path / "wide.png", grey(size=(64, 32)))
    model = ganforge.export(run) if pairs == "auto" else run
    made = ganforge.translate(model, [pair, half, wide], tmp_path / "out").outputs
    np.testing.assert_array_equal(Image.open(made[pair]), Image.open(made[half]))
    assert Image.open(made[wide]).size == (64, 32)
