"""A task made ready to run: planned, raced, compiled, captured and checked."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ganforge.base.errors import UserError, first_line
from ganforge.config.settings import Config
from ganforge.data.loaders.batches import Batches
from ganforge.kernels import passes
from ganforge.kernels.blocks import Kernels
from ganforge.kernels.launch import compile_in_parallel
from ganforge.kernels.race import passes_of
from ganforge.kernels.replay import CaptureError, capture
from ganforge.nets.families import BUILT_IN
from ganforge.nets.own import Own, check_fit
from ganforge.runtime.compiling import compile_step
from ganforge.runtime.host import keep_freed_memory, out_of_memory, seeded
from ganforge.runtime.plan import DTYPES, Plan, choose_plan, common, hardware
from ganforge.runtime.ranks import ALONE, Ranks
from ganforge.tasks.classify import Classify
from ganforge.tasks.generate import Generate
from ganforge.tasks.task import METRICS, Task, Variant
from ganforge.tasks.translate import Translate
from ganforge.training.checks import cached_race, probe, verify

RACE_SECONDS = 15.0  # for compiling tiles; only those that are ready by then take part
TASKS: dict[str, Callable[..., Task]] = {
    "classify": Classify,
    "generate": Generate,
    "colorize": Translate,
    "translate": Translate,
}


def copied(tensor: Tensor) -> Tensor:
    """As a checkpoint takes it."""
    return tensor.to("cpu", copy=True).contiguous()


class Stepper:
    """`stored` is the plan of the run being resumed. The budget left decides whether compiling pays.

    `counts` and `examples` are as in `Task`. `given` is the pretrained part of a new run's state.
    """

    def __init__(
        self, config: Config, batches: Batches, counts: Sequence[int] = (), *, stored: Plan | None = None,
        steps_left: int | None = None, seconds_left: float | None = None, say: Callable[[str], None],
        given: dict[str, Tensor] | None = None, examples: Tensor | None = None, own: Own | None = None,
        ranks: Ranks = ALONE,
    ) -> None:  # fmt: skip
        self.counts, self.own, self._given, self._examples = counts, own, given or {}, examples
        self.config, self.batches, self.device, self.steps = config, batches, batches.images.device, 0
        reuse = stored is not None and stored.hardware == hardware(self.device)
        self.ranks, situation = ranks, (self.device, steps_left, seconds_left, ranks.local_size)
        self.plan = stored if stored and reuse else choose_plan(config, *situation)
        if own:
            own.check_classes(len(counts))
            self.plan = self._allowed_by(own)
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
        self._given = {}

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Inside, every rank starts from rank 0's state, and each step averages their gradients."""
        if not self.ranks.joined:
            yield
            return
        self.load(start := self.ranks.broadcast({} if self.ranks.rank else self.state()))
        with self.ranks.watched(), self.ranks.linked(self.device):
            try:
                if self.plan.graph:
                    self._capture_together(start)
                start.clear()
                yield
            finally:
                self._runs.clear()  # NCCL cannot shut down while a graph holds its calls

    def _capture_together(self, start: dict[str, Tensor]) -> None:
        """The graphs were tried out alone. Now they are recorded with the all-reduce, and checked again."""
        self._runs.clear()
        torch.cuda.empty_cache()  # a capture cannot take back the old graphs' memory
        self.batches.prepare(self.steps)
        pool = torch.cuda.graph_pool_handle()
        try:
            with self._backend(), self._own_randomness():
                for variant, run in self._recorded.items():
                    self._runs[variant], found = capture(run, 1, self.rng, pool).replay, []
                    for each in (self._runs[variant], run):
                        self.load(start)
                        with self._own_randomness():
                            found.append(probe(self.task, each))
                    verify(*found)
        except RuntimeError as fault:
            if out_of_memory(fault):
                raise
            raise UserError(
                f"capturing the all-reduce failed ({first_line(fault)}); --set graph=false"
            ) from fault
        self.load(start)

    def _allowed_by(self, own: Own) -> Plan:
        plan, notes = self.plan, own.notes
        if own.uncapturable and (plan.compile or plan.graph):
            plan = replace(plan, compile=False, graph=False)
            notes = [*notes, f"run eagerly: {own.uncapturable}"]
        return replace(plan, notes=tuple(dict.fromkeys([*plan.notes, *notes])))

    def _prepare(self, say: Callable[[str], None]) -> None:
        plan, cuda = self.plan, self.device.type == "cuda"
        self.rng.manual_seed(self.config.seed + 1)  # the weights took `seed`
        task = self.task = self._task(plan.kernels)
        steps = {variant: partial(task.step, *variant) for variant in task.variants()}
        self._runs = {variant: self._drawing(task, step) for variant, step in steps.items()}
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
                    run = self._drawing(task, compile_step(step) if plan.compile else step)
                    self._recorded[variant] = run
                    self._runs[variant] = capture(run, 1, self.rng, pool).replay if plan.graph else run
                    self.load(start)
                    with self._own_randomness():
                        verify(probe(task, self._runs[variant]), truths[variant])
        finally:
            self.load(start)  # warming up has trained the model

    def _task(self, kernels: Kernels) -> Task:
        kind, dtype = TASKS[self.config.task], DTYPES[self.plan.precision]
        nets = self.own.nets if self.own else BUILT_IN
        task = kind(self.config, self.batches, dtype, kernels, self.counts, self._examples, nets, self.ranks)
        for name, tensor in task.tensors().items():
            if name in self._given:
                tensor.copy_(self._given[name])
        return task

    def _drawing(self, task: Task, step: Callable[[], None]) -> Callable[[], None]:
        rng = self.rng

        def run() -> None:
            task.draw(rng)
            step()

        return run

    def _plain_step(self, variant: Variant) -> dict[str, Tensor]:
        """Taken first, so that its memory is free again before the real step needs any."""
        plain = self._task("torch")
        self.rng.manual_seed(self.config.seed + 1)
        # cuDNN caches its choices by `deterministic` but not by `benchmark`: keep these untimed ones apart.
        untimed = torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True)
        with self._backend(), untimed, self._own_randomness():
            return probe(plain, self._drawing(plain, partial(plain.step, *variant)))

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
        """The plan without its most elaborate part. A part that was asked for by name is never dropped."""
        plan, why = self.plan, first_line(fault)

        def without(part: str, **changes: Any) -> Plan:
            return replace(plan, failures=(*plan.failures, f"without {part}, after {why}"), **changes)

        if plan.compile and self.config.compile == "auto":
            return without("compiling", compile=False)
        if self.own and isinstance(fault, CaptureError):  # their layers are the likelier cause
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
        """The plan's choices, for as long as kernels are being launched or recorded."""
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

    def _own_randomness(self) -> contextlib.AbstractContextManager[object]:
        """A user's layers draw from PyTorch's generator. Seeded by the step, they too resume exactly."""
        return (
            seeded(self.device, hash((self.config.seed, self.steps, self.ranks.rank)))
            if self.own
            else contextlib.nullcontext()
        )

    def step(self) -> None:
        """On CUDA this only queues the work."""
        self.batches.prepare(self.steps)
        with contextlib.nullcontext() if self.plan.graph else self._backend(), self._own_randomness():
            self._runs[self.task.variant(self.steps)]()
        self.steps += 1

    def metrics(self) -> dict[str, float]:
        """Of the latest step, which this waits for: means over the ranks."""
        return dict(zip(METRICS, self.ranks.mean(self.task.metrics).tolist(), strict=True))

    def run(self, steps: int) -> dict[str, float]:
        for _ in range(steps):
            self.step()
        return self.metrics()

    def weight_hashes(self) -> list[str]:
        """Each rank's, of both networks."""
        weights = b"".join(each.flat[0].cpu().numpy().tobytes() for each in self.task.optimizers.values())
        return self.ranks.all_gather(hashlib.sha256(weights).hexdigest()[:16])

    def state(self) -> dict[str, Tensor]:
        """A copy of all training state, on the CPU."""
        live = self.task.tensors() | {f"rng.{self.device.type}": self.rng.get_state()}
        return {name: copied(t) for name, t in live.items()}

    def check(self, state: dict[str, Tensor]) -> None:
        """That a checkpoint is of the user's own networks, as they are now."""
        if self.own:
            held = ("g.master.", "d.master.", "g.buffer.", "d.buffer.")
            both = self.task.tensors(), state
            check_fit(*({n: t for n, t in each.items() if n.startswith(held)} for each in both))

    def hand_back(self) -> None:
        """The user's own modules take the latest weights."""
        if self.own:
            self.own.receive(self.model().state_dict(), self.task.d.state_dict())

    def load(self, state: dict[str, Tensor]) -> None:
        """Copies in place, because a captured graph holds the addresses."""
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
        with self._own_randomness():
            return self.task.model()
