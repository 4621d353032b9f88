import numpy as np
import torch

from ganforge.metrics.evaluation import Judge, Pictures
from ganforge.metrics.features import Network


def test_a_damaged_feature_cache_is_made_anew(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (10, 8, 8, 3), np.uint8)
    real = Pictures(10, lambda first, count: images[first : first + count])
    network = Network("pixels", "", lambda batch: batch.flatten(1)[:, :4].float())

    def features():
        told = []
        return Judge(real, network, torch.device("cpu"), tmp_path, told.append).real.features, bool(told)

    right, computed = features()
    assert computed
    entry = next(tmp_path.glob("*.npz"))
    whole = entry.read_bytes()
    cut = [whole[:length] for length in range(0, len(whole), 37)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in cut + flipped:
        entry.write_bytes(damaged)
        assert torch.equal(features()[0], right)
        assert not features()[1]
