"""The plan: how a run computes. It is chosen once, printed and stored, and chosen again on other hardware."""

import json
import os
import platform
import shutil
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import torch

from ganforge.base.errors import UserError
from ganforge.base.limits import core_count
from ganforge.config.settings import Config
from ganforge.kernels.blocks import Kernels
from ganforge.kernels.dialect import INSTALLED, INTERPRETED, triton
from ganforge.kernels.launch import obstacle
from ganforge.kernels.race import Verdict, source_hash

KERNELS = {"triton": "Triton kernels", "cpu": "oneDNN with tuned layer forms", "torch": "PyTorch operators"}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TORCH_THREADS = torch.get_num_threads()  # before any run sets its own

# Compiling fuses only the few small operators around the kernels, so a short run is not worth its start-up.
COMPILE_FROM_SECONDS, COMPILE_FROM_STEPS = 300, 300_000


@dataclass(frozen=True)
class Plan:
    hardware: str
    precision: str
    kernels: Kernels
    compile: bool
    graph: bool
    threads: int
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # the race's, for each convolution pass
    notes: tuple[str, ...] = ()  # why a faster path was not tried
    failures: tuple[str, ...] = ()  # what was tried and dropped

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        verdicts = {name: Verdict.from_dict(each) for name, each in fields["verdicts"].items()}
        remarks = {key: tuple(fields.get(key, ())) for key in ("notes", "failures")}
        return cls(**fields | remarks | {"verdicts": verdicts})

    def describe(self) -> list[str]:
        path = [self.precision, "channels-last", KERNELS[self.kernels]]
        if self.compile:
            path.append("compiled")
        path.append("one CUDA graph" if self.graph else f"threads={self.threads}")
        lines = [self.hardware, ", ".join(path)]
        if self.verdicts:
            lost = [name for name, verdict in self.verdicts.items() if verdict.tile is None]
            lines.append(
                f"Triton runs {len(self.verdicts) - len(lost)} of {len(self.verdicts)} convolution passes"
            )
            lines += [f"cuDNN runs {name}" for name in lost]
        return [*lines, *self.notes, *self.failures]


def choose_device(name: str | None, local_rank: int | None = None) -> torch.device:
    """Returns the device to compute on. A rank takes the GPU of its number."""
    if name not in (None, "cpu", "cuda"):
        raise UserError(f"unknown device {name!r}: use cpu or cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("no CUDA device is available: use --device cpu, or run `ganforge doctor` to see why")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank is not None:
        if local_rank >= (found := torch.cuda.device_count()):
            raise UserError(f"this machine has more ranks than its {found} GPUs; lower --nproc-per-node")
        torch.cuda.set_device(local_rank)
    return torch.device("cuda", torch.cuda.current_device())


def usable_cores() -> int:
    """Returns the threads to use. PyTorch counts physical cores, but does not see a container's quota."""
    return min(_TORCH_THREADS, core_count())


def native_precision(device: torch.device) -> str:
    """Returns bf16 only where the hardware has it: the library's own checks count emulation."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    in_use = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return "bf16" if in_use and torch.cpu._is_avx512_bf16_supported() else "fp32"


def hardware(device: torch.device) -> str:
    """Returns a description of all that a plan depends on."""
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
        name += f", Triton {triton.__version__}, kernels {source_hash()[:8]}" if INSTALLED else ""
    else:
        name = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
        name += " with bf16" if native_precision(device) == "bf16" else ""
        name += f", {usable_cores()} cores"
    return f"{name}, torch {torch.__version__}"


def missing_compiler(variable: str, *names: str) -> str | None:
    wanted = [os.environ[variable]] if variable in os.environ else names
    return None if any(map(shutil.which, wanted)) else f"no compiler was found ({' or '.join(wanted)})"


def kernels_obstacle(device: torch.device, precision: str) -> str | None:
    # Triton builds its launchers with the C compiler.
    return obstacle(device, DTYPES[precision]) or (
        None if INTERPRETED else missing_compiler("CC", "gcc", "clang")
    )


def compile_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return missing_compiler("CXX", "g++", "clang++", "cl")
    return missing_compiler("CC", "gcc", "clang") if INSTALLED else "Triton is not installed"


def choose_plan(
    config: Config, device: torch.device, steps: int | None, seconds: float | None, sharers: int = 1
) -> Plan:
    """Returns a plan by fixed rules; the race fills in the verdicts later.

    A path asked for by name must be available. `sharers` is the number of ranks on this machine.
    """
    cuda, notes = device.type == "cuda", []
    precision = native_precision(device) if config.precision == "auto" else config.precision

    def available(setting: str, forced: bool, wanted: bool, why_not: str | None) -> bool:
        if forced and why_not:
            raise UserError(f"{setting} cannot be used: {why_not}. Leave the setting out")
        if wanted and why_not:
            notes.append(f"without {setting}: {why_not}")
        return (forced or wanted) and not why_not

    long = (seconds or 0) >= COMPILE_FROM_SECONDS or (steps or 0) >= COMPILE_FROM_STEPS
    wanted = cuda and config.kernels == "auto"
    fused = available(
        "kernels=triton", config.kernels == "triton", wanted, kernels_obstacle(device, precision)
    )
    wanted = cuda and long and config.compile == "auto"
    atomic = cuda and config.deterministic and config.aid != "none"  # as Inductor pools the aid's gradient
    why_not = "with an aid it is not deterministic" if atomic else compile_obstacle(device)
    compiled = available("compile=true", config.compile is True, wanted, why_not)
    threads = config.threads or max(1, min(usable_cores(), core_count() // sharers))
    kernels: Kernels = "triton" if fused else "torch" if cuda or config.kernels == "torch" else "cpu"
    return Plan(
        hardware(device), precision, kernels, compiled, cuda and config.graph, threads, notes=tuple(notes)
    )


def common(plans: list[Plan], own: Plan) -> Plan:
    """Returns `own`, less what any rank cannot do: all must run the same step."""
    if len(precisions := {plan.precision for plan in plans}) > 1:
        raise UserError(
            f"the ranks' hardware suits {' and '.join(sorted(precisions))}; choose with --set precision="
        )
    if any(plan.kernels != own.kernels for plan in plans):
        own = replace(own, kernels="torch", verdicts={})
    notes = tuple(dict.fromkeys(note for plan in plans for note in plan.notes))
    failures = tuple(dict.fromkeys(failure for plan in plans for failure in plan.failures))
    own = replace(own, notes=notes, failures=failures)
    return replace(own, compile=all(p.compile for p in plans), graph=all(p.graph for p in plans))
