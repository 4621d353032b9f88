"""Are a run's characters legible, varied and in one hand? A classifier trained on real ones reads them."""

import argparse
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import ganforge
from bench.speed import classifier
from ganforge import Model, load
from ganforge.runs.folder import Run


def spread(values: Tensor, labels: Tensor) -> Tensor:
    """For each class, the root mean square distance from its mean."""
    return torch.stack(
        [values[labels == label].flatten(1).float().var(0).sum().sqrt() for label in labels.unique()]
    )


def traits(images: Tensor) -> Tensor:
    """[N, 3]: how much ink, its slant, and its height against its width."""
    ink = (images[..., 0].float() - images[:, :1, :1, 0]).abs() + 1e-3
    weights = ink / ink.sum((1, 2), keepdim=True)
    y, x = torch.meshgrid(*map(torch.arange, ink.shape[1:]), indexing="ij")
    y, x = (each - (weights * each).sum((1, 2), keepdim=True) for each in (y, x))
    xx, yy, xy = ((weights * product).sum((1, 2)) for product in (x * x, y * y, x * y))
    return torch.stack([ink.sum((1, 2)).log(), xy / (xx + yy), (yy / xx).log()], 1)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="of `glyphs`, or of another recipe on one class")
    parser.add_argument("--count", type=int, default=200, help="samples of each class")
    parser.add_argument("--steps", type=int, default=1000, help="of the reader's training")
    parser.add_argument("--checkpoint", default="best")
    options = parser.parse_args(argv)
    header = Run(options.run).load(options.checkpoint, None)[0]
    model, data = load(options.run, Model, checkpoint=options.checkpoint), header.data or ""
    config = replace(header.config, classes=(), include=(), holdout=0.2)
    classes = tuple(
        ganforge.inspect(
            data, layout=config.layout, class_names=config.class_names, labels_file=config.labels_file
        ).classes
    )
    train, test = (classifier.real(data, replace(config, split=s), classes) for s in ("train", "test"))  # type: ignore[arg-type]
    reader = classifier.Classifier([train], len(classes), options.steps, seed=0)

    asked = torch.tensor(list(map(classes.index, model.classes or header.config.classes)))
    hands = np.stack([model.sample(options.count, class_name=name) for name in model.classes or [None]])
    drawn = classifier.Labelled(torch.from_numpy(hands).flatten(0, 1), asked.repeat_interleave(options.count))
    like = classifier.Labelled(*(each[torch.isin(test.labels, asked)] for each in test))
    right = reader.right(drawn).view(len(asked), -1).mean(1)
    found = {
        "held-out real read": reader.right(test).mean(),
        "samples read": right.mean(),
        "worst class": right.min(),
    }
    for name, view in (("pixels", torch.Tensor.float), ("reader's features", reader.features)):
        ratios = spread(view(drawn.images), drawn.labels) / spread(view(like.images), like.labels)
        found |= {f"spread over real, {name}": ratios.mean(), f"  least, {name}": ratios.min()}
    if len(asked) > 1:
        values = traits(drawn.images).view(len(asked), options.count, -1)
        for index, name in enumerate(("ink", "slant", "proportions")):
            pairs = values[..., index].corrcoef()[~torch.eye(len(asked), dtype=torch.bool)]
            found[f"one latent's {name}, correlation across classes"] = pairs.mean()
    print(f"step {model.step:,}", *(f"{name:56}{value:.3f}" for name, value in found.items()), sep="\n")
    return {name: value.item() for name, value in found.items()}


if __name__ == "__main__":
    main()
