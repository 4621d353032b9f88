"""A user's own generator and discriminator as a family: tried out, and given the speed-ups that fit."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ganforge.base.errors import UserError, first_line
from ganforge.base.terminal import counted
from ganforge.config.settings import Settings
from ganforge.kernels import fuse
from ganforge.nets.adapted import OwnDiscriminator, OwnGenerator, duplicate
from ganforge.nets.families import FAMILIES, Family

NOT_OWN = (  # settings that shape the built-in networks
    "network", "width", "doublings", "smooth", "d_norm", "aid", "deep", "taper", "d_width_share", "codes",
    "standardise", "critic", "muon_g",
)  # fmt: skip
PROBE = 3  # images in a trial call
# Names of autograd's nodes through which a probability stays one.
PASSING = (
    "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Cat", "Clone", "Select", "Slice", "Permute",
    "Transpose", "Mean", "AvgPool", "AdaptiveAvgPool", "ToCopy",
)  # fmt: skip


@contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {first_line(error)}") from error


def _labels(x: Tensor, classes: int) -> Tensor | None:
    return torch.full((len(x),), classes - 1, device=x.device) if classes else None


def _tried(net: nn.Module, x: Tensor, classes: int) -> Tensor:
    """Returns the output of a copy, since a call moves running statistics. Its gradient is taken too."""
    output = duplicate(net).to(x.device).train()(x.clone().requires_grad_(), _labels(x, classes))
    output.sum().backward(retain_graph=True)
    return output


def _replayable(net: nn.Module, x: Tensor, classes: int) -> None:
    """Raises if a call does what a CUDA graph would not repeat."""
    _tried(net, x.to("meta"), classes)  # there tensors have no values, and cannot mix with the CPU's
    net, states = duplicate(net).train(), []
    for _ in range(2):
        net(x, _labels(x, classes))
        plain = [
            value for layer in net.modules() for value in vars(layer).values() if isinstance(value, Number)
        ]
        held = [each.detach() for each in net.buffers()]  # which keeps their addresses from being used again
        drawn = random.getstate(), repr(np.random.get_state())
        states.append(((plain, drawn, [each.data_ptr() for each in held]), held))
    if states[0][0] != states[1][0]:
        raise RuntimeError("a call replaces a buffer, counts, or draws random numbers outside PyTorch")


def _fails(work: Callable[[], object]) -> str | None:
    """Returns the error that a user's code raises, or None."""
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            work()
    except Exception as error:
        return first_line(error)
    return None


def _squashed(output: Tensor) -> bool:
    """Returns whether a sigmoid made it, but for changes of shape and means."""
    node: Any = output.grad_fn
    while node and node.name().startswith(PASSING):
        node = node.next_functions[0][0]
    return bool(node) and node.name().startswith("Sigmoid")


def _refuse_lazy(net: nn.Module) -> None:
    if any(map(is_lazy, net.parameters())):
        raise UserError("a lazy layer has no weights yet; call the module once before you give it")


def own_generator(net: nn.Module, config: Settings, classes: int) -> tuple[OwnGenerator, Tensor]:
    """Returns the wrapped module and some of its images. It takes [N, latent], or else [N, latent, 1, 1]."""
    _refuse_lazy(net)
    latents, faults = torch.zeros(PROBE, config.latent), []
    for as_pixel in (False, True):
        try:
            with _blamed(f"as [N, {config.latent}{', 1, 1' * as_pixel}]"):
                images = _tried(made := OwnGenerator(net, config.latent, as_pixel), latents, classes)
        except UserError as error:
            faults.append(str(error))
            continue
        if images.dim() != 4 or len(images) != PROBE or images.shape[1] not in (1, 3, 4):
            raise UserError(
                f"the generator must give [N, 1, 3 or 4, H, W], not {list(images.shape)} for {PROBE}"
            )
        if _squashed(images):
            raise UserError("the generator ends in a sigmoid, but images run from -1 to 1; end it in tanh")
        return made, images.detach()
    raise UserError(
        f"the generator cannot be called on latents; check latent= and conditional=. {'; '.join(faults)}"
    )


def _own_discriminator(net: nn.Module, images: Tensor, classes: int) -> OwnDiscriminator:
    """Every loss takes logits, so a last `nn.Sigmoid` is left out, unless it has another use too."""
    _refuse_lazy(net)
    with _blamed(f"the discriminator cannot be called on images of {list(images.shape)}"):
        made, calls = OwnDiscriminator(net), list[str]()
        watched = duplicate(made)
        for name, layer in watched.named_modules():
            if isinstance(layer, nn.Sigmoid):
                layer.register_forward_hook(lambda *_, name=name: calls.append(name))
        if _squashed(_tried(watched, images, classes)) and calls and calls.count(calls[-1]) == 1:
            made.set_submodule(calls[-1], nn.Identity())
        if _squashed(_tried(made, images, classes)):
            raise UserError("the discriminator must give logits; remove the sigmoid at its end")
    return made


