"""The published protocol for few labels: each count of labels, over random draws, with controls.

Run it again with the same folder to go on where it stopped, or to add draws.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import ganforge
from ganforge.base.files import write_atomic
from ganforge.metrics.accuracy import Accuracy
from ganforge.runs.folder import Run

SUPERVISED = {"adversarial_weight": 0, "consistency_weight": 0}
METHODS: dict[str, dict[str, Any]] = {
    "semi": {},
    "ss-dcgan": {"recipe": "ss-dcgan"},
    "no-generator": {"adversarial_weight": 0},
    "labels-alone": SUPERVISED,
    "all-labels": SUPERVISED | {"labels": 0},
}


def error_of(folder: Path, data: str, settings: dict[str, Any]) -> float:
    """Of one run on the test split, in percent. Whatever is left of its training is done first."""
    asked, record = {"data": data} | settings, folder.with_name(f"{folder.name}.json")
    known: dict[str, Any] = json.loads(record.read_text()) if record.exists() else {"asked": asked}
    if known["asked"] != asked:
        raise SystemExit(f"{folder} was trained with {known['asked']}; use another --out")
    if "error" not in known:
        write_atomic(record, json.dumps(known).encode())
        ganforge.resume(folder) if Run(folder).saved() else ganforge.train(data, folder, **settings)
        found = ganforge.eval(folder, data, split="test")
        assert isinstance(found, Accuracy)
        write_atomic(record, json.dumps(known := known | {"error": 100 * (1 - found.accuracy)}).encode())
    return known["error"]


def main(argv: list[str] | None = None) -> dict[tuple[str, int], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="with a test split, or give --set holdout=0.2")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--labels", type=int, nargs="+", default=[20, 50, 100, 200])
    parser.add_argument("--recipe", default="semi", help="of every method but ss-dcgan")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as minutes=30")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    given = dict(pair.split("=", 1) for pair in options.set)
    budget = {} if given.keys() & {"steps", "epochs"} else {"minutes": "10"}
    errors: dict[tuple[str, int], dict[int, float]] = {}
    for draw, labels, method in itertools.product(range(options.draws), options.labels, options.methods):
        settings: dict[str, Any] = {"recipe": options.recipe, "labels": labels, "seed": draw}
        settings |= budget | given | METHODS[method]
        folder = options.out / f"{method}-{settings['labels']}-{draw}"
        errors.setdefault((method, settings["labels"]), {})[draw] = error_of(folder, options.data, settings)
    print("| Method | Labels | Test error, % | Deviation | Draws |\n|---|---|---|---|---|")
    found = {key: list(draws.values()) for key, draws in errors.items()}
    for (method, labels), each in sorted(found.items()):
        deviation = f"{statistics.stdev(each):.2f}" if len(each) > 1 else ""
        print(f"| {method} | {labels or 'all'} | {statistics.mean(each):.2f} | {deviation} | {len(each)} |")
    return found


if __name__ == "__main__":
    main()
