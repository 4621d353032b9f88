"""The adversarial step, whatever G draws from."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from ganforge.data.loaders.batches import Batches, take
from ganforge.nets.augment import DRAWS, WARP_DRAWS, augment, draw_warps, warp
from ganforge.tasks.losses import LOSSES, penalty
from ganforge.tasks.task import LOSS_G, Task

MIXER_IMAGES = 64  # from which the critic takes the mean and spread of its features


class Batch(NamedTuple):
    """The images of one pass, [N, H, W, C]. Generated images take the real ones' labels."""

    real: Tensor
    fake: Tensor
    labels: Tensor | None
    rows: slice  # of the whole batch
    extra_loss: Tensor | float  # what G pays besides the adversarial loss
    blend: Tensor | None = None  # [N, N]: the weights of the real images that each of G's aims at
    dither: Tensor | None = None  # noise on what the critic sees
    real_maps: Sequence[Tensor] = ()  # the critic's features, which every pass through D shares
    fake_maps: Sequence[Tensor] = ()

    def aims(self, real: Tensor) -> Tensor:
        """Returns what G aims at, from any values of the real images."""
        return real if self.blend is None else torch.tensordot(self.blend, real, 1)

    def with_extra_loss(self, loss: Tensor) -> Tensor:
        return loss + self.extra_loss if isinstance(self.extra_loss, Tensor) else loss


