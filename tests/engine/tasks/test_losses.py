"""One step's gradients, against the published formulas on float64 `torch.nn` layers."""

import pytest
import torch
import torch.nn.functional as F

from bench import workload
from bench.speed.stock import plain_layers
from ganforge.nets.families import discriminator
from ganforge.runtime.compiling import compile_step
from ganforge.tasks.losses import LOSSES, energy

TINY = {"size": (16, 16), "width": 8, "latent": 12, "batch": 4, "lr_d": 0.0, "beta1": 0.0}


def entropy(scores, label):
    return F.binary_cross_entropy_with_logits(scores, torch.zeros_like(scores) + label)


FORMULAS = {  # of the real and the generated scores: D's loss, and G's
    "non-saturating": lambda r, f: (entropy(r, 1) + entropy(f, 0), entropy(f, 1)),
    "hinge": lambda r, f: ((1 - r).clamp(min=0).mean() + (1 + f).clamp(min=0).mean(), -f.mean()),
    "least-squares": lambda r, f: (((r - 1) ** 2).mean() + (f**2).mean(), ((f - 1) ** 2).mean()),
    "wasserstein": lambda r, f: (f.mean() - r.mean(), -f.mean()),
    "relativistic": lambda r, f: (entropy(r - f, 1), entropy(f - r, 1)),
}


def drawn(device, dtype, kernels, **settings):
    task = workload.task(workload.config(**TINY | settings), device, dtype, kernels)
    task.draw(torch.Generator(device).manual_seed(1))
    for optimizer in task.optimizers.values():
        optimizer.scalars.get("scale", torch.ones(())).fill_(16)  # so that no update is skipped
    return task


def plain(task):
    """G, D, the real images and the generated ones."""
    g, d = (plain_layers(net).to("cpu", torch.float64) for net in (task.g, task.d))
    real = task.batches.images[task.batches.order[0]].permute(0, 3, 1, 2) / 127.5 - 1
    real, latents = (x.to("cpu", torch.float64) for x in (real.to(task.dtype), task.latents[0]))
    return g, d, real, g(latents[:, :, None, None])


