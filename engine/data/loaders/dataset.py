"""Open a user's data for training: list it, choose a loader, and hand out batches."""

import heapq
import math
import os
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch

from ganforge.base.errors import UserError
from ganforge.base.limits import cpu_count, free_memory
from ganforge.base.pool import ordered_map
from ganforge.config.data import DataSettings, Say
from ganforge.data.loaders.batches import Batches, take
from ganforge.data.loaders.cache import Pixels, load_pixels
from ganforge.data.loaders.decoding import probe
from ganforge.data.loaders.order import Order
from ganforge.data.loaders.resident import ResidentBatches
from ganforge.data.loaders.stream import SLOTS, StreamedBatches
from ganforge.data.loaders.subsets import held_out, labelled_rows
from ganforge.data.sources import JPEGS, Data, Source, checksum, digest, open_source, suffix_of
from ganforge.data.sources.selection import lot, nfc
from ganforge.data.sources.views import views

BLOCK_BYTES = 16 << 20  # moved to the device at a time: large enough to spread the cost of a hand-over
MEAN_IMAGES = 2048
SAMPLE = 32  # images by which a run knows its data again
DALI_CURE = "pip install 'ganforge[dali]'"


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def memory_budget(settings: DataSettings, device: torch.device) -> float:
    """Return the bytes of `device` that decoded pictures may take."""
    if settings.memory_gb != "auto":
        return settings.memory_gb * 1e9
    return (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()) / 2


def choose_loader(
    source: Source, nbytes: int, settings: DataSettings, device: torch.device
) -> tuple[str, str]:
    """Return the loader's name, and the words that tell the user of it."""
    budget = memory_budget(settings, device)
    over = f"{nbytes / 1e9:.3g} GB of images is over the memory_gb budget of {budget / 1e9:.3g}"
    loader, why = settings.loader, ""
    if loader == "auto" and nbytes <= budget:
        loader = "cache" if settings.fit == "patch" else "resident"
    elif loader == "auto":
        # A GPU decodes only JPEG.
        jpegs = sum(suffix_of(name) in JPEGS for name in source.names)
        suits = device.type == "cuda" and 2 * jpegs > len(source.names) and source.whole
        loader = "dali" if suits and has_dali() else "cache"
        why = f" ({over}{f'; to skip the cache, {DALI_CURE}' if suits and loader == 'cache' else ''})"
    elif loader == "resident" and (nbytes > budget or settings.fit == "patch"):
        cause = "fit=patch cuts new patches for every step" if settings.fit == "patch" else over
        raise UserError(f"loader=resident is not possible: {cause}. Set loader=auto.")
    elif loader == "dali" and not source.whole:
        raise UserError("loader=dali reads no pairs, defects or classifier's images. Set loader=auto.")
    elif loader == "dali" and not has_dali():
        raise UserError(f"loader=dali needs NVIDIA DALI, on Linux: {DALI_CURE}. Or set loader=auto.")
    told = {
        "resident": f"resident on {device}",
        "cache": "streamed from the cache",
        "dali": f"streamed by DALI on {device}",
    }
    return loader, told[loader] + why


