"""Does a run's generated set help a classifier? Held-out accuracy with and without it, over several seeds.

The classifier gets the images that the run trained on, and is tested on those that it left out: by
`include` if the run has one, else the test split.
"""

import argparse
import statistics
from dataclasses import replace

import torch

from bench.speed import classifier
from ganforge import Model, load
from ganforge.runs.folder import Run


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--count", type=int, default=2000, help="generated images")
    options = parser.parse_args(argv)
    header, model = Run(options.run).load("best", None)[0], load(options.run, Model)
    config, classes = header.config, header.classes
    rest = (
        replace(config, include=(), exclude=config.include)
        if config.include
        else replace(config, split="test")
    )
    train, test = (classifier.real(header.data or "", each, classes) for each in (config, rest))
    found: dict[str, list[float]] = {"real": [], "real and generated": [], "generated alone": []}
    for seed in range(options.seeds):
        drawn = classifier.generated(
            model, train.labels[torch.arange(options.count) % len(train.labels)], seed
        )
        for scores, sets in zip(found.values(), ([train], [train, drawn], [drawn]), strict=True):
            trained = classifier.Classifier(sets, len(classes), options.steps, seed, config.flip)
            scores.append(100 * trained.right(test).mean().item())
    commonest = (test.labels == train.labels.mode().values).float().mean()
    print(f"{len(train.labels)} real images, {len(test.labels)} held out; commonest class {commonest:.1%}")
    for name, scores in found.items():
        each = " ".join(f"{score:.1f}" for score in scores)
        print(f"{name:20}{statistics.mean(scores):5.1f}% +- {statistics.stdev(scores):.1f}  ({each})")
    return found


if __name__ == "__main__":
    main()
