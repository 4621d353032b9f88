"""A classifier from few labels: D has an output for each class, and a last one that means "generated"."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ganforge.tasks.augment import DRAWS, WARP_DRAWS, augment, draw_warps, warp
from ganforge.tasks.task import Task, Variant

# Guesses lean against the classes that have lately been guessed most, or a few would swallow the rest
# (Wang et al. 2022). At 1 they would be forced towards equal shares, which a user's pile need not have.
DEBIAS, MEMORY_STEPS = 0.5, 100


def _realness(logits: Tensor) -> Tensor:
    """The log odds of any class against "generated"."""
    return logits[:, :-1].logsumexp(1) - logits[:, -1]


class Classify(Task):
    """A step takes `labelled_batch` labelled images, as many generated ones, and the loader's unlabelled."""

    examples: Tensor

    def allocate(self) -> None:
        config, device = self.config, self.device
        few, real = config.labelled_batch, config.labelled_batch + config.batch
        self.known = torch.arange(self.classes).repeat_interleave(torch.tensor(self.counts)).to(device)
        self.picks = torch.zeros(few, dtype=torch.int64, device=device)
        self.latents = torch.zeros(
            config.g_updates, few, *self.g.noise_shape, dtype=self.dtype, device=device
        )
        self.mirror = torch.zeros(real, 1, 1, 1, dtype=torch.bool, device=device)
        self.warps = torch.zeros(real, WARP_DRAWS, device=device)
        self.changes = torch.zeros(real + few, DRAWS, device=device)
        self.shares = torch.full((self.classes,), 1 / self.classes, device=device)  # of recent guesses
        # This rank's places among the labelled or the generated images, and among all the real ones.
        self.mine, pile = (torch.tensor(self.ranks.share(n), device=device) for n in (few, config.batch))
        self.my_reals = torch.cat([self.mine, few + pile])

    def draw(self, rng: torch.Generator) -> None:
        self.picks.random_(len(self.known), generator=rng)
        self.latents.normal_(generator=rng)
        self.mirror.bernoulli_(0.5 * self.config.flip, generator=rng)
        draw_warps(self.warps, self.config.warp_share, rng)
        self.changes.uniform_(generator=rng)

    def variant(self, step: int) -> Variant:
        return super().variant(step) if self.config.adversarial_weight else Variant(update_g=False)

    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        config, few, (g, d) = self.config, len(self.mine), (self.optimizers[net] for net in "gd")
        gan, guessing = config.adversarial_weight, config.consistency_weight
        pile = [self.batches.images[self.rows()]] if gan or guessing else []
        real = torch.cat([self.examples[picks := self.picks[self.mine]], *pile])
        mine = self.my_reals[: len(real)]
        real = torch.where(self.mirror[mine], real.flip(2), real) / 127.5 - 1
        seen = warp(real, self.warps[mine], *config.warps(), "border") if any(config.warps()) else real
        seen = self._changed(seen.to(self.dtype), self.changes[mine])
        with torch.set_grad_enabled(update_g):
            fakes = [self._fake(0)] if gan else []

        # One batch: with statistics of their own, BatchNorm would hide how the fakes differ.
        logits = self._judged(torch.cat([seen, *(fake.detach() for fake in fakes)]))[1]
        loss_d, shown = F.cross_entropy(logits[:few], self.known[picks]), self.metrics.clone()
        if guessing:
            loss_d = loss_d + guessing * self._inconsistency(real[few:], logits[few : len(real)])
        if gan:
            on_real, on_fake = _realness(logits[few:]).split([len(real) - few, few])
            loss_d = loss_d + gan * (F.softplus(-on_real).mean() + F.softplus(on_fake).mean())
            shown[2:] = torch.stack([each.detach().sigmoid().mean() for each in (on_real, on_fake)])
        d.add(loss_d)
        d.update()
        shown[0] = loss_d.detach()

        for draw in range(config.g_updates if gan and update_g else 0):
            with d.frozen():
                loss_g = self._unlikeness(seen[few : 2 * few], self._fake(draw) if draw else fakes[0])
                g.add(loss_g)
            g.update()
            shown[1] = loss_g.detach()
        self.metrics.copy_(shown)
        self.steps += 1

    def _inconsistency(self, plain: Tensor, logits: Tensor) -> Tensor:
        """A confident guess at an image becomes the label of its distorted copy (Sohn et al. 2020)."""
        with torch.no_grad():
            guesses = self._judged(plain.to(self.dtype), self.config.teacher)[1][:, :-1]
            self.shares.lerp_(self.ranks.mean(guesses.softmax(1).mean(0)), 1 / MEMORY_STEPS)
            confidence, labels = (guesses - DEBIAS * (self.shares + 1e-6).log()).softmax(1).max(1)
        wrong = F.cross_entropy(logits[:, :-1], labels, reduction="none")
        return (wrong * (confidence >= self.config.confidence)).mean()

    def _unlikeness(self, real: Tensor, fake: Tensor) -> Tensor:
        """G's loss. Matching the mean features serves the classifier better (Salimans et al. 2016)."""
        features, logits = self._judged(torch.cat([real, fake]))
        if self.config.feature_matching:
            return (features[len(real) :].mean(0) - features[: len(real)].mean(0).detach()).abs().mean()
        return F.softplus(-_realness(logits[len(real) :])).mean()

    def _fake(self, draw: int) -> Tensor:
        images = self.g(self.latents[draw, self.mine]).permute(0, 2, 3, 1)
        return self._changed(images, self.changes[len(self.warps) + self.mine])

    def _changed(self, images: Tensor, u: Tensor) -> Tensor:
        return augment(images, u, self.config.augment)

    def _judged(self, images: Tensor, averaged: bool = False) -> list[Tensor]:
        """Their features and logits."""
        d = self.optimizers["d"]
        judge: Callable[[Tensor], tuple[Tensor, Tensor]] = self.d
        if averaged:
            pairs = zip(d.row("average").items(), d.weights, strict=True)
            judge = partial(functional_call, self.d, {name: t.to(live.dtype) for (name, t), live in pairs})
        return [each.to(self.metrics.dtype) for each in judge(images.permute(0, 3, 1, 2))]

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"shares": self.shares}

    def model(self) -> nn.Module:
        def typical(count: int) -> tuple[Tensor]:
            return (self.first(count).permute(0, 3, 1, 2) / 127.5 - 1,)

        return self.finished("d", self.nets.discriminator, typical)