class Dataset:
    """An open set of images. `count` includes, with DALI alone, bad files that have not been met yet."""

    def __init__(
        self,
        source: Source,
        settings: DataSettings,
        device: torch.device,
        say: Say,
        held: Collection[str] = (),
    ) -> None:
        self._device, self._say = device, say
        self._workers = settings.workers or cpu_count()
        self._open = ExitStack()
        self.shapes: tuple[str, ...] = ()  # a painter's
        if settings.reads == "defects":
            source, settings, self.shapes = views(source, settings)
        spec, image_bytes = probe(source, settings)
        self._spec = spec
        self.size, self.channels, self.background = spec.size, spec.channels, spec.background
        self.input_channels = spec.inputs or 1
        self.held: dict[str, np.ndarray] = {}  # the pictures that a paired task is scored on, by name
        if settings.paired:
            source, self.held = held_out(source, spec, settings.validation, held)
        self.held_keys = list(map(source.key, self.held))
        self._source = source
        self.input_half = source.input_half
        twice = sum(map(bool, source.labels)) if settings.reads == "labelled" else 0  # these are copied
        self.loader, told = choose_loader(source, (len(source.names) + twice) * image_bytes, settings, device)
        self._host_budget = memory_budget(settings, torch.device("cpu"))
        self._device_budget = memory_budget(settings, device)
        self._pixels: Pixels | None = None
        self._images: torch.Tensor | None = None
        labels, skipped = source.labels, {}
        if self.loader == "dali":
            self.fingerprint = source.fingerprint(self._checksums(source.names))
        else:
            if not source.stamp and 2 * len(source.names) * image_bytes > self._host_budget:
                # Arrays and `demo` would be held twice while they upload, so they too go through the cache.
                source.stamp = digest(source.names, self._checksums(source.names))
            self._pixels = pixels = load_pixels(source, self._spec, image_bytes, settings, say)
            self._open.callback(pixels.close)
            self.fingerprint = source.fingerprint(map(int, pixels.checksums))
            labels, skipped = [labels[row] for row in pixels.kept], pixels.skipped
        if self.held:
            self.fingerprint = digest([self.fingerprint], self.held_keys, map(checksum, self.held.values()))
        if not labels:
            self.close()
            raise source.nothing_usable(skipped)
        self.count = len(labels)
        self.classes = tuple(sorted(set(labels) - {""}))
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._labels = np.array([numbers.get(label, -1) for label in labels], np.int64)
        self.counts: list[int] = np.bincount(self._labels + 1)[1:].tolist()  # of each class
        self._rows: np.ndarray | None = None
        if settings.reads == "labelled":
            # Batches carry no labels, and go by content, so that even an image's folder steers nothing.
            self._hidden, self._labels = self._labels, np.full_like(self._labels, -1)
            self._rows = np.argsort(pixels.checksums[pixels.kept], kind="stable")
        if self._pixels and self.loader == "resident":
            self._images = self._upload(self._pixels)
        elif self._pixels and self._pixels.nbytes <= self._host_budget:
            self._pixels.map()
        kind = {1: "grey", 3: "colour", 4: "colour with alpha"}[self.channels]
        classes = f" in {len(self.classes):,} classes" if len(self.classes) > 1 else ""
        say(f"Data: {self.count:,} images{classes}, {self.size[0]}x{self.size[1]} {kind}, {told}")
        if self.held:
            say(f"Held out, to choose the best checkpoint: {len(self.held)} more")
        labels = [*filter(None, labels)] if settings.reads == "labelled" else labels
        for line in (*source.reading(labels, skipped), *source.remarks(labels, skipped, most=10)):
            say(line)

    def sample(self, count: int = SAMPLE) -> tuple[int, ...]:
        """Return the checksums of the images whose names have the lowest hashes."""
        source = self._source
        names = heapq.nsmallest(count, source.names, key=lambda name: lot(source.key(name)))
        return tuple(filter(None, self._checksums(names)))

    def share_of(self, sample: Collection[int]) -> float:
        """Return the share of an earlier `sample` that is still here. DALI may miss renamed images."""
        present = self._pixels.checksums if self._pixels else self.sample(32 * SAMPLE)
        return float(np.isin(list(sample), present).mean())

    def _checksums(self, names: list[str]) -> Iterable[int]:
        def one(name: str) -> int:
            with suppress(UserError, OSError):
                return checksum(self._source.read(name))
            return 0

        parts = (names[first : first + 256] for first in range(0, len(names), 256))
        with ordered_map(lambda part: list(map(one, part)), parts, self._workers) as done:
            yield from chain.from_iterable(done)

    def _upload(self, pixels: Pixels) -> torch.Tensor:
        """Copy the set to the device in blocks, so that the host never holds a second copy."""
        images = torch.empty(self.count, *self._spec.shape, dtype=torch.uint8, device=self._device)
        length = max(BLOCK_BYTES // math.prod(self._spec.shape), 1)
        for first in range(0, self.count, length):
            part = images[first : first + length]
            staged = part if part.is_cpu else torch.empty_like(part, device="cpu")
            pixels.read(first, staged.numpy())
            part.copy_(staged)
        pixels.close()
        return images

    def batches(self, batch: int, seed: int, rank: int = 0, ranks: int = 1) -> Batches:
        """Return this rank's batches. Together, the ranks see what one would see alone."""
        if self._images is not None:
            return ResidentBatches(
                self._images, batch, seed, torch.from_numpy(self._labels), rank, ranks, self._rows
            )
        order = Order(self.count, batch, seed, rank, ranks, self._rows)
        pixels, spec = self._pixels, self._spec
        if pixels is None:
            from ganforge.data.loaders.dali import DaliDecoder

            decoder = DaliDecoder(self._source, spec, batch, self._device, self._workers, self._say)
            self._open.callback(decoder.close)

            def fill(step: int, out: torch.Tensor) -> np.ndarray:
                return self._labels[decoder(order.indices(step, 1)[0], order.positions(step, 1), out)]

            stream = StreamedBatches(fill, (1, batch, *spec.shape), self._device, threads=1, on_device=True)
        else:
            block_bytes = int(min(BLOCK_BYTES, self._host_budget / (4 * SLOTS)))
            steps = min(max(block_bytes // (batch * math.prod(spec.shape)), 1), 64)

            def fill(step: int, out: torch.Tensor) -> np.ndarray:
                rows = order.indices(step, steps).ravel()
                if spec.fit == "patch":
                    pixels.gather_patches(rows, order.positions(step, steps), out.numpy())
                else:
                    pixels.gather(rows, out.numpy())
                return self._labels[rows]

            stream = StreamedBatches(fill, (steps, batch, *spec.shape), self._device, threads=SLOTS - 1)
        self._open.callback(stream.close)
        return stream

    def labelled(
        self, count: int, seed: int, drawn: Iterable[str] = ()
    ) -> tuple[torch.Tensor, list[int], list[str]]:
        """Return the images whose labels a classifier may see, by class; each class's count; and their names.

        A resumed run gives the names that it has `drawn`, and no other label is read.
        """
        assert self._pixels
        names = [self._source.key(self._source.names[at]) for at in self._pixels.kept]
        labels = self._hidden
        if known := set(map(nfc, drawn)):
            labels, count = np.where([name in known for name in names], labels, -1), 0
        groups = labelled_rows(labels, self._pixels.checksums[self._pixels.kept], self.classes, count, seed)
        rows = np.array([row for group in groups for row in group])
        if self._images is not None:
            images = self._images[torch.from_numpy(rows).to(self._device)]
        elif len(rows) * math.prod(self._spec.shape) > self._device_budget:
            raise UserError(
                "the labelled images are over the memory_gb budget; lower --size, or give --labels"
            )
        else:
            images = torch.empty(len(rows), *self._spec.shape, dtype=torch.uint8)
            self._pixels.gather(rows, images.numpy())
        return images.to(self._device), list(map(len, groups)), [names[row] for row in rows]

    def mean(self) -> tuple[float, ...]:
        """Return the mean level of each channel over a sample of the images, or of the pairs' targets."""
        count = min(self.count, MEAN_IMAGES)
        batches = self.batches(8, seed=0)
        parts = (take(batches, first, min(8, count - first))[0] for first in range(0, count, 8))
        total = sum(part[..., : self.channels].float().mean((1, 2)).sum(0) for part in parts)
        return tuple(torch.as_tensor(total / count).tolist())

    def close(self) -> None:
        """Stop the loaders' threads, and release files and memory."""
        self._open.close()
        self._images = None


def open_dataset(
    data: Data,
    settings: DataSettings,
    *,
    device: torch.device | str,
    exclude: Iterable[str | os.PathLike[str]] = (),
    say: Say,
    lenient: bool = False,
    held: Collection[str] = (),
) -> Dataset:
    """Open a path, a set's name or an array. `open_source` explains `lenient`, and `held_out` `held`."""
    source = open_source(data, settings, exclude, say, lenient)
    return Dataset(source, settings, torch.device(device), say, held)
