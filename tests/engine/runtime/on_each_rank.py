"""Run by torchrun: `on_each_rank.py JOBS.json`. Each job is a command's name and its arguments."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import ganforge


def without_batch_norm():
    torch.manual_seed(0)
    g = nn.Sequential(nn.ConvTranspose2d(6, 8, 4), nn.ReLU(), nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh())
    d = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4))
    return {"generator": g, "discriminator": d}


if __name__ == "__main__":
    for command, arguments in json.loads(Path(sys.argv[1]).read_text()):
        getattr(ganforge, command)(
            **arguments | (without_batch_norm() if "own" in str(arguments.get("out")) else {})
        )
