"""The task `classify`, from few labels. D has an output for each class, and a last one for "generated"."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ganforge.config.settings import Config
from ganforge.metrics import accuracy
from ganforge.metrics.class_monitor import ClassMonitor
from ganforge.metrics.monitor import FEWEST, MOST, PIXELS
from ganforge.models.generator import batch_length
from ganforge.nets.augment import DRAWS, WARP_DRAWS, augment, draw_warps, warp
from ganforge.nets.classifiers import Probabilities
from ganforge.runs.checkpoint import GENERATOR, Header
from ganforge.tasks.shipping import OnnxForm, scenes
from ganforge.tasks.task import LOSS_D, LOSS_G, Task, Variant

# Pseudo-labels lean against the classes that have lately been guessed most, or a few would swallow the rest
# (Wang et al. 2022). At 1 they would be forced towards equal shares, which a user's images need not have.
DEBIAS, MEMORY_STEPS = 0.5, 100


def _realness(logits: Tensor) -> Tensor:
    """Returns the log odds of any class against "generated"."""
    return logits[:, :-1].logsumexp(1) - logits[:, -1]


class Classify(Task):
    """A step takes `labelled_batch` labelled images, as many generated ones, and the loader's unlabelled."""

    def step(self, penalise: bool = False, update_g: bool = True, aided: bool = False) -> None:
        config, n = self.config, len(self.rank_rows)
        g, d = self.optimizers["g"], self.optimizers["d"]
        picks = self.picks[self.rank_rows]
        plain, real = self._real_images(picks)
        with torch.set_grad_enabled(update_g):
            fakes = [self._fake(0)] if config.adversarial_weight else []

        # One batch: with statistics of their own, BatchNorm would hide how the fakes differ.
        _, logits = self._forward_d(torch.cat([real, *(fake.detach() for fake in fakes)]))
        d_loss = F.cross_entropy(logits[:n], self.labels[picks])
        metrics = self.metrics.clone()
        if config.consistency_weight:
            d_loss = d_loss + config.consistency_weight * self._consistency_loss(
                plain[n:], logits[n : len(real)]
            )
        if fakes:
            on_real, on_fake = _realness(logits[n:]).split([len(real) - n, n])
            d_loss = d_loss + config.adversarial_weight * (
                F.softplus(-on_real).mean() + F.softplus(on_fake).mean()
            )
            metrics[2:] = torch.stack([each.detach().sigmoid().mean() for each in (on_real, on_fake)])
        d.backward(d_loss)
        d.update()
        metrics[LOSS_D] = d_loss.detach()

        for draw in range(config.g_updates if fakes and update_g else 0):
            with d.frozen():
                g_loss = self._g_loss(real[n : 2 * n], self._fake(draw) if draw else fakes[0])
                g.backward(g_loss)
            g.update()
            metrics[LOSS_G] = g_loss.detach()
        self.metrics.copy_(metrics)
        self.steps += 1

    def _real_images(self, picks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the labelled images and then any unlabelled ones: only mirrored, and fully augmented."""
        config = self.config
        unlabelled = (
            [self.batches.images[self.rows()]]
            if config.adversarial_weight or config.consistency_weight
            else []
        )
        images = torch.cat([self.examples[picks], *unlabelled])
        rows = self.real_rows[: len(images)]
        plain = torch.where(self.mirror[rows], images.flip(2), images) / 127.5 - 1
        warped = warp(plain, self.warps[rows], *config.warps(), "border") if any(config.warps()) else plain
        return plain, augment(warped.to(self.dtype), self.augment_draws[rows], config.augment)

    def _fake(self, draw: int) -> Tensor:
        images = self.g(self.latents[draw, self.rank_rows]).permute(0, 2, 3, 1)
        return augment(images, self.augment_draws[len(self.warps) + self.rank_rows], self.config.augment)

    def _consistency_loss(self, plain: Tensor, logits: Tensor) -> Tensor:
        """Returns the loss of each augmented image on its plain one's pseudo-label (Sohn et al. 2020)."""
        with torch.no_grad():
            guesses = self._forward_d(plain.to(self.dtype), ema=self.config.teacher)[1][:, :-1]
            self.shares.lerp_(self.ranks.mean(guesses.softmax(1).mean(0)), 1 / MEMORY_STEPS)
            confidence, pseudo_labels = (guesses - DEBIAS * (self.shares + 1e-6).log()).softmax(1).max(1)
        losses = F.cross_entropy(logits[:, :-1], pseudo_labels, reduction="none")
        return (losses * (confidence >= self.config.confidence)).mean()

    def _g_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """Returns G's loss. Feature matching serves the classifier better (Salimans et al. 2016)."""
        features, logits = self._forward_d(torch.cat([real, fake]))
        if self.config.feature_matching:
            return (features[len(real) :].mean(0) - features[: len(real)].mean(0).detach()).abs().mean()
        return F.softplus(-_realness(logits[len(real) :])).mean()

    def _forward_d(self, images: Tensor, ema: bool = False) -> list[Tensor]:
        """Returns their features and logits."""
        d = self.optimizers["d"]
        forward: Callable[[Tensor], tuple[Tensor, Tensor]] = self.d
        if ema:
            pairs = zip(d.row("average").items(), d.weights, strict=True)
            forward = partial(functional_call, self.d, {name: t.to(live.dtype) for (name, t), live in pairs})
        return [each.to(self.metrics.dtype) for each in forward(images.permute(0, 3, 1, 2))]

    def allocate(self) -> None:
        config, device = self.config, self.device
        zeros = partial(torch.zeros, device=device)
        labelled, real = config.labelled_batch, config.labelled_batch + config.batch
        assert self.data.examples is not None
        self.examples = self.data.examples
        self.labels = torch.arange(self.classes).repeat_interleave(torch.tensor(self.data.counts)).to(device)
        self.picks = zeros(labelled, dtype=torch.int64)  # of the examples
        self.latents = zeros(config.g_updates, labelled, *self.g.noise_shape, dtype=self.dtype)
        self.mirror = zeros(real, 1, 1, 1, dtype=torch.bool)
        self.warps = zeros(real, WARP_DRAWS)
        self.augment_draws = zeros(real + labelled, DRAWS)
        self.shares = torch.full((self.classes,), 1 / self.classes, device=device)  # of recent pseudo-labels
        # This rank's rows among the labelled or the generated images, and among all the real ones.
        self.rank_rows = torch.tensor(self.ranks.share(labelled), device=device)
        unlabelled_rows = torch.tensor(self.ranks.share(config.batch), device=device)
        self.real_rows = torch.cat([self.rank_rows, labelled + unlabelled_rows])

    def draw(self, rng: torch.Generator) -> None:
        self.picks.random_(len(self.labels), generator=rng)
        self.latents.normal_(generator=rng)
        self.mirror.bernoulli_(0.5 if self.config.flip else 0.0, generator=rng)
        draw_warps(self.warps, self.config.warp_share, rng)
        self.augment_draws.uniform_(generator=rng)

    def variant(self, step: int) -> Variant:
        return super().variant(step) if self.config.adversarial_weight else Variant(update_g=False)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"shares": self.shares}

    def model(self) -> nn.Module:
        return self.finished("d", lambda count: (self.first_images(count).permute(0, 3, 1, 2) / 127.5 - 1,))

    def stored_networks(self, model: nn.Module) -> dict[str, nn.Module]:
        return super().stored_networks(model) | {GENERATOR: self.generator()}

    def monitor(self, header: Header) -> ClassMonitor:
        count = min(header.count, MOST, max(FEWEST, PIXELS // math.prod(self.config.size)))
        return ClassMonitor(self.examples, self.labels, self.first_images(count))

    @staticmethod
    def shipped(net: nn.Module, config: Config) -> nn.Module:
        return Probabilities(net)

    @staticmethod
    def onnx_form(header: Header, precision: str) -> OnnxForm:
        width, height = header.config.size
        case = scenes(max(5, batch_length(width, height)), height, width, header.config.channels)
        return OnnxForm({"image": "0..255"}, {"probabilities": "0..1"}, [case], unit="in probability")

    evaluate = staticmethod(accuracy.evaluate)
