"""Trains the default recipe for a minute, as a user would, and draws its samples."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import ganforge
from ganforge.runs.folder import Run
from ganforge.runtime.plan import Plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, default=Path("reports/samples.png"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = ganforge.train(options.data, Path(scratch, "run"), minutes=1)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ganforge.sample(run, 64, grid=True)[0], options.out)
        header = Run(run).load("last", None)[0]
    print(f"{header.step * header.config.batch:,} images in {header.seconds:.0f} s, start-up included")
    if dropped := Plan.from_json(str(header.plan)).failures:
        sys.exit("\n".join(dropped))


if __name__ == "__main__":
    main()
