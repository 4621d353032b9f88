"""The score that is taken while a classifier trains. It sees no hidden label and no test image."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ganforge.base.pixels import sheet
from ganforge.models.classifier import Classifier

MOST = 512  # images of either kind


class ClassScore(NamedTuple):
    """Neither can rank two sound models, but both show a collapse."""

    distance: float  # the error on the labelled images
    variety: float  # the share of the classes that the other images are spread over


class ClassMonitor:
    def __init__(self, examples: Tensor, labels: Tensor, pile: Tensor) -> None:
        every = -(-len(labels) // MOST)
        self.examples, self.labels, self.pile = (
            t.cpu().numpy() for t in (examples[::every], labels[::every], pile)
        )

    def __call__(self, model: Classifier) -> ClassScore:
        wrong = model.fitted(self.examples).argmax(1) != self.labels
        shares = np.unique(model.fitted(self.pile).argmax(1), return_counts=True)[1] / len(self.pile)
        in_use = np.exp(-(shares * np.log(shares)).sum())
        return ClassScore(float(wrong.mean()), float(in_use / min(len(model.classes), len(self.pile))))

    def grid(self, model: Classifier, cells: int) -> np.ndarray:
        """Returns a row for each of the first classes: one labelled image, then others that it puts there."""
        side = min(max(round(cells**0.5), len(model.classes)), 2 * round(cells**0.5))
        guesses, rows = model.fitted(self.pile).argmax(1), []
        for label in range(min(side, len(model.classes))):
            row = np.full((side, *self.pile.shape[1:]), 255, np.uint8)
            found = np.concatenate([self.examples[self.labels == label][:1], self.pile[guesses == label]])[
                :side
            ]
            row[: len(found)] = found
            rows.append(row)
        return sheet(np.concatenate(rows), side)