def gradient(loss, net):
    grads = torch.autograd.grad(loss, list(net.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def taken(task, net):
    """With beta1 = 0, Adam's first moment is the gradient."""
    return torch.cat([m.flatten() for m in task.optimizers[net].row("m").values()]).to("cpu", torch.float64)


@pytest.mark.parametrize("loss", FORMULAS)
def test_each_loss_is_its_formula(loss, float64):
    task = drawn("cpu", float64, "cpu", loss=loss)
    task.d.blocks[-1][0].weight.data *= 5  # scores on both sides of the hinges
    task.optimizers["d"].row("master")["blocks.2.0.weight"].mul_(5)
    g, d, real, fake = plain(task)
    loss_d, loss_g = FORMULAS[loss](d(real), d(fake))
    task.step()
    torch.testing.assert_close(task.metrics[:2], torch.stack([loss_d, loss_g]).detach())
    torch.testing.assert_close(taken(task, "d"), gradient(loss_d, d))
    torch.testing.assert_close(taken(task, "g"), gradient(loss_g, g))
    assert ((task.metrics[2:] >= 0) & (task.metrics[2:] <= 1)).all()


def test_flipped_labels_are_real_images_called_generated(float64):
    task = drawn("cpu", float64, "cpu", label_flip=0.3, batch=200)
    _, d, real, fake = plain(task)
    assert 40 < task.flipped.sum() < 80
    task.step()
    expected = entropy(d(real).flatten(), ~task.flipped) + entropy(d(fake), 0)
    torch.testing.assert_close(taken(task, "d"), gradient(expected, d))


@pytest.mark.parametrize("loss", ["wasserstein", "relativistic"])
def test_a_relative_loss_flips_whole_pairs(loss):
    real, fake = torch.randn(2, 9, generator=torch.Generator().manual_seed(0))
    found = LOSSES[loss].of_d(real + 5, fake + 5, torch.arange(9) < 3)
    swapped = torch.cat([fake[:3], real[3:]]), torch.cat([real[:3], fake[3:]])
    torch.testing.assert_close(found, FORMULAS[loss](*swapped)[0])


def test_spectral_norm_bounds_the_class_vectors_too():
    d = discriminator(workload.config(**TINY | {"d_norm": "spectral"}), 2)
    images, labels = torch.ones(2, 3, 16, 16), torch.arange(2)
    with torch.nn.utils.parametrize.cached():
        before = d(images, labels)
        d.classes.weight.data *= 100
        torch.testing.assert_close(d(images, labels), before)


def penalty_error(task, step):
    """Relative to the penalty's own gradient, which the weight makes about as large as the loss's."""
    _, d, real, fake = plain(task)
    mix, r1 = task.mix.to("cpu", torch.float64), task.config.penalty == "r1"
    at = (real if r1 else mix * real + (1 - mix) * fake).detach().requires_grad_()
    lengths = torch.autograd.grad(d(at).sum(), at, create_graph=True)[0].flatten(1).norm(dim=1)
    penalty = (lengths**2 / 2 if r1 else (lengths - 1) ** 2).mean()
    own = gradient(task.config.penalty_weight * task.config.penalty_every * penalty, d)
    rest = gradient(FORMULAS["non-saturating"](d(real), d(fake))[0], d)
    step()
    return (taken(task, "d") - rest - own).norm() / own.norm()


@pytest.mark.parametrize("d_norm", ["batch", "none"])
@pytest.mark.parametrize("penalty", ["r1", "gp"])
class TestPenaltyGradients:
    @pytest.mark.parametrize("kernels", ["torch", "cpu"])
    def test_eager(self, kernels, penalty, d_norm, float64):
        task = drawn("cpu", float64, kernels, penalty=penalty, d_norm=d_norm, penalty_every=3)
        assert penalty_error(task, lambda: task.step(penalise=True)) < 1e-8

    def test_compiled(self, penalty, d_norm, float64):
        task = drawn("cpu", float64, "cpu", penalty=penalty, d_norm=d_norm)
        step = compile_step(lambda: task.step(penalise=True), "aot_eager")
        task.steps.zero_()  # tracing took a step
        assert penalty_error(task, step) < 1e-8

    @pytest.mark.triton
    def test_through_the_kernels(self, penalty, d_norm, kernel_device, kernel_dtype):
        settings = {
            "penalty": penalty,
            "d_norm": d_norm,
            "penalty_weight": 300.0,
            "size": (16, 16),
            "batch": 2,
        }
        task = drawn(kernel_device, kernel_dtype, "triton", **settings)
        tolerance = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.25}[kernel_dtype]
        assert penalty_error(task, lambda: task.step(penalise=True)) < tolerance


def test_the_energy_distance_is_least_at_the_real_variety_of_each_class():
    torch.manual_seed(0)
    labels = torch.arange(600) % 3
    real, noise = 3 * labels[:, None, None, None] + torch.randn(600, 4, 4, 1), torch.randn(600, 4, 4, 1)
    found = [energy(real, 3 * labels[:, None, None, None] + s * noise, labels) for s in (0, 0.7, 1, 1.3)]
    assert abs(found[2]) < 0.005 < min(found[1], found[3]) and found[0] > 0.3
    assert energy(real, real.roll(1, 0), labels) > 1 > 0.01 > energy(real, real.roll(300, 0), None).abs()


def test_classes_with_one_image_in_the_batch_have_no_energy():
    fake = torch.rand(4, 8, 8, 3, requires_grad=True)
    (distance := energy(torch.rand(4, 8, 8, 3), fake, torch.arange(4))).backward()
    assert distance == 0 and not fake.grad.any()
