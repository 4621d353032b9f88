"""Trains the stock eager DCGAN on real data, and keeps its generator at even intervals.

The baseline is spared two costs: its images are decoded beforehand, and its clock is its start-up plus
steps at its median pace, so that a busy machine cannot slow it.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from bench.speed.stock import Level, Stock
from ganforge.config.settings import Config
from ganforge.data.loaders.dataset import open_dataset
from ganforge.runtime.plan import choose_device

SNAPSHOTS = 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--images", type=int, default=90_000)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    options = parser.parse_args()
    config, device = (
        Config(size=(options.size, options.size), seed=options.seed),
        choose_device(options.device),
    )
    torch.backends.cudnn.benchmark = True
    dataset = open_dataset(options.data, config, device=device, say=lambda _: None)
    stock = Stock(Level(), config, dataset.batches(config.batch, config.seed), torch.float32)
    options.out.mkdir(parents=True, exist_ok=True)
    start_up, paces, marks = time.time() - psutil.Process().create_time(), [], []
    for snapshot in range(1, SNAPSHOTS + 1):
        while stock.steps * config.batch * SNAPSHOTS < options.images * snapshot:
            began = time.perf_counter()
            stock.step()  # it reads its losses, which waits for the device
            paces.append(time.perf_counter() - began)
        weights = {name: value.contiguous() for name, value in stock.g.state_dict().items()}
        save_file(weights, options.out / f"{stock.steps}.safetensors")
        marks.append(stock.steps)
    pace = statistics.median(paces)
    rows = [{"step": n, "images": n * config.batch, "seconds": start_up + n * pace} for n in marks]
    (options.out / "clock.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
