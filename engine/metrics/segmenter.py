"""The small segmenter by which a painter is judged, and pixel average precision."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.nets.augment import DRAWS, augment
from ganforge.nets.hourglass import Hourglass
from ganforge.nets.layers import fold
from ganforge.nets.painter import blurred, logarithm
from ganforge.runtime.host import seeded

WIDTH, STEPS, BATCH, RATE = 16, 600, 16, 5e-3
CONTRAST = 10  # the gain on the fine contrast
EXPOSURE, CAST = 1.6, 1.05  # the most that all channels, and each one, are scaled by
BINS, LOGIT_RANGE = 4096, 32  # of the histograms from which precision is read


class Segmenter(nn.Module):
    """Maps images [N, C, H, W] in [-1, 1] to logits [N, H, W].

    It is also given their fine contrast, without which faint defects take it far longer to find.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.net = Hourglass(channels + 1, 1, WIDTH)

    def forward(self, images: Tensor) -> Tensor:
        light = logarithm(images.mean(1, keepdim=True))
        both = torch.cat([images, CONTRAST * (light - blurred(light, 2))], 1)
        return self.net(both.contiguous(memory_format=torch.channels_last))[:, 0]


def _relit(images: Tensor, draws: Tensor) -> Tensor:
    """Returns [N, H, W, C] with another saturation, contrast, exposure and colour cast."""
    spread = 2 * draws[:, None, None, 2:] - 1
    gain = EXPOSURE ** spread[..., :1] * CAST ** spread[..., 1 : 1 + images.shape[3]]
    unshifted = torch.cat([draws[:, :2], torch.full_like(draws[:, 2:], 0.5)], 1)
    return ((augment(images, unshifted, ["mild-colour"]) + 1) * gain - 1).clamp(-1, 1)


def trained(sound: Tensor, defective: Sequence[Tensor], seed: int) -> nn.Module:
    """Returns a segmenter that learned from sets of crops with their masks, uint8 [N, H, W, C + 1].

    Half of each batch is from anywhere on the `sound` photos, and the `defective` sets share the other half.
    Crops are mirrored and change colour. One seed gives the same weights and augmentation to any such sets.
    """
    device, rng = sound.device, torch.Generator().manual_seed(seed)
    with seeded(torch.device("cpu"), seed):
        net = Segmenter(sound.shape[3] - 1).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), RATE, fused=True)
    sets = [sound, *defective]
    shares = [BATCH // 2, *[BATCH // 2 // len(defective)] * len(defective)]
    for step in range(STEPS):
        picks = torch.rand(sum(shares), generator=rng).split(shares)
        crops = torch.cat([each[(pick * len(each)).long()] for each, pick in zip(sets, picks, strict=True)])
        draws = torch.rand(len(crops), DRAWS + 2, generator=rng).to(device)
        for axis in (1, 2):
            crops = torch.where(draws[:, -axis, None, None, None] < 0.5, crops.flip(axis), crops)
        images = _relit(crops[..., :-1] / 127.5 - 1, draws)
        logits, truth = net(images.permute(0, 3, 1, 2)), (crops[..., -1] > 0).float()
        chances = logits.sigmoid()
        dice = (2 * (chances * truth).sum() + 1) / (chances.sum() + truth.sum() + 1)
        optimizer.zero_grad()
        (F.binary_cross_entropy_with_logits(logits, truth) + 1 - dice).backward()
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / (0.1 * STEPS), (1 - step / STEPS) / 0.9)
        optimizer.step()
    fold(net)
    return net.eval()


class Precision:
    """Pixel average precision over any number of photos, in constant memory."""

    def __init__(self) -> None:
        self.counts = np.zeros((BINS, 2), np.int64)  # of sound and of defective pixels, by logit

    def add(self, logits: Tensor, truth: Tensor) -> None:
        bins = ((logits.nan_to_num() / LOGIT_RANGE + 1) * (BINS / 2)).clamp(0, BINS - 1).long()
        self.counts += (2 * bins + truth).flatten().bincount(minlength=2 * BINS).view(BINS, 2).cpu().numpy()

    def average(self) -> float:
        counts = self.counts[::-1]
        precision = counts[:, 1].cumsum() / np.maximum(counts.sum(1).cumsum(), 1)
        return float(precision @ counts[:, 1] / max(int(counts[:, 1].sum()), 1))
