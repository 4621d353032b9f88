"""ONNX files that were damaged or edited. They are small graphs made by hand, so nothing is trained."""

import json
import os

import numpy as np
import onnx
import onnx.parser
import pytest

import ganforge
from ganforge import UserError
from ganforge.export.description import CHECKSUM, Description, sealed

FITTING = {"fit": "crop", "resample": "smooth", "background": 255, "white_level": "auto"}
GRAPHS = {
    "generate": """(float[N, 4] latent, int64[N] label) => (uint8[N, 2, 2, 1] image)
        <float[2, 4] rows = {50, 60, 70, 80, 150, 160, 170, 180}, int64[4] shape = {-1, 2, 2, 1}> {
        row = Gather(rows, label)  sum = Add(row, latent)  map = Reshape(sum, shape)
        image = Cast<to = 2>(map) }""",
    "classify": """(uint8[N, 1, 2, 1] image) => (float[N, 2] probabilities) {
        levels = Cast<to = 1>(image)  flat = Flatten(levels)  probabilities = Softmax(flat) }""",
    "translate": "(uint8[N, H, W, 1] image) => (uint8[N, H, W, 1] output) { output = Identity(image) }",
}


def file_of(task, path, **edits):
    """With `edits` to its metadata it has no checksum, as an earlier version's file has none."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> net {GRAPHS[task]}')
    more = {"size": (4, 4), "mean": (9,), "identity": "x"}
    metadata = Description(task, {}, {}, ("a", "九"), 3, FITTING, more=more).to_metadata()
    if edits:
        metadata = {key: value for key, value in (metadata | edits | {CHECKSUM: None}).items() if value}
    onnx.helper.set_model_props(model, metadata)
    path.write_bytes(sealed(model.SerializeToString()))
    return path


@pytest.mark.parametrize("edits", [{}, {"author": "me"}])
def test_whole_files_open_with_or_without_a_checksum(edits, tmp_path):
    model, classifier, translator = (
        ganforge.load(file_of(task, tmp_path / task, **edits), device="cpu") for task in GRAPHS
    )
    assert model.draw(np.zeros((1, 4)), [1]).ravel().tolist() == [150, 160, 170, 180]
    assert classifier.classify(np.uint8([[[0, 9]]])).argmax() == 1
    assert translator.translate(np.uint8([[7]])).item() == 7


def test_no_changed_byte_gives_other_pictures_or_a_traceback(tmp_path):
    whole = file_of("generate", path := tmp_path / "model.onnx").read_bytes()
    expected, refused = ganforge.load(path, device="cpu").sample(2), 0
    rng = np.random.default_rng(0)
    for place in range(len(whole)):
        changed = bytearray(whole)
        changed[place] ^= 1 << rng.integers(8)
        path.write_bytes(changed)
        try:
            np.testing.assert_array_equal(ganforge.load(path, device="cpu").sample(2), expected)
        except UserError:
            refused += 1
    assert refused >= len(whole) - len(CHECKSUM) - 8  # with its key garbled, the file only has no checksum


def test_an_export_survives_saving_again_but_not_overwritten_weights(exported, tmp_path):
    onnx.save(model := onnx.load(exported), path := tmp_path / "model.onnx")
    np.testing.assert_array_equal(ganforge.load(path).sample(), ganforge.load(exported).sample())
    weight = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    weight.raw_data = b"\xff" * len(weight.raw_data)
    onnx.save(model, path)
    with pytest.raises(UserError, match="damaged or edited after its export"):
        ganforge.sample(path, 2, tmp_path / "out")
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_a_fixed_batch_is_named(tmp_path):
    model = onnx.load(path := file_of("generate", tmp_path / "model.onnx"))
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, path)
    with pytest.raises(UserError, match="batch size has been fixed"):
        ganforge.load(path)


@pytest.mark.parametrize(
    ("task", "key", "value"),
    [
        ("generate", "task", None),
        ("generate", "task", "classify"),
        ("generate", "step", "last"),
        ("generate", "classes", "a, b"),
        ("generate", "classes", "[]"),
        ("generate", "classes", "2"),
        ("generate", "fitting", '{"fit": "squash"}'),
        ("classify", "task", "generate"),
        ("classify", "classes", '["a"]'),
        ("classify", "fitting", "{}"),
        ("classify", "fitting", json.dumps(FITTING | {"background": 999})),
        ("translate", "task", "paint-by-numbers"),
        ("translate", "task", "classify"),
        ("translate", "size", "4"),
        ("translate", "mean", None),
    ],
)
def test_metadata_that_does_not_fit_the_graph_is_refused(task, key, value, tmp_path):
    model = onnx.load(path := file_of(task, tmp_path / "model.onnx", author="me"))
    metadata = {each.key: each.value for each in model.metadata_props} | {key: value}
    onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if value})
    onnx.save(model, path)
    with pytest.raises(UserError, match=r"model\.onnx: its metadata does not describe it"):
        ganforge.load(path)


def test_a_class_that_the_graph_lacks_is_a_message(tmp_path):
    model = ganforge.load(file_of("generate", tmp_path / "model.onnx", classes='["a", "b", "c"]'))
    with pytest.raises(UserError, match=r"cannot run .*model\.onnx"):
        model.sample(3)


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.zip").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(UserError, match="over 2 GiB"):
        ganforge.load(tmp_path / "huge.zip")
