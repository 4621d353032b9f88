"""The adversarial step, whatever G draws from."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from ganforge.tasks.augment import DRAWS, WARP_DRAWS, augment, draw_warps, warp
from ganforge.tasks.losses import LOSSES, penalty
from ganforge.tasks.task import Task


class Seen(NamedTuple):
    """A part of the batch, [N, H, W, C]. Generated images take the real ones' labels."""

    real: Tensor
    fake: Tensor
    labels: Tensor | None
    part: slice
    cost: Tensor | float  # what G pays besides D's verdict

    def paid(self, verdict: Tensor) -> Tensor:
        return verdict + self.cost if isinstance(self.cost, Tensor) else verdict


class Adversarial(Task):
    def allocate(self) -> None:
        config, dtype, device, n = self.config, self.dtype, self.device, self.config.batch
        self.loss, passes, self.mine = (
            LOSSES[config.loss],
            config.passes(self.ranks.size),
            self.ranks.share(n),
        )
        ends = (self.mine.start + len(self.mine) * i // passes for i in range(passes + 1))
        self.parts = [slice(*each) for each in pairwise(ends)]
        fakes = config.g_updates + config.g_first  # batches that G draws in a step. D learns from the first.
        self.latents = torch.zeros(fakes, n, *self.g.noise_shape, dtype=dtype, device=device)
        self.mirror = torch.zeros(n, 1, 1, 1, dtype=torch.bool, device=device)
        self.warps = torch.zeros(n, WARP_DRAWS, device=device) if any(config.warps()) else None
        self.changes = torch.zeros(1 + fakes, n, DRAWS, device=device)  # of the reals, then the fakes
        self.flipped = torch.zeros(n, dtype=torch.bool, device=device) if config.label_flip else None
        draws = (1 + fakes, n, *config.size[::-1], config.judged_channels())
        self.spared = torch.zeros(draws, dtype=torch.bool, device=device) if config.dropout else None
        self.mix = torch.zeros(n, 1, 1, 1, dtype=dtype, device=device)

    @abstractmethod
    def noise(self, rng: torch.Generator) -> None:
        """Fills `latents`."""

    @abstractmethod
    def answer(self, real: Tensor, labels: Tensor | None, noise: Tensor, part: slice) -> Seen:
        """G's images for these real ones, before D's augmentation."""

    def draw(self, rng: torch.Generator) -> None:
        self.noise(rng)
        if self.config.flip:
            self.mirror.bernoulli_(0.5, generator=rng)
        if self.warps is not None:
            draw_warps(self.warps, self.config.warp_share, rng)
        if self.config.augment:
            self.changes.uniform_(generator=rng)
        if self.flipped is not None:
            self.flipped.bernoulli_(self.config.label_flip, generator=rng)
        if self.spared is not None:
            self.spared.bernoulli_(1 - self.config.dropout, generator=rng)
        if self.config.penalty == "gp":
            self.mix.uniform_(generator=rng)

    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        config, (g, d) = self.config, (self.optimizers[net] for net in "gd")
        draws = range(config.g_first, len(self.latents)) if update_g else range(0)  # one for each update of G
        figures, loss_g = [], self.metrics[1]
        if config.g_first:
            for draw in draws:
                loss_g = self._update_g(draw, aided)
            draws = range(0)

        together = bool(draws) and config.simultaneous
        # G's update reuses the fakes that D saw. A split batch draws them again, which frees their memory.
        keep = bool(draws) and len(self.parts) == 1
        for part in self.parts:
            with torch.set_grad_enabled(keep or together):
                seen = self._seen(part, 0)
            figures.append(self._teach_d(seen, penalise, together, aided))
        d.update()
        shown = reduce(add, figures)

        for draw in draws:
            if together and not draw:
                loss_g = shown[1].clone()
                g.update()
            else:
                loss_g = self._update_g(draw, aided, seen if keep and not draw else None)
        shown[1] = loss_g
        self.metrics.copy_(shown)
        self.steps += 1

    def _teach_d(self, seen: Seen, penalise: bool, together: bool, aided: bool) -> Tensor:
        """Adds D's gradients, and G's too if they go `together`. Returns this part's share of `METRICS`."""
        (real, fake, labels, part, _), config, loss = seen, self.config, self.loss
        judge = partial(self._scores, aided=aided)
        with self._one_weight():  # one spectral norm for all of an update's passes
            if together:  # two calls, so that G's gradient does not cross the real half
                scores = torch.cat([judge(real, labels), on_fake := judge(fake, labels)])
            else:
                both = torch.cat([real, fake.detach()])
                scores = judge(both, None if labels is None else labels.repeat(2), groups=2)
            flipped = None if self.flipped is None else self.flipped[part]
            halves = scores.chunk(2)  # their gradients meet in one launch, where two slices' take five
            total = loss_d = loss.of_d(halves[0], halves[1], flipped)
            if penalise:
                d = partial(self._scores, labels=labels, twice=True)
                weight = config.penalty_weight * config.penalty_every
                total = loss_d + weight * penalty(config.penalty, d, real, fake.detach(), self.mix[part])
        loss_g = loss_d  # stands in until G's own is known
        if together:
            loss_g = seen.paid(loss.of_g(on_fake, lambda: scores[: len(real)].detach()))
            self.optimizers["g"].add(self._share(loss_g, seen), retain=True)
        self.optimizers["d"].add(self._share(total, seen))
        with torch.no_grad():
            return self._share(torch.stack([loss_d, loss_g, *loss.chance(scores).view(2, -1).mean(1)]), seen)

    def _share(self, figure: Tensor, seen: Seen) -> Tensor:
        return figure if len(self.parts) == 1 else len(seen.real) / len(self.mine) * figure

    def _update_g(self, draw: int, aided: bool, kept: Seen | None = None) -> Tensor:
        """Returns G's loss."""
        judge, losses = partial(self._scores, aided=aided), []
        with self.optimizers["d"].frozen():
            for part in self.parts:
                real, fake, labels, _, _ = seen = kept or self._seen(part, draw)
                with self._one_weight():
                    loss = seen.paid(self.loss.of_g(judge(fake, labels), partial(judge, real, labels)))
                self.optimizers["g"].add(loss := self._share(loss, seen))
                losses.append(loss.detach())
        self.optimizers["g"].update()
        return reduce(add, losses)

    def _one_weight(self) -> AbstractContextManager[object]:
        """PyTorch's cache takes copies of a layer for one layer, and a user's networks may hold such."""
        return nullcontext() if self.config.network == "own" else parametrize.cached()

    def _seen(self, part: slice, draw: int) -> Seen:
        config, rows = self.config, self.rows()[part.start - self.mine.start : part.stop - self.mine.start]
        real, labels = self.batches.images[rows], self.batches.labels[rows] if self.classes else None
        if config.flip:
            real = torch.where(self.mirror[part], real.flip(2), real)
        real = real / 127.5 - 1
        if self.warps is not None:
            real = warp(real, self.warps[part], *config.warps())
        seen = self.answer(real.to(self.dtype), labels, self.latents[draw, part], part)

        def changed(images: Tensor, row: int) -> Tensor:
            images = augment(images, self.changes[row, part], config.augment, min(config.channels, 3))
            return images if self.spared is None else images * self.spared[row, part] / (1 - config.dropout)

        return seen._replace(real=changed(seen.real, 0), fake=changed(seen.fake, 1 + draw))

    def _scores(self, images: Tensor, labels: Tensor | None, **how: int) -> Tensor:
        return self.d(images.permute(0, 3, 1, 2), labels, **how).to(self.metrics.dtype)