def check_fit(given: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name in sorted(given.keys() | stored.keys()):
        now, then = (list(each[name].shape) if name in each else "absent" for each in (given, stored))
        if now != then:
            raise UserError(
                f"these are not the run's networks: {name.partition('net.')[2]} is {now}, and was {then}"
            )


class Own(Family):
    """`settings` are those given, with the size and channels of the generator's images."""

    foreign = True

    def __init__(self, g: object, d: object, settings: Settings, asked: Mapping[str, Any]) -> None:
        if not (isinstance(g, nn.Module) and isinstance(d, nn.Module)):
            raise UserError("your own networks are two nn.Module objects: give generator= and discriminator=")
        if not all(any(weight.requires_grad for weight in net.parameters()) for net in (g, d)):
            raise UserError("the generator and the discriminator each need a weight that requires a gradient")
        if "own" not in settings.task_spec.networks:
            raise UserError(
                f"your own networks can only generate from noise, and this recipe has task={settings.task}"
            )
        for key in asked.keys() & NOT_OWN:
            raise UserError(f"{key} shapes the built-in networks; leave it out when you give your own")
        if settings.conditional == "auto":
            raise UserError("say whether your networks take labels: conditional=True or conditional=False")
        self._given, classes = (g, d), int(settings.conditional)
        generator, images = own_generator(g, settings, classes)
        drawn = {"size": (images.shape[3], images.shape[2]), "channels": images.shape[1]}
        for key, value in drawn.items():
            if asked.get(key) is not None and getattr(settings, key) not in (value, "auto"):
                raise UserError(f"the generator's images have {key} = {value}, not {getattr(settings, key)}")
        defaults = {key: getattr(Settings, key) for key in NOT_OWN}
        self.settings = settings.updated(defaults | drawn | {"network": "own"})
        self._trials = {
            "generator": (generator, torch.zeros(PROBE, settings.latent)),
            "discriminator": (_own_discriminator(d, images, classes), images),
        }
        fast_g, fast_d = (self._sped_up(role, *each, classes) for role, each in self._trials.items())
        super().__init__(lambda *_: duplicate(fast_g).train(), lambda *_: duplicate(fast_d).train())

    def _sped_up(self, role: str, net: Any, x: Tensor, classes: int) -> nn.Module:
        """Returns a channels-last, fused copy of the network, or the network itself if that copy fails."""
        if why := _fails(lambda: _replayable(net, x, classes)):
            self.uncapturable = f"the {role} cannot be captured ({why})"
        fast: Any = duplicate(net)
        fast.layout = torch.channels_last
        if role == "generator" or self.settings.penalty == "none":  # it would compute them twice
            fast.net = fuse(fast.net, lambda _: None)
        if why := _fails(lambda: _tried(fast, x, classes)):
            self.notes += (f"the {role} is neither channels-last nor fused: {why}",)
        return net if why else fast

    def check_classes(self, classes: int) -> None:
        having = f"the data has {counted(classes, 'class', 'classes')}"
        for role, (net, x) in self._trials.items() if classes else ():
            with _blamed(f"{having}, but the {role} fails on the last"):
                _tried(net, x, classes)

    def check_state(self, live: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
        weights = ("g.master.", "d.master.", "g.buffer.", "d.buffer.")
        check_fit(*({n: t for n, t in each.items() if n.startswith(weights)} for each in (live, stored)))

    def hand_back(self, trained: Callable[[], tuple[nn.Module, nn.Module]]) -> None:
        for given, net in zip(self._given, trained(), strict=True):
            state = {name.removeprefix("net."): t for name, t in net.state_dict().items()}
            given.load_state_dict(state, strict=False)


def family_for(
    settings: Settings, g: object, d: object, asked: Mapping[str, Any], new: bool
) -> tuple[Family, Settings]:
    """Returns a run's family, and the settings that go with it. `new` is False if it has stored weights."""
    if g is None and d is None:
        if settings.network == "own":
            raise UserError(
                "network=own means your own networks: in Python, give generator= and discriminator="
            )
        return FAMILIES[settings.network], settings
    if not new and settings.network != "own":
        raise UserError("that run trained built-in networks; leave generator= and discriminator= out")
    own = Own(g, d, settings, asked)
    return own, own.settings
