import torch

from bench import workload


def test_both_halves_are_flipped_and_warped_alike_and_d_sees_the_input():
    config = workload.of_recipe("translate", size=16, width=4, batch=8, warp_zoom=0.5, warp_degrees=30)
    task = workload.task(config, "cpu", torch.float32, "cpu")
    images = task.batches.images
    images[..., 3] = images[..., 0]
    task.draw(torch.Generator().manual_seed(0))
    real, fake, _, _, cost, *_ = task._batch(slice(0, 8), 0)
    assert not torch.allclose(real, images[task.batches.order[0]] / 127.5 - 1, atol=0.1)
    assert torch.equal(real[..., 3], real[..., 0]) and torch.equal(fake[..., 3], real[..., 3])
    torch.testing.assert_close(cost, 100 * (fake - real)[..., :3].abs().mean())


def test_the_colouriser_changes_no_brightness_and_colours_a_faded_print_alike():
    config = workload.of_recipe("colorize", size=16, width=4, batch=2, encoder="none")
    g = workload.task(config, "cpu", torch.float32, "cpu").generator()
    grey = torch.rand(2, 1, 21, 17) * 2 - 1
    with torch.no_grad():
        added, to_faded = (g(each) - each for each in (grey, 0.4 * grey + 0.3))
    assert added.abs().max() > 0.01
    assert (added * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1).abs().max() < 1e-6
    torch.testing.assert_close(added, to_faded, atol=1e-4, rtol=0)
