from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxscript import ir
from torch import nn

from ganforge.export import session as sessions
from ganforge.export.convert import convert
from ganforge.export.description import Description, OnnxError
from ganforge.export.session import Session
from ganforge.export.transposed import as_phases, as_products


def transposed(side, k, stride, pad, extra, relu):
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((3, 2, k, k), np.float32), "b": rng.standard_normal(2, np.float32)}
    how = dict(strides=[stride] * 2, pads=[pad] * 4, output_padding=[extra] * 2, group=1, dilations=[1, 1])
    nodes = [
        helper.make_node("ConvTranspose", ["x", "w", "b"], ["t"], **how),
        helper.make_node("Relu" if relu else "Tanh", ["t"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, 1, s) for n, s in (("x", [2, 3, side, side]), ("y", None)))
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(w, n) for n, w in weights.items()]
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def rewritten(model, rule):
    """Its operators, once it is shown to compute what it did."""
    model = ir.from_proto(model)
    x = np.random.default_rng(1).standard_normal(model.graph.inputs[0].shape.numpy(), np.float32)

    def run():
        data = ir.to_proto(model).SerializeToString()
        return onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]

    expected = run()
    rule(model)
    np.testing.assert_allclose(run(), expected, atol=1e-5)
    assert all(weight.uses() for weight in model.graph.initializers.values())
    return [node.op_type for node in model.graph]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(1, 4),
    st.integers(1, 8),
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(0, 2),
    st.booleans(),
)
def test_a_rewrite_never_changes_the_result(side, k, stride, pad, extra, relu):
    shape = side, k, stride, min(pad, (k - 1) // 2), min(extra, stride - 1), relu
    for rule in (as_products, partial(as_phases, min_channels=1)):
        rewritten(transposed(*shape), rule)


@pytest.mark.parametrize(
    ("k", "stride", "pad", "extra"), [(4, 2, 1, 0), (5, 2, 2, 1), (3, 1, 1, 0), (8, 2, 3, 0)]
)
def test_the_usual_layers_are_rewritten(k, stride, pad, extra):
    operators = rewritten(transposed(3, k, stride, pad, extra, True), partial(as_phases, min_channels=1))
    assert operators == ["Conv", "Relu"] * stride**2 + ["Concat", "DepthToSpace"]
    assert "Gemm" in rewritten(transposed(1, k, stride, 0, 0, True), as_products)


class Drawing(nn.Module):
    def __init__(self, gain=4.0):
        super().__init__()
        torch.manual_seed(0)
        self.gain, up = gain, nn.ConvTranspose2d
        self.layers = nn.Sequential(
            up(16, 64, 4), nn.ReLU(), up(64, 32, 4, 2, 1), nn.ReLU(), up(32, 3, 4, 2, 1)
        )

    def forward(self, latent):
        wave = (self.layers(latent[:, :, None, None]) * self.gain).sin()
        return (wave * 127 + 128).to(torch.uint8).permute(0, 2, 3, 1)


def variant(net, precision):
    first, *typical = ([each] for each in torch.randn(5, 8, 16, generator=torch.Generator().manual_seed(0)))
    description = Description("generate", {"latent": ""}, {"image": ""}, precision=precision)
    return convert(net.eval(), description, [first], typical=typical), first[0]


@pytest.fixture(scope="module")
def variants():
    return {precision: variant(Drawing(), precision) for precision in ("fp32", "fp16", "int8")}


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.52), ("int8", 0.42)])
def test_a_variant_is_smaller_and_reports_its_true_error(variants, precision, share):
    made, latent = variants[precision]
    assert len(made.data) < share * len(variants["fp32"][0].data)
    errors = np.abs(Session(made.data, "cpu")(latent.numpy()).astype(int) - Drawing()(latent).numpy())
    assert made.worst_error == errors.max() > 0
    assert made.mean_error == pytest.approx(errors.mean(), rel=0.2)
    onnx.checker.check_model(model := onnx.load_from_string(made.data), full_check=True)
    assert {each.domain for each in (*model.graph.node, *model.opset_import)} == {""}
    assert Session(made.data, "cpu").metadata["precision"] == precision and b"/tmp" not in made.data


def test_int8_computes_in_integers_that_cannot_saturate(variants, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(variants["int8"][0].data, options, ["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "run.onnx").graph
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    filters = [weights[node.input[3]] for node in graph.node if node.op_type == "QLinearConv"]
    assert len(filters) == 4
    assert all(2 * 255 * np.abs(each.astype(int)).max() < 2**15 for each in filters)  # a pair, in 16 bits


def test_a_variant_that_is_far_off_is_refused():
    with pytest.raises(OnnxError, match="a mean, in int8, of"):
        variant(Drawing(gain=2000), "int8")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_that_does_not_work_is_passed_over_unless_asked_for(variants, monkeypatch):
    monkeypatch.setattr(sessions, "has_gpu", lambda: True)
    made, latent = variants["fp32"]
    session = Session(made.data)
    assert session.provider == "CPUExecutionProvider" and "cuda" in session.passed_over.lower()
    assert session(latent.numpy()).shape == (8, 16, 16, 3)
    with pytest.raises(OnnxError, match=r"(?i)cuda"):
        Session(made.data, "cuda")


@pytest.mark.gpu
def test_the_cuda_provider_is_the_default_and_agrees_with_the_cpu(variants):
    if not sessions.has_gpu():
        pytest.skip("needs onnxruntime-gpu")
    made, latent = variants["fp32"]
    session = Session(made.data)
    assert session.provider == "CUDAExecutionProvider", session.passed_over
    assert np.abs(session(latent.numpy()).astype(int) - Session(made.data, "cpu")(latent.numpy())).max() <= 1
