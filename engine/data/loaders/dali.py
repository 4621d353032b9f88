"""Decoding, resizing and cropping in NVIDIA DALI, straight from the files.

Python reads the bytes and chooses each image's geometry, so order, shards and resume are those of every
other loader. DALI's own file reader could neither name a bad file nor go on after it.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray

from ganforge.base.errors import UserError
from ganforge.base.pixels import as_image, encoded
from ganforge.base.terminal import printable
from ganforge.config.data import Say
from ganforge.data.images.decode import (
    ImageSpec,
    Raw,
    Size,
    damage_refused,
    decode,
    open_image,
    orientation,
    placement,
    to_srgb,
    window,
)
from ganforge.data.sources import Source

COLOURS = {1: types.GRAY, 3: types.RGB, 4: types.ANY_DATA}


class Sample(NamedTuple):
    row: int  # in the source
    encoded: bytes
    size: Size  # upright
    at: tuple[float, float]


def _plain_jpeg_size(raw: Raw) -> Size | None:
    """Return the upright size of a JPEG that DALI shows as a viewer does, and None for any other file."""
    # DALI paints a truncated JPEG's missing part grey without complaint.
    if isinstance(raw, bytes) and raw.startswith(b"\xff\xd8") and raw.endswith(b"\xff\xd9"):
        with suppress(UserError), damage_refused():  # `decode` will say what is wrong
            image = open_image(raw)
            turn = orientation(image)
            by_xmp = turn != 1 and "xmp" in image.info  # DALI reads only EXIF
            profile = image.info.get("icc_profile")
            if image.mode in ("L", "RGB") and not by_xmp and not to_srgb(profile, image.mode):
                return (image.height, image.width) if turn in (5, 6, 7, 8) else image.size
    return None


class DaliDecoder:
    """Turns rows of a source into one batch on `device`. One thread at a time may call it."""

    def __init__(
        self, source: Source, spec: ImageSpec, batch: int, device: torch.device, threads: int, say: Say
    ) -> None:
        self._source, self._spec, self._say = source, spec, say
        self._gpu = torch.empty(0, device=device).device.index  # None on a CPU
        self._batch, self._threads = batch, threads
        self._readers = ThreadPoolExecutor(threads, "ganforge-reader")
        self._skipped: dict[str, str] = {}
        self._pipeline = self._build()

    def _build(self) -> Any:
        spec = self._spec
        pipeline = Pipeline(self._batch, self._threads, self._gpu, prefetch_queue_depth=1)
        with pipeline:
            files, start, end, size, corner = (
                fn.external_source(name=name) for name in ("encoded", "start", "end", "size", "corner")
            )
            backend = "cpu" if self._gpu is None else "mixed"
            images = fn.decoders.image(
                files,
                device=backend,
                output_type=COLOURS[spec.channels],
                jpeg_fancy_upsampling=True,  # the GPU then interpolates chroma as the CPU and Pillow do
            )
            images = fn.resize(
                images, size=size, roi_start=start, roi_end=end, interp_type=types.INTERP_CUBIC
            )
            if spec.fit == "pad":
                images = fn.slice(
                    images,
                    start=corner,
                    shape=spec.shape[:2],
                    axes=[0, 1],
                    out_of_bounds_policy="pad",
                    fill_values=spec.fill,
                )
            pipeline.set_outputs(images, corner)  # an input that is fed must be used
        pipeline.build()
        return pipeline

    def _sample(self, row: int, at: tuple[float, float], trusting: bool) -> Sample:
        """Return the image at `row` or, if that one is unusable, the next usable one."""
        source, spec = self._source, self._spec
        for shift in range(len(source.names)):
            tried = (row + shift) % len(source.names)
            if (name := source.names[tried]) in self._skipped:
                continue
            try:
                raw = source.read(name)
                if trusting and isinstance(raw, bytes) and (size := _plain_jpeg_size(raw)):
                    return Sample(tried, raw, size, at)
                # Finished by Pillow, the picture passes through DALI unchanged.
                picture = window(decode(raw, spec, name in source.maybe_masks)[0], spec, at)
                file = encoded(as_image(picture), "PNG", compress_level=0)
                return Sample(tried, file, spec.size, at)
            except (UserError, OSError) as error:
                why = str(error)
                if self._skipped.setdefault(name, why) is why:  # once, whichever thread meets it first
                    self._say(printable(f"Skipped {name}: {why}"))
        raise source.nothing_usable(self._skipped)

    def _run(self, rows: np.ndarray, positions: np.ndarray, out: torch.Tensor, trusting: bool) -> np.ndarray:
        samples = list(self._readers.map(self._sample, rows.tolist(), positions, [trusting] * len(rows)))
        places = [placement(sample.size, self._spec, sample.at) for sample in samples]
        boxes, sizes = (np.array(column, np.float32) for column in zip(*places, strict=True))
        geometry = {
            "start": boxes[:, :2],
            "end": boxes[:, 2:],
            "size": sizes,
            "corner": -((self._spec.size - sizes) // 2).astype(np.int32),
        }
        images, _ = self._pipeline.run(
            encoded=[np.frombuffer(sample.encoded, np.uint8) for sample in samples],
            **{name: values[:, ::-1].copy() for name, values in geometry.items()},  # DALI counts rows first
        )
        feed_ndarray(images.as_tensor(), out)  # with no stream given, it returns when the copy has ended
        return np.array([sample.row for sample in samples])

    def __call__(self, rows: np.ndarray, positions: np.ndarray, out: torch.Tensor) -> np.ndarray:
        """Fill `out`, [batch, H, W, C], and return the rows that it really holds."""
        try:
            return self._run(rows, positions, out, self._spec.channels != 4 and self._spec.plain)
        except RuntimeError:  # a file that looked whole has ended the pipeline, unnamed; Pillow will name it
            self._pipeline = self._build()
            return self._run(rows, positions, out, trusting=False)

    def close(self) -> None:
        self._readers.shutdown()
        self._pipeline = None
