import threading

import numpy as np
import pytest
import torch

from ganforge.base.errors import UserError
from ganforge.config.data import DataSettings
from ganforge.data.loaders import dataset as datasets
from ganforge.data.loaders.order import Order
from ganforge.data.sources import open_source

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOADERS = {
    "resident": {},
    "cache": {"loader": "cache"},
    "over budget": {"memory_gb": 5e-7},
    "dali": {"loader": "dali"},
}


@pytest.fixture(params=LOADERS)
def loader(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return LOADERS[request.param]


@pytest.mark.parametrize(("count", "batch"), [(3, 64), (65, 64), (10, 1), (70_001, 4096)])
def test_order_is_whole_shuffled_epochs_from_any_step(count, batch):
    steps = -(-max(2 * count, 70_000) // batch)
    flat = Order(count, batch, 5).indices(0, steps)
    epochs = flat.ravel()[: flat.size // count * count].reshape(-1, count)
    assert (np.sort(epochs) == np.arange(count)).all() and len(np.unique(epochs[:20], axis=0)) > 1
    assert np.array_equal(Order(count, batch, 5).indices(steps - 9, 9), flat[-9:])
    assert not np.array_equal(Order(count, batch, 6).indices(0, steps), flat)


@pytest.mark.parametrize("device", DEVICES)
def test_every_loader_follows_the_order_through_jumps_and_shards(user, loader, device):
    for number in range(50):
        user.put(f"{number // 25}/{number:02}.jpg", np.full((8, 8), number, np.uint8))
    dataset, order = user.open(device=device, **loader), Order(50, 6, seed=3)
    batches = dataset.batches(6, 3)
    addresses = [tensor.data_ptr() for tensor in (batches.images, batches.labels, batches.order)]
    for step in [*range(140), 0, 255, 256, 256, 10**9, 7]:
        images, labels = user.batch(batches, step)
        expected = order.indices(step, 1)[0]
        assert (images == expected[:, None, None, None]).all() and np.array_equal(labels, expected // 25)
    assert addresses == [tensor.data_ptr() for tensor in (batches.images, batches.labels, batches.order)]
    shards = [user.batch(dataset.batches(3, 3, rank, 2), 11)[0] for rank in range(2)]
    assert np.array_equal(np.concatenate(shards), user.batch(batches, 11)[0])
    dataset.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ganforge")]


@pytest.mark.gpu
def test_a_captured_graph_sees_each_batch_while_the_host_runs_ahead(user, loader):
    user.numbered(200, side=64)
    batches, steps = user.open(device="cuda", channels=3, **loader).batches(128, 1), 600
    step, seen = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.zeros(steps, 128, device="cuda")

    def slow_step():
        torch.cuda._sleep(1_000_000)
        images = batches.images[batches.order[step % len(batches.order)][0]]
        seen.index_copy_(0, step, images.double().mean((1, 2, 3)).float()[None])
        step.add_(1)

    batches.prepare(0)
    slow_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        slow_step()
    step.zero_()
    for number in range(steps):
        batches.prepare(number)
        graph.replay()
    assert np.allclose(seen.cpu(), Order(200, 128, 1).indices(0, steps), atol=1e-3)


def test_patches_are_windows_at_native_resolution(user, loader):
    down, across = np.indices((12, 20), np.uint8)
    user.put("ramp/a.png", np.dstack([across, down, down * 0]))
    user.put("small/a.png", np.full((3, 5, 3), 200, np.uint8))
    dataset = user.open(fit="patch", size=(16, 8), channels=3, **loader)
    images, labels = user.batch(dataset.batches(400, 0), 4)
    ramps = images[labels == 0, ..., :2]
    corners = ramps[:, :1, :1]
    assert (ramps - corners == np.dstack([across, down])[:8, :16]).all() and (
        images[labels == 1] == 200
    ).all()
    assert set(map(tuple, corners[:, 0, 0].tolist())) == {(x, y) for x in range(5) for y in range(5)}
    assert np.array_equal(user.batch(dataset.batches(400, 0), 4)[0], images)


def test_a_gpu_streams_large_jpeg_sets_through_dali(user, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8e9, 80e9))
    user.put("jpeg/a.jpg")
    user.put("png/a.png")

    def chosen(nbytes, folder="jpeg", device="cuda", dali=True, **settings):
        monkeypatch.setattr(datasets, "has_dali", lambda: dali)
        source = open_source(user.root / folder, DataSettings(), (), print)
        return datasets.choose_loader(source, nbytes, DataSettings(**settings), torch.device(device))

    assert [chosen(4e9)[0], chosen(5e9)[0], chosen(5e9, "png")[0]] == ["resident", "dali", "cache"]
    assert chosen(5e9, device="cpu", memory_gb=1)[0] == "cache"
    assert (
        "streamed from the cache" in chosen(5e9, dali=False)[1]
        and "ganforge[dali]" in chosen(5e9, dali=False)[1]
    )
    for arguments, cause in [
        ({"loader": "dali", "dali": False}, "needs NVIDIA DALI"),
        ({"loader": "resident"}, "memory_gb"),
        ({"loader": "resident", "fit": "patch"}, "fit=patch"),
    ]:
        with pytest.raises(UserError, match=cause):
            chosen(5e9, **arguments)
