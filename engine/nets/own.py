"""A user's own generator and discriminator, called as the step calls its own."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ganforge.config import Config
from ganforge.errors import UserError, first_line
from ganforge.kernels import fuse
from ganforge.nets.pair import Nets

NOT_OWN = ("network", "width", "doublings", "smooth", "d_norm", "aid")  # settings that shape built-in ones
PROBE = 3  # images in a trial call


class Adapted(nn.Module):
    """A private copy of `net`. It keeps fp32 weights and runs under autocast, as its author would expect."""

    autocasts = True

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(net).to("cpu", torch.float32)
        self.layout = torch.contiguous_format
        for module in self.net.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if not weight.requires_grad:  # the optimiser takes every parameter
                    delattr(module, name)
                    module.register_buffer(name, weight.data)

    def call(self, x: Tensor, labels: Tensor | None) -> Tensor:
        narrow = x.dtype.itemsize == 2
        with torch.autocast(x.device.type, x.dtype, cache_enabled=False) if narrow else nullcontext():
            return self.net(x) if labels is None else self.net(x, labels)


class OwnGenerator(Adapted):
    def __init__(self, net: nn.Module, latent: int, as_pixel: bool) -> None:
        super().__init__(net)
        self.noise_shape, self.as_pixel = (latent,), as_pixel

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.call(latents[:, :, None, None] if self.as_pixel else latents, labels).to(latents.dtype)


class OwnDiscriminator(Adapted):
    def forward(self, images: Tensor, labels: Tensor | None = None, groups: int = 1, **_: bool) -> Tensor:
        # Not `contiguous`: one channel counts as both layouts, but its strides still steer a convolution.
        parts = images.clone(memory_format=self.layout).chunk(groups)
        given = [None] * groups if labels is None else labels.chunk(groups)
        scores = torch.cat(
            [self.call(*each).reshape(len(each[0]), -1) for each in zip(parts, given, strict=True)]
        )
        return scores.squeeze(1)


@contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {first_line(error)}") from error


def _tried(net: nn.Module, x: Tensor, conditional: object) -> Tensor:
    """Its output, from a copy: a call moves running statistics."""
    labels = torch.zeros(len(x), dtype=torch.int64, device=x.device) if conditional else None
    return copy.deepcopy(net).to(x.device).train()(x, labels)


def _fails(work: Callable[[], object]) -> str | None:
    try:
        with _blamed(""):
            work()
    except UserError as error:
        return str(error).removeprefix(": ")
    return None


def _squashed(output: Tensor) -> bool:
    """Whether a sigmoid made it, but for changes of shape."""
    shaping = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Cat", "Clone", "Select")
    node: Any = output.grad_fn
    while node and node.name().startswith(shaping):
        node = node.next_functions[0][0]
    return bool(node) and node.name().startswith("Sigmoid")


def own_generator(net: nn.Module, config: Config) -> tuple[OwnGenerator, Tensor]:
    """And some of its images. It is given [N, latent], or [N, latent, 1, 1] if it cannot take that."""
    latents, faults = torch.zeros(PROBE, config.latent), []
    for as_pixel in (False, True):
        try:
            with _blamed(f"as [N, {config.latent}{', 1, 1' * as_pixel}]"):
                images = _tried(
                    made := OwnGenerator(net, config.latent, as_pixel), latents, config.conditional
                )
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


def _own_discriminator(net: nn.Module, images: Tensor, conditional: object) -> OwnDiscriminator:
    """Every loss takes logits, so a last `nn.Sigmoid` is left out."""
    with _blamed(f"the discriminator cannot be called on images of {list(images.shape)}"):
        made = OwnDiscriminator(net)
        sigmoids = [name for name, layer in made.named_modules() if isinstance(layer, nn.Sigmoid)]
        if sigmoids and _squashed(_tried(made, images, conditional)):
            made.set_submodule(sigmoids[-1], nn.Identity())
        if _squashed(_tried(made, images, conditional)):
            raise UserError("the discriminator must give logits; remove the sigmoid at its end")
    return made


def check_fit(given: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name in sorted(given.keys() | stored.keys()):
        now, then = (list(each[name].shape) if name in each else "absent" for each in (given, stored))
        if now != then:
            raise UserError(
                f"these are not the run's networks: {name.partition('net.')[2]} is {now}, and was {then}"
            )


class Own:
    """`config` has their size and channels. `notes` say which speed-ups they cannot take."""

    def __init__(self, g: object, d: object, config: Config, asked: Mapping[str, Any]) -> None:
        if not (isinstance(g, nn.Module) and isinstance(d, nn.Module)):
            raise UserError("your own networks are two nn.Module objects: give generator= and discriminator=")
        if not all(any(weight.requires_grad for weight in net.parameters()) for net in (g, d)):
            raise UserError("the generator and the discriminator each need a weight that requires a gradient")
        if config.task != "generate":
            raise UserError(
                f"your own networks can only generate from noise, and this recipe has task={config.task}"
            )
        for key in asked.keys() & NOT_OWN:
            raise UserError(f"{key} shapes the built-in networks; leave it out when you give your own")
        self.generator, self.discriminator, (generator, images) = g, d, own_generator(g, config)
        drawn = {"size": (images.shape[3], images.shape[2]), "channels": images.shape[1]}
        for key, value in drawn.items():
            if asked.get(key) is not None and getattr(config, key) not in (value, "auto"):
                raise UserError(f"the generator's images have {key} = {value}, not {getattr(config, key)}")
        plain = {key: getattr(Config, key) for key in NOT_OWN}
        self.config = config.updated(plain | drawn | {"network": "own"})
        self.notes: list[str] = []
        self.uncapturable: str | None = None
        discriminator = _own_discriminator(d, images, config.conditional)
        generator = self._quickened("generator", generator, torch.zeros(PROBE, config.latent))
        discriminator = self._quickened("discriminator", discriminator, images)
        self.nets = Nets(
            lambda *_: copy.deepcopy(generator).train(), lambda *_: copy.deepcopy(discriminator).train()
        )

    def _quickened(self, role: str, net: Any, x: Tensor) -> Any:
        conditional, fast = self.config.conditional, copy.deepcopy(net)
        # A tensor on the meta device has no values, so whatever would stop a CUDA graph fails here too.
        if why := _fails(lambda: _tried(net, x.to("meta"), conditional)):
            self.uncapturable = f"the {role} reads values back or makes tensors on the CPU ({why})"
        fast.layout = torch.channels_last
        twice = role == "discriminator" and self.config.penalty != "none"  # fused blocks have one derivative
        fast.net = fast.net if twice else fuse(fast.net)
        if why := _fails(lambda: _tried(fast, x, conditional)):
            self.notes.append(f"the {role} is neither channels-last nor fused: {why}")
        return net if why else fast

    def receive(self, *states: Mapping[str, Tensor]) -> None:
        """Hands the trained weights of G and D back to the modules that were given."""
        for net, state in zip((self.generator, self.discriminator), states, strict=True):
            net.load_state_dict({name.removeprefix("net."): t for name, t in state.items()}, strict=False)
