import pytest
import torch

from bench import workload
from bench.speed.stock import Level
from bench.speed.stock_task import StockTask
from ganforge.config import recipe


@pytest.mark.parametrize("name", recipe.built_in())
def test_the_baseline_takes_the_same_step(name):
    config = workload.of_recipe(name, size=16, width=4, batch=4, d_updates=1, precision="fp32", threads=1)
    stock = StockTask(Level(True), config, torch.device("cpu"), torch.float32)
    ours = workload.stepper(config, workload.batches(config, "cpu"))
    for each in (stock, ours):
        each.step()
    for net, theirs in stock.task.optimizers.items():
        before, after = theirs.flat[0], ours.task.optimizers[net].flat[0]
        moved = [
            torch.cat([w.detach().flatten() for w in each.weights])
            for each in (theirs, ours.task.optimizers[net])
        ]
        assert (moved[0] - moved[1]).norm() <= 0.2 * (after - before).norm()
        idle = net == "g" and not config.adversarial_weight
        assert before.equal(after) == idle, net
