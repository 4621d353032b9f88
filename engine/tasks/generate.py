"""Images from noise: the adversarial step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config import Config
from ganforge.data.batches import Batches
from ganforge.kernels.blocks import BlockChain, Kernels
from ganforge.nets.dcgan import Discriminator, Generator
from ganforge.runtime.optimizer import Optimizer

METRICS = ("loss_d", "loss_g", "d_real", "d_fake")
CALIBRATION_PIXELS = 2**20  # in each of the batches that give a finished generator its BN statistics
CALIBRATION_BATCHES = 2


class Generate:
    def __init__(self, config: Config, batches: Batches, dtype: torch.dtype, kernels: Kernels) -> None:
        self.config, self.batches, self.dtype = config, batches, dtype
        self.device = device = batches.images.device
        with torch.random.fork_rng([]):  # drawn on the CPU, so that a seed starts alike on every device
            torch.default_generator.manual_seed(config.seed)
            self.g, self.d = Generator(config).to(device), Discriminator(config).to(device)
        for module in (*self.g.modules(), *self.d.modules()):
            if isinstance(module, BlockChain):
                module.kernels = kernels
        triton = kernels == "triton"
        betas, half_life = (config.beta1, config.beta2), config.ema_half_life_images / config.batch
        self.optimizers = {
            "g": Optimizer(self.g, config.lr_g, betas, dtype, triton, half_life),
            "d": Optimizer(self.d, config.lr_d, betas, dtype, triton),
        }
        self.steps = torch.zeros(1, dtype=torch.int64, device=device)
        self.metrics = torch.zeros(len(METRICS), device=device)
        self.latents = torch.zeros(config.batch, config.latent, dtype=dtype, device=device)
        self.mirror = torch.zeros(config.batch, 1, 1, 1, dtype=torch.bool, device=device)

    def draw(self, rng: torch.Generator) -> None:
        """The step's random numbers. Never compiled: Inductor would draw other ones."""
        self.latents.normal_(generator=rng)
        if self.config.flip:
            self.mirror.bernoulli_(0.5, generator=rng)

    def step(self) -> None:
        """Fixed shapes, no random numbers and no host reads: it runs eagerly, compiled or captured."""
        order = self.batches.order
        real = self.batches.images[order[self.steps % len(order)][0]]  # uint8 [N, H, W, C]
        if self.config.flip:
            real = torch.where(self.mirror, real.flip(2), real)
        real = (real / 127.5 - 1).to(self.dtype)
        fake = self.g(self.latents)

        both = torch.cat([real, fake.detach().permute(0, 2, 3, 1)]).permute(0, 3, 1, 2)
        on_real, on_fake = self.d(both, groups=2).float().chunk(2)
        loss_d = F.softplus(-on_real).mean() + F.softplus(on_fake).mean()
        self.optimizers["d"].minimise(loss_d)

        with self.optimizers["d"].frozen():
            loss_g = F.softplus(-self.d(fake).float()).mean()
        self.optimizers["g"].minimise(loss_g)

        with torch.no_grad():
            self.metrics.copy_(
                torch.stack([loss_d, loss_g, on_real.sigmoid().mean(), on_fake.sigmoid().mean()])
            )
            self.steps += 1

    def tensors(self) -> dict[str, Tensor]:
        """Everything that `step` changes, by name, live."""
        owned = {
            f"{net}.{name}": t for net, each in self.optimizers.items() for name, t in each.tensors().items()
        }
        return owned | {"steps": self.steps, "metrics": self.metrics}

    @torch.no_grad()
    def generator(self) -> nn.Module:
        """The model to ship, in fp32. Training's BN statistics describe other weights, so it gets its own."""
        with torch.device("meta"):
            net = Generator(self.config)
        net.to_empty(device=self.device)
        weights = self.optimizers["g"].row("average" if self.config.ema_half_life_images else "master")
        net.load_state_dict(weights | dict(self.g.named_buffers()))
        norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
        count = min(256, max(16, CALIBRATION_PIXELS // (net.width * net.height)))
        rng = torch.Generator().manual_seed(self.config.seed)
        for batch in range(1, CALIBRATION_BATCHES + 1):
            for norm in norms:
                norm.momentum = 1 / batch  # a plain mean over the batches
            net(torch.randn(count, self.config.latent, generator=rng).to(self.device))
        return net.eval()
