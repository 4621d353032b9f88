import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ganforge.export.convert import check, convert
from ganforge.export.description import Description, OnnxError
from ganforge.export.session import Session


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        dense = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6))
        self.layers = nn.Sequential(dense, nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Sigmoid())

    def forward(self, latent):
        return (self.layers(latent) * 255).round().to(torch.uint8).view(-1, 2, 3, 1)


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    net, latent = Net(), torch.randn(5, 4)
    net(3 * latent + 1)  # moves the running statistics
    description = Description("generate", {"latent": "normal(0, 1)"}, {"image": "0..255"}, ("永", "<b>x"), 7)
    return net.eval(), latent, convert(net, description, [[latent]]).data


@pytest.mark.parametrize("count", [1, 5, 33])
def test_spectral_norm_dropout_and_batch_norm_export_as_they_run(converted, count):
    net, _, model = converted
    latent = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    image = Session(model)(latent.numpy())
    assert image.dtype == np.uint8
    np.testing.assert_allclose(image.astype(int), net(latent).numpy(), atol=1)


def test_the_file_describes_itself_and_not_the_machine(converted):
    model = converted[2]
    onnx.checker.check_model(model, full_check=True)
    session = Session(model)
    assert (session.inputs, session.output_shape) == ({"latent": [4]}, [2, 3, 1])
    assert (session.metadata["task"], session.metadata["step"]) == ("generate", "7")
    assert json.loads(session.metadata["classes"]) == ["永", "<b>x"]
    assert json.loads(session.metadata["ranges"]) == {"latent": "normal(0, 1)", "image": "0..255"}
    assert b".py" not in model


def test_the_check_refuses_a_file_that_differs(converted):
    _, latent, model = converted
    with pytest.raises(OnnxError, match="differs from the network"):
        check(model, Net().eval(), [[latent]])


def test_foreign_and_newer_files_are_refused(converted):
    model = onnx.load_from_string(converted[2])
    for metadata in ({}, {"ganforge_format": "2"}):
        onnx.helper.set_model_props(model, metadata)
        with pytest.raises(OnnxError, match="not exported by ganforge, or by a newer one"):
            Session(model.SerializeToString())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_is_never_quietly_the_cpu(converted):
    with pytest.raises(OnnxError, match=r"(?i)cuda"):
        Session(converted[2], "cuda")


def test_a_network_that_draws_noise_is_told_the_cure():
    class Noisy(Net):
        def forward(self, latent):
            return super().forward(latent + torch.randn_like(latent))

    description = Description("generate", {"latent": "normal(0, 1)"}, {"image": "0..255"}, precision="int8")
    with pytest.raises(OnnxError, match=r"draws random noise.*if self\.training.*module$"):
        convert(Noisy().eval(), description, [[torch.zeros(5, 4)]])