class Adversarial(Task):
    """A subclass says what G draws from, in `draw_latents` and `generate`."""

    @abstractmethod
    def draw_latents(self, rng: torch.Generator) -> None:
        """Fills `latents`."""

    @abstractmethod
    def generate(self, real: Tensor, labels: Tensor | None, latents: Tensor, rows: slice) -> Batch:
        """Returns G's images for these real ones, before D's augmentation."""

    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        config = self.config
        # Each update of G has its own row of `latents`. D learns from row 0.
        g_updates = range(config.g_first, len(self.latents)) if update_g else range(0)
        g_before, g_after = (g_updates, ()) if config.g_first else ((), g_updates)
        simultaneous = config.simultaneous and bool(g_after)  # G learns from D's own forward pass
        reuse_fakes = len(self.passes) == 1 and bool(
            g_after
        )  # a split batch frees them, and draws them again

        g_loss = self.metrics[LOSS_G]
        for draw in g_before:
            g_loss = self._update_g(draw, aided)

        shares = []
        for rows in self.passes:
            with torch.set_grad_enabled(reuse_fakes or simultaneous):
                batch = self._batch(rows, 0, aided)
            shares.append(self._backward_d(batch, penalise, simultaneous, aided))
        self.optimizers["d"].update()
        metrics = reduce(add, shares)

        for draw in g_after:
            if simultaneous and draw == 0:
                g_loss = metrics[LOSS_G].clone()
                self.optimizers["g"].update()
            else:
                g_loss = self._update_g(draw, aided, batch if reuse_fakes and draw == 0 else None)

        metrics[LOSS_G] = g_loss
        self.metrics.copy_(metrics)
        self.steps += 1

    def _backward_d(self, batch: Batch, penalise: bool, simultaneous: bool, aided: bool) -> Tensor:
        """Adds D's gradients, and G's too if `simultaneous`. Returns this pass's share of `METRICS`."""
        real, fake, labels, rows, *_, real_maps, fake_maps = batch
        config, d = self.config, partial(self._scores, aided=aided)
        with self._cached_weights():
            if simultaneous:  # two calls, so that G's gradient does not cross the real half
                scores = torch.cat(
                    [d(real, labels, maps=real_maps), fake_scores := d(fake, labels, maps=fake_maps)]
                )
            else:
                maps = [torch.cat([a, b.detach()]) for a, b in zip(real_maps, fake_maps, strict=True)]
                both_labels = None if labels is None else labels.repeat(2)
                scores = d(torch.cat([real, fake.detach()]), both_labels, groups=2, maps=maps)
            halves = scores.chunk(2)  # their gradients meet in one launch, where two slices' take five
            flipped = None if self.flipped is None else self.flipped[rows]
            total = d_loss = self.loss.of_d(halves[0], halves[1], flipped)
            if penalise:
                twice = partial(self._scores, labels=labels, twice=True)
                weight = config.penalty_weight * config.penalty_every
                total = d_loss + weight * penalty(config.penalty, twice, real, fake.detach(), self.mix[rows])
        g_loss = d_loss  # stands in until G's own is known
        if simultaneous:
            g_loss = batch.with_extra_loss(self.loss.of_g(fake_scores, lambda: scores[: len(real)].detach()))
            self.optimizers["g"].backward(self._weighted(g_loss, batch), retain=True)
        self.optimizers["d"].backward(self._weighted(total, batch))
        with torch.no_grad():
            beliefs = self.loss.chance(scores).view(2, -1).mean(1)
            return self._weighted(torch.stack([d_loss, g_loss, *beliefs]), batch)

    def _update_g(self, draw: int, aided: bool, reused: Batch | None = None) -> Tensor:
        """Updates G through the frozen D, and returns its loss."""
        d, losses = partial(self._scores, aided=aided), []
        with self.optimizers["d"].frozen():
            for rows in self.passes:
                batch = reused or self._batch(rows, draw, aided)
                with self._cached_weights():
                    real_scores = partial(d, batch.real, batch.labels, maps=batch.real_maps)
                    loss = self.loss.of_g(d(batch.fake, batch.labels, maps=batch.fake_maps), real_scores)
                    loss = batch.with_extra_loss(loss)
                self.optimizers["g"].backward(loss := self._weighted(loss, batch))
                losses.append(loss.detach())
        self.optimizers["g"].update()
        return reduce(add, losses)

    def _batch(self, rows: slice, draw: int, aided: bool = False) -> Batch:
        """Returns these rows' real images and G's, as D will see them."""
        config, first = self.config, self.rank_rows.start
        indices = self.rows()[rows.start - first : rows.stop - first]
        real = self.viewed(self.batches.images[indices], self.mirror[rows], self.warps[rows])
        labels = self.batches.labels[indices] if self.classes else None
        batch = self.generate(real, labels, self.latents[draw, rows], rows)
        # G aims at each real image if it was told of it. The two are then augmented alike, to be compared.
        aimed = bool(config.code_length) or (config.reads != "images" and config.feature_weight > 0)
        real = self._augmented(batch.real, 0, rows)
        fake = self._augmented(batch.fake, 0 if aimed else 1 + draw, rows)
        batch = batch._replace(real=real, fake=fake)
        if not aided or config.critic == "none":
            return batch
        if batch.dither is not None:
            real, fake = real + batch.dither, fake + batch.dither
        real_maps, fake_maps = self.d.critic.features(real), self.d.critic.features(fake)
        batch = batch._replace(real_maps=real_maps, fake_maps=fake_maps)
        if not (aimed and config.feature_weight):
            return batch
        feature_loss = config.feature_weight * self.d.critic.feature_loss(
            map(batch.aims, real_maps), fake_maps
        )
        return batch._replace(extra_loss=batch.with_extra_loss(feature_loss))

    def viewed(self, images: Tensor, mirror: Tensor, warps: Tensor) -> Tensor:
        """Returns uint8 images in [-1, 1], mirrored and warped by these draws as far as the settings say."""
        config = self.config
        images = (torch.where(mirror, images.flip(2), images) if config.flip else images) / 127.5 - 1
        return (warp(images, warps, *config.warps()) if any(config.warps()) else images).to(self.dtype)

    def _augmented(self, images: Tensor, draw: int, rows: slice) -> Tensor:
        config = self.config
        images = augment(images, self.augment_draws[draw, rows], config.augment, min(config.channels, 3))
        if self.dropout_mask is None:
            return images
        return images * self.dropout_mask[draw, rows] / (1 - config.dropout)

    def _scores(self, images: Tensor, labels: Tensor | None, **how: Any) -> Tensor:
        return self.d(images.permute(0, 3, 1, 2), labels, **how).to(self.metrics.dtype)

    def _weighted(self, value: Tensor, batch: Batch) -> Tensor:
        """Returns a mean over one pass as its share of the mean over all of them."""
        return value if len(self.passes) == 1 else len(batch.real) / len(self.rank_rows) * value

    def _cached_weights(self) -> AbstractContextManager[object]:
        """Gives an update's passes one spectral norm. The cache would confuse a user's copied layers."""
        return nullcontext() if self.family.foreign else parametrize.cached()

    def fit(self, whole: Batches, count: int, inherited: bool) -> None:
        if self.config.critic != "none" and not inherited:
            images = self.as_judged(take(whole, 0, min(count, MIXER_IMAGES))[0] / 127.5 - 1)
            self.d.critic.fit(images.to(self.dtype), torch.Generator().manual_seed(self.config.seed))

    def as_judged(self, images: Tensor) -> Tensor:
        """Returns images at the levels at which D sees them."""
        return self.g.levels.standardised(images) if self.config.standardise else images

    def allocate(self) -> None:
        config, n = self.config, self.config.batch
        zeros = partial(torch.zeros, device=self.device)
        self.loss = LOSSES[config.loss]
        self.rank_rows = self.ranks.share(n)
        count = config.passes(self.ranks.size)
        ends = (self.rank_rows.start + len(self.rank_rows) * i // count for i in range(count + 1))
        self.passes = [slice(*each) for each in pairwise(ends)]  # of gradient accumulation
        fakes = config.g_updates + config.g_first  # batches that G draws in a step
        self.latents = zeros(fakes, n, *self.g.noise_shape, dtype=self.dtype)
        self.mirror = zeros(n, 1, 1, 1, dtype=torch.bool)
        self.warps = zeros(n, WARP_DRAWS)
        self.augment_draws = zeros(1 + fakes, n, DRAWS)  # of the reals, then of each batch of fakes
        self.flipped = zeros(n, dtype=torch.bool) if config.label_flip else None
        pixels = (1 + fakes, n, *config.size[::-1], config.judged_channels())
        self.dropout_mask = zeros(pixels, dtype=torch.bool) if config.dropout else None
        self.mix = zeros(n, 1, 1, 1, dtype=self.dtype)  # of real and fake, for the gradient penalty

    def draw(self, rng: torch.Generator) -> None:
        config = self.config
        self.draw_latents(rng)
        if config.flip:
            self.mirror.bernoulli_(0.5, generator=rng)
        if any(config.warps()):
            draw_warps(self.warps, config.warp_share, rng)
        if config.augment:
            self.augment_draws.uniform_(generator=rng)
        if self.flipped is not None:
            self.flipped.bernoulli_(config.label_flip, generator=rng)
        if self.dropout_mask is not None:
            self.dropout_mask.bernoulli_(1 - config.dropout, generator=rng)
        if config.penalty == "gp":
            self.mix.uniform_(generator=rng)
