"""`eval` of a classifier: how often it is right, by class, and what it confuses."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ganforge.base.errors import UserError
from ganforge.base.files import create
from ganforge.base.pixels import as_image, opaque, png
from ganforge.data.sources import printable
from ganforge.data.sources.selection import listed, lot
from ganforge.metrics.sets import Request, unseen
from ganforge.models.classifier import Classifier

CELL, MOST_DRAWN = 48, 50  # pixels; classes, of which those with most errors are drawn
RIGHT, WRONG = np.array([40, 110, 190]), np.array([215, 60, 40])


@dataclass(frozen=True)
class Accuracy:
    images: int
    split: str
    accuracy: float
    classes: dict[str, dict[str, Any]]  # name: images, accuracy, precision, and what else it was taken for
    picture: str

    def lines(self) -> list[str]:
        def share(value: float | None) -> str:
            return f"{'-' if value is None else f'{value:.1%}':>11}"

        table = [
            f"{row['images']:>8,}{share(row['accuracy'])}{share(row['precision'])}  {name}"
            + "".join(f" ({n:,} taken for {other})" for other, n in [*row["taken_for"].items()][:1])
            for name, row in self.classes.items()
        ]
        return [
            f"Images    {self.images:,}: {self.split}",
            f"Accuracy  {self.accuracy:.2%}  (error {1 - self.accuracy:.2%})",
            f"{'Images':>8}{'Accuracy':>11}{'Precision':>11}  Class",
            *map(printable, table),
            f"Picture   {self.picture}  (down: the true class; across: the answer)",
        ]


def _confusion(counts: Counter[tuple[int, int]], faces: dict[int, np.ndarray]) -> np.ndarray:
    """Draws the matrix. Each class is headed by one of its images, which needs no font for its name."""
    totals, errors = Counter[int](), Counter[int]()
    for (truth, answer), n in counts.items():
        totals[truth] += n
        errors.update({truth: n, answer: n} if truth != answer else {truth: 0})
    drawn = sorted(label for label, _ in errors.most_common(MOST_DRAWN))
    pen = ImageDraw.Draw(picture := Image.new("RGB", [CELL * (len(drawn) + 1)] * 2, "white"))  # type: ignore[arg-type]
    for row, truth in enumerate(drawn, 1):
        face = opaque(as_image(faces[truth])).resize((CELL - 2, CELL - 2))
        for corner in ((1, row * CELL + 1), (row * CELL + 1, 1)):
            picture.paste(face, corner)
        for column, answer in enumerate(drawn, 1):
            if n := counts[truth, answer]:
                depth, x, y = (n / totals[truth]) ** 0.5, column * CELL, row * CELL
                fill = 255 + depth * ((RIGHT if truth == answer else WRONG) - 255)
                pen.rectangle((x + 1, y + 1, x + CELL - 2, y + CELL - 2), tuple(fill.astype(int).tolist()))
                ink = "white" if depth > 0.6 else "black"
                pen.text((x + CELL / 2, y + CELL / 2), str(n), ink, anchor="mm", font_size=14)
    return np.asarray(picture)


def evaluate(model: Classifier, request: Request) -> Accuracy:
    source, split, config = unseen(request, {"unlabeled": ""} | model.fitting)
    say, picture = request.say, request.picture
    model = replace(model, fitting=config.fitting())
    numbers = {name: number for number, name in enumerate(model.classes)}
    if unknown := sorted(set(source.labels) - {"", *numbers}):
        raise UserError(printable(f"the model has no class {listed(map(repr, unknown))}; see --set classes"))
    rows = [row for row, label in enumerate(source.labels) if label]
    if request.count:
        rows = sorted(sorted(rows, key=lambda row: lot(source.key(source.names[row])))[: request.count])
    if not rows:
        raise UserError(f"{source.title} has no images in class folders; `ganforge classify` needs no labels")
    source = replace(source, names=[source.names[r] for r in rows], labels=[source.labels[r] for r in rows])
    say(f"Evaluating step {model.step:,} with {model.backend}")
    counts, faces = Counter[tuple[int, int]](), dict[int, np.ndarray]()
    for place, image, probabilities in model.of_source(source):
        truth, answer = numbers[source.labels[place]], int(probabilities.argmax())
        counts[truth, answer] += 1
        for label in (truth, answer):
            if label not in faces or (label == truth == answer and counts[truth, answer] == 1):
                faces[label] = image.copy() if label == truth else np.full_like(image, 200)
    if not counts:
        raise source.nothing_usable({})
    for line in source.remarks([], {}, most=10):
        say(line)
    create(picture, png(_confusion(counts, faces)))
    truths, answers = Counter[int](), Counter[int]()
    others: list[dict[str, int]] = [{} for _ in numbers]
    for (truth, answer), n in counts.most_common():
        truths[truth] += n
        answers[answer] += n
        others[truth] |= {model.classes[answer]: n} if truth != answer else {}
    classes = {
        name: {
            "images": truths[k],
            "accuracy": counts[k, k] / truths[k] if truths[k] else None,
            "precision": counts[k, k] / answers[k] if answers[k] else None,
            "taken_for": others[k],
        }
        for name, k in numbers.items()
    }
    right = sum(counts[k, k] for k in numbers.values())
    return Accuracy(counts.total(), split, right / counts.total(), classes, str(picture))
