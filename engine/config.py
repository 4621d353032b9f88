"""A run's settings: frozen data, saved with the run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Config:
    # Pictures
    size: tuple[int, int] = (64, 64)  # width, height
    channels: int = 3
    flip: bool = False  # mirror real images at random

    # Networks
    latent: int = 100
    width: int = 64  # channels next to the image; they double at each halving, up to eight times this

    # Update rule
    batch: int = 64
    seed: int = 0
    lr_g: float = 2e-4
    lr_d: float = 2e-4
    beta1: float = 0.5
    beta2: float = 0.999
    ema_half_life_images: int = 0  # of the generator's weight average; 0 keeps none

    # Plan
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    graph: bool = True  # replay the step as a CUDA graph
    deterministic: bool = False  # bit-identical results on CUDA; a CPU always gives them
    threads: int = 0  # 0: as many as the process may use
