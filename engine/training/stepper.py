"""A task's step made ready to run: planned, raced, compiled, captured and checked."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ganforge.base.errors import UserError, first_line
from ganforge.config.settings import Config
from ganforge.kernels import passes
from ganforge.kernels.blocks import Kernels
from ganforge.kernels.launch import compile_in_parallel
from ganforge.kernels.race import passes_of
from ganforge.kernels.replay import CaptureError, capture
from ganforge.nets.families import FAMILIES, Family
from ganforge.runtime.compiling import compile_step
from ganforge.runtime.host import keep_freed_memory, out_of_memory, seeded
from ganforge.runtime.plan import DTYPES, Plan, choose_plan, common, hardware
from ganforge.runtime.ranks import ALONE, Ranks
from ganforge.tasks.task import METRICS, Task, TrainingData, Variant
from ganforge.training.checks import cached_race, probe, verify

RACE_SECONDS = 15.0  # for compiling tiles; only those that are ready by then take part


@dataclass(frozen=True)
class Start:
    """Where training starts from. The budget that is left decides whether compiling pays."""

    steps_left: int | None = None
    seconds_left: float | None = None
    plan: Plan | None = None  # of the run that is being resumed
    pretrained: Mapping[str, Tensor] = field(default_factory=dict)  # that part of a new run's state


def copied(tensor: Tensor) -> Tensor:
    """Returns a copy of the kind that a checkpoint takes."""
    return tensor.to("cpu", copy=True).contiguous()


class Stepper:
    def __init__(
        self, config: Config, data: TrainingData, start: Start | None = None, *, family: Family | None = None,
        ranks: Ranks = ALONE, say: Callable[[str], None] = lambda _: None,
    ) -> None:  # fmt: skip
        self.config, self.data, self.ranks = config, data, ranks
        self.family = family or FAMILIES[config.network]
        self.batches = data.batches
        self.device = data.batches.images.device
        self.steps = 0
        start = start or Start()
        self._pretrained = start.pretrained
        self.family.check_classes(len(data.counts))
        self.plan = self._first_plan(start)
        torch.set_num_threads(self.plan.threads)
        if self.device.type == "cpu":
            keep_freed_memory()
        self.rng = torch.Generator(self.device)
        while True:
            try:
                self._prepare(say)
                break
            except Exception as fault:
                if isinstance(fault, UserError) or out_of_memory(fault):  # no other plan would mend these
                    raise
                self.plan = self._retreat(fault)
        tried, self.plan = self.plan, common(ranks.all_gather(self.plan), self.plan)
        if replace(tried, notes=(), failures=()) != replace(self.plan, notes=(), failures=()):
            self._prepare(say)
        self._pretrained = {}

    @contextlib.contextmanager
    def distributed(self) -> Iterator[None]:
        """Inside, every rank starts from rank 0's state, and each step averages their gradients."""
        if not self.ranks.joined:
            yield
            return
        self.load(start := self.ranks.broadcast({} if self.ranks.rank else self.state()))
        with self.ranks.watched(), self.ranks.linked(self.device):
            try:
                if self.plan.graph:
                    self._capture_all_reduce(start)
                start.clear()
                yield
            finally:
                self._runs.clear()  # NCCL cannot shut down while a graph holds its calls

    def _capture_all_reduce(self, start: dict[str, Tensor]) -> None:
        """Records the graphs again with the all-reduce in them, and checks them again."""
        self._runs.clear()
        torch.cuda.empty_cache()  # a capture cannot take back the old graphs' memory
        self.batches.prepare(self.steps)
        pool = torch.cuda.graph_pool_handle()
        try:
            with self._backend(), self._layer_seed():
                for variant, run in self._recorded.items():
                    self._runs[variant], found = capture(run, 1, self.rng, pool).replay, []
                    for each in (self._runs[variant], run):
                        self.load(start)
                        with self._layer_seed():
                            found.append(probe(self.task, each))
                    verify(*found)
        except RuntimeError as fault:
            if out_of_memory(fault):
                raise
            raise UserError(
                f"capturing the all-reduce failed ({first_line(fault)}); --set graph=false"
            ) from fault
        self.load(start)

    def _first_plan(self, start: Start) -> Plan:
        """Returns the stored plan if it suits this hardware or else a new one, less what the family bars."""
        plan, notes = start.plan, self.family.notes
        if plan is None or plan.hardware != hardware(self.device):
            plan = choose_plan(
                self.config, self.device, start.steps_left, start.seconds_left, self.ranks.local_size
            )
        if self.family.uncapturable and (plan.compile or plan.graph):
            plan = replace(plan, compile=False, graph=False)
            notes += (f"run eagerly: {self.family.uncapturable}",)
        return replace(plan, notes=tuple(dict.fromkeys([*plan.notes, *notes])))

    def _prepare(self, say: Callable[[str], None]) -> None:
        plan, cuda = self.plan, self.device.type == "cuda"
        self.rng.manual_seed(self.config.seed + 1)  # the weights took `seed`
        task = self.task = self._task(plan.kernels)
        steps = {variant: partial(task.step, *variant) for variant in task.variants()}
        self._runs = {variant: self._with_draws(task, step) for variant, step in steps.items()}
        self._recorded: dict[Variant, Callable[[], None]] = {}  # a graph's compiled kernels must live on
        if not (cuda or plan.compile):
            return
        start = self.state()
        self.batches.prepare(0)
        try:
            truths = {variant: self._plain_step(variant) for variant in steps}
            if cuda and plan.kernels == "triton" and not plan.verdicts:
                say("Checking the kernels and racing them against cuDNN")
                self._race()
            if cuda and plan.kernels == "triton":  # the kernels between the winners
                with self._backend(), compile_in_parallel(self.device):
                    self._run_variants()
            if plan.compile:
                say("Compiling the step")
            pool = torch.cuda.graph_pool_handle() if plan.graph else None
            with self._backend():
                for variant, step in steps.items():
                    self.load(start)
                    compiling = plan.compile and not task.is_brief(variant)
                    run = self._with_draws(task, compile_step(step) if compiling else step)
                    self._recorded[variant] = run
                    self._runs[variant] = capture(run, 1, self.rng, pool).replay if plan.graph else run
                    self.load(start)
                    with self._layer_seed():
                        verify(probe(task, self._runs[variant]), truths[variant])
        finally:
            self.load(start)  # warming up has trained the model

    def _task(self, kernels: Kernels) -> Task:
        dtype = DTYPES[self.plan.precision]
        task = self.config.task_spec.load()(self.config, self.data, dtype, kernels, self.family, self.ranks)
        for name, tensor in task.tensors().items():
            if name in self._pretrained:
                tensor.copy_(self._pretrained[name])
        return task

    def _with_draws(self, task: Task, step: Callable[[], None]) -> Callable[[], None]:
        rng = self.rng

        def run() -> None:
            task.draw(rng)
            step()

        return run

    def _plain_step(self, variant: Variant) -> dict[str, Tensor]:
        """Returns what plain PyTorch computes. It runs first, and frees its memory for the real step."""
        plain = self._task("torch")
        self.rng.manual_seed(self.config.seed + 1)
        # cuDNN caches its choices by `deterministic` but not by `benchmark`: keep these untimed ones apart.
        untimed = torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True)
        with self._backend(), untimed, self._layer_seed():
            return probe(plain, self._with_draws(plain, partial(plain.step, *variant)))

    def _run_variants(self) -> None:
        for run in self._runs.values():
            run()

    def _race(self) -> None:
        forced = self.config.kernels == "triton"
        try:
            with self._backend():
                jobs = passes_of(self._run_variants, self.device)
                verdicts = cached_race(jobs, self.device, forced, RACE_SECONDS)
        except torch.OutOfMemoryError:  # its fp32 references need more than training does
            raise RuntimeError("too little memory to check the kernels") from None
        faults = [f"left out of {name}: {fault}" for name, each in verdicts.items() for fault in each.faults]
        if faults and forced:
            raise RuntimeError(faults[0])
        self.plan = replace(self.plan, verdicts=verdicts, failures=(*self.plan.failures, *faults))

    def _retreat(self, fault: Exception) -> Plan:
        """Returns the plan without its most elaborate part. One that was asked for by name stays."""
        plan, why = self.plan, first_line(fault)

        def without(part: str, **changes: Any) -> Plan:
            return replace(plan, failures=(*plan.failures, f"without {part}, after {why}"), **changes)

        if plan.compile and self.config.compile == "auto":
            return without("compiling", compile=False)
        if self.family.foreign and isinstance(fault, CaptureError):  # their layers are the likelier cause
            return without("a CUDA graph", graph=False)
        if plan.kernels == "triton" and self.config.kernels == "auto":
            return without("Triton", kernels="torch", verdicts={})
        if plan.compile or plan.kernels == "triton":
            raise UserError(
                f"the path set by compile= or kernels= failed: {why}. Leave the setting out"
            ) from fault
        if plan.graph:
            return without("a CUDA graph", graph=False)
        raise fault

    @contextlib.contextmanager
    def _backend(self) -> Iterator[None]:
        """Applies the plan's choices, for as long as kernels are being launched or recorded."""
        exact, verdicts = self.config.deterministic, self.plan.verdicts
        with (
            torch.backends.cudnn.flags(
                enabled=True, benchmark=not exact, deterministic=exact, allow_tf32=True
            ),
            passes.choosing(lambda job: verdicts[str(job)].tile) if verdicts else contextlib.nullcontext(),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),  # cuDNN's choices are kept for each thread
        ):
            yield

    def _layer_seed(self) -> contextlib.AbstractContextManager[object]:
        """Seeds PyTorch's own generator by the step, so that a user's random layers too resume exactly."""
        if not self.family.foreign:
            return contextlib.nullcontext()
        return seeded(self.device, hash((self.config.seed, self.steps, self.ranks.rank)))

    def step(self) -> None:
        """Takes one step. On CUDA this only queues the work."""
        self.batches.prepare(self.steps)
        with contextlib.nullcontext() if self.plan.graph else self._backend(), self._layer_seed():
            self._runs[self.task.variant(self.steps)]()
        self.steps += 1

    def metrics(self) -> dict[str, float]:
        """Waits for the latest step, and returns its metrics as means over the ranks."""
        return dict(zip(METRICS, self.ranks.mean(self.task.metrics).tolist(), strict=True))

    def run(self, steps: int) -> dict[str, float]:
        for _ in range(steps):
            self.step()
        return self.metrics()

    def weight_hashes(self) -> list[str]:
        """Returns each rank's hash of both networks."""
        weights = b"".join(each.flat[0].cpu().numpy().tobytes() for each in self.task.optimizers.values())
        return self.ranks.all_gather(hashlib.sha256(weights).hexdigest()[:16])

    def state(self) -> dict[str, Tensor]:
        """Returns a copy of all training state, on the CPU."""
        live = self.task.tensors() | {f"rng.{self.device.type}": self.rng.get_state()}
        return {name: copied(t) for name, t in live.items()}

    def check(self, state: dict[str, Tensor]) -> None:
        """Raises if a checkpoint is of other networks than these."""
        self.family.check_state(self.task.tensors(), state)

    def hand_back(self) -> None:
        self.family.hand_back(lambda: (self.model(), self.task.d))

    def load(self, state: dict[str, Tensor]) -> None:
        """Copies the state in place, because a captured graph holds the addresses."""
        for name, tensor in self.task.tensors().items():
            if name in state or not name.endswith((".scale", ".calm")):  # only fp16 runs store a loss scale
                tensor.copy_(state[name])
        for optimizer in self.task.optimizers.values():
            optimizer.refresh()
        self.steps = int(state["steps"])
        if (rng := state.get(f"rng.{self.device.type}")) is not None:
            self.rng.set_state(rng)
        else:  # another kind of device wrote it
            self.rng.manual_seed(self.config.seed + 1 + self.steps)

    def model(self) -> nn.Module:
        with self._layer_seed():
            return self.task.model()
