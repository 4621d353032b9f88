"""Does painting train a better segmenter than augmentation, and than pasting real defects?

    python -m bench.quality.painting MODEL DATA [--seeds 5]

DATA has train/ and test/, and MODEL was trained on it. All methods share photos, seeds and steps.
"""

import argparse
import statistics

import numpy as np
import torch
from PIL import Image, ImageFilter

import ganforge
from ganforge.base.pixels import as_image, pixels_of
from ganforge.config.data import DataSettings
from ganforge.data.images.defects import Defect, union
from ganforge.data.sources import open_source
from ganforge.metrics.detection import COUNT, Paint, Trial
from ganforge.models.painter import Painter, Painting
from ganforge.models.placing import cut_out

BORDER = 6  # pixels of surface that are cut out with a defect, to compare the light


def pasting(trial: Trial) -> Paint:
    """Returns the rival: a real defect, rescaled, mirrored, relit and feathered, anywhere on a photo."""
    pieces = []
    for photo, defects in trial.photos(trial.training, trial.training.names):
        for each in defects:
            both = np.dstack([photo, union([each], *photo.shape[:2])])
            both = both[: each.top + each.mask.shape[0] + BORDER, : each.left + each.mask.shape[1] + BORDER]
            pieces.append(both[max(each.top - BORDER, 0) :, max(each.left - BORDER, 0) :])

    def paste(photo: np.ndarray, defects: list[Defect], index: int) -> Painting:
        rng = np.random.default_rng(index)
        piece = pieces[rng.integers(len(pieces))][:, :: rng.choice([-1, 1])]
        size = np.minimum(
            np.ceil(np.multiply(piece.shape[1::-1], 1.4 ** rng.uniform(-1, 1))), photo.shape[1::-1]
        )
        width, height = map(int, size)
        pixels = pixels_of(as_image(piece[..., :-1]).resize((width, height), Image.Resampling.BICUBIC))
        mask = as_image(piece[..., -1]).resize((width, height), Image.Resampling.BILINEAR)
        alpha = pixels_of(mask.filter(ImageFilter.MaxFilter(3)).filter(ImageFilter.GaussianBlur(1))) / 255
        left, top = (int(rng.integers(room + 1)) for room in np.subtract(photo.shape[1::-1], (width, height)))
        window = (photo := photo.copy())[top : top + height, left : left + width]
        around = (1.001 - alpha) * (alpha + 0.02)  # most of all, the surface right beside it
        light = ((window + 8.0) * around).sum((0, 1)) / ((pixels + 8.0) * around).sum((0, 1))
        window[...] = (window + alpha * (pixels * light - window)).round().clip(0, 255)
        return Painting(photo, defects + cut_out("", np.asarray(mask) > 112, left, top, photo.shape))

    return paste


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", nargs="+", default=["real", "pasted", "painted"])
    args = parser.parse_args()
    model, settings = ganforge.load(args.model, Painter), DataSettings(task="paint")
    training, test = (
        open_source(args.data, DataSettings(task="paint", split=split), (), print)
        for split in ("train", "test")
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trial = Trial(training, test, settings, model.size, model.channels, device)
    methods: dict[str, Paint] = {
        "pasted": pasting(trial),
        "painted": lambda photo, defects, index: model.paint(photo, 0, index, defects=defects),
    }
    for name in args.methods:
        extra = [] if name == "real" else [trial.painted(methods[name], COUNT)]
        (found,) = trial.precisions([extra], range(args.seeds))
        print(
            f"{name:<8} {statistics.mean(found):.3f}  ({', '.join(f'{each:.3f}' for each in found)})",
            flush=True,
        )


if __name__ == "__main__":
    main()
