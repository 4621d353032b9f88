import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import ganforge

# Of the operators that TensorRT's parser imports, those that our graphs have a use for.
TENSORRT_TAKES = (
    "Abs Add And ArgMax AveragePool Cast Clip Concat Constant ConstantOfShape Conv ConvTranspose Div Equal "
    "Exp Expand Flatten Gather GatherND Gemm Greater Identity LeakyRelu Less Log MatMul Max MaxPool Min Mod "
    "Mul Neg Pad Range ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Round Shape Sigmoid "
    "Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze Where Pow Reciprocal Sqrt"
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps decoded images out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GANFORGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny():
    """Settings under which a step takes milliseconds."""
    return dict(size=8, width=4, latent=6, batch=4, device="cpu", precision="fp32", compile=False, threads=1)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of ten colour images."""
    folder = tmp_path_factory.mktemp("pictures")
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, pictures, tiny):
    """A run of 20 steps with checkpoints at 0, 10 and 20. Tests that write use `trained_copy`."""
    out = tmp_path_factory.mktemp("trained") / "run"
    return ganforge.train(pictures, out, steps=20, checkpoint_every_steps=10, keep_checkpoints=9, **tiny)


@pytest.fixture
def trained_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture(scope="session")
def plain_onnx():
    """Passes on a file that is whole, in standard operators, with every normalisation folded away."""
    import onnx

    def checked(path):
        model = onnx.load(path, load_external_data=False)
        onnx.checker.check_model(model, full_check=True)
        assert not model.functions and not any(weight.external_data for weight in model.graph.initializer)
        assert {each.domain for each in (*model.graph.node, *model.opset_import)} == {""}
        assert not {node.op_type for node in model.graph.node} & {"BatchNormalization", "ReduceL2", "Dropout"}
        return path

    return checked


@pytest.fixture(scope="session")
def elsewhere():
    """Passes a file that OpenVINO, and at a fixed size OpenCV 4, run as ONNX Runtime does.

    It must also keep the rules by which TensorRT's parser refuses a graph.
    """
    import cv2
    import onnx

    from ganforge.export.session import Session

    sys.modules["openvino.tools.ovc"] = None  # its converter, which is not needed, starts telemetry
    import openvino

    def checked(path):
        model = onnx.shape_inference.infer_shapes(onnx.load(path))
        assert model.opset_import[0].version == 15
        assert {node.op_type for node in model.graph.node} <= {*TENSORRT_TAKES.split()}
        inner = (each for each in model.graph.value_info if each.name != model.graph.output[0].name)
        assert not [each.name for each in inner if each.type.tensor_type.elem_type == onnx.TensorProto.UINT8]
        session, rng = Session(path, "cpu"), np.random.default_rng(0)
        any_size = "H" in session.inputs.get("image", ())
        core, exact = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        compiled = core.compile_model(core.read_model(path), "CPU", exact)
        for count, sides in ((2, {"H": 150, "W": 201}), (1, {"H": 13, "W": 9})):
            draw = {
                "latent": lambda shape: rng.standard_normal(shape, np.float32),
                "label": lambda shape: rng.integers(0, 2, shape),
                "image": lambda shape: rng.integers(0, 256, shape, np.uint8),
                "mask": lambda shape: np.uint8(255) * (rng.random(shape) < 0.02),
            }
            inputs = {
                k: draw[k]([count, *(sides.get(n, n) for n in shape)]) for k, shape in session.inputs.items()
            }
            wanted = session(*inputs.values())
            limit = 2 if wanted.dtype == np.uint8 else 1e-3
            np.testing.assert_allclose(compiled(inputs)[0].astype(float), wanted, atol=limit)
            if not any_size:
                net = cv2.dnn.readNetFromONNX(path)
                for name, value in inputs.items():
                    net.setInput(cv2.Mat(value.astype(np.float32), wrap_channels=False), name)
                np.testing.assert_allclose(net.forward().reshape(wanted.shape), wanted, atol=limit)

    return checked


@pytest.fixture(scope="session")
def exported(trained, plain_onnx):
    return plain_onnx(ganforge.export(trained, trained.parent / "model.onnx"))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """torchvision's ResNet-18 with random weights and statistics, and a folder that holds them."""
    import torch
    from safetensors.torch import save_file
    from torchvision.models import resnet18

    torch.manual_seed(0)
    net, folder = resnet18().eval(), tmp_path_factory.mktemp("resnet")
    for tensor in net.state_dict().values():
        if tensor.dim() == 1:
            tensor += 0.3 * torch.rand_like(tensor)
    save_file(net.state_dict(), folder / "model.safetensors")
    return folder, net


@pytest.fixture(scope="session")
def convnext(tmp_path_factory):
    """A folder that holds a ConvNeXt-atto with random weights, in timm's layout."""
    import torch
    from safetensors.torch import save_file

    rng, weights = torch.Generator().manual_seed(0), {}

    def layer(name, *shape):
        noise = torch.randn(shape, generator=rng)
        weights[f"{name}.weight"] = noise / noise[0].numel() ** 0.5 if len(shape) > 1 else 1 + 0.2 * noise
        weights[f"{name}.bias"] = 0.2 * torch.randn(shape[0], generator=rng)

    layer("stem.0", 40, 3, 4, 4)
    layer("stem.1", 40)
    for stage, (n, depth) in enumerate(((40, 2), (80, 2), (160, 6), (320, 2))):
        if stage:
            layer(f"stages.{stage}.downsample.0", n // 2)
            layer(f"stages.{stage}.downsample.1", n, n // 2, 2, 2)
        for block in (f"stages.{stage}.blocks.{number}" for number in range(depth)):
            layer(f"{block}.conv_dw", n, 1, 7, 7)
            layer(f"{block}.norm", n)
            layer(f"{block}.mlp.fc1", 4 * n, n, 1, 1)
            layer(f"{block}.mlp.fc2", n, 4 * n, 1, 1)
            weights[f"{block}.gamma"] = torch.rand(n, generator=rng)
    save_file(weights, (folder := tmp_path_factory.mktemp("convnext")) / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Smooth colour photos: 14 in `train/`, and 10 of other shapes in `test/`."""
    root, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for split, count in (("train", 14), ("test", 10)):
        (root / split).mkdir()
        for number in range(count):
            scene = Image.fromarray(rng.integers(0, 256, (2, 3, 3), np.uint8))
            scene.resize((24 + number * (split == "test"), 24)).save(root / split / f"{number}.png")
    return root


@pytest.fixture(scope="session")
def colouriser(tmp_path_factory, scenes, tiny):
    """A run that has learned little, but gives strong colours."""
    settings = tiny | {"size": 16, "encoder": "none", "lr_g": 0.05, "ema_half_life_images": 0}
    return ganforge.train(
        scenes, tmp_path_factory.mktemp("colouriser"), recipe="colorize", steps=4, **settings
    )


@pytest.fixture(scope="session")
def colouriser_file(colouriser, plain_onnx):
    return plain_onnx(ganforge.export(colouriser))


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """Photos with a pale band, in which dark pits and bright scratches are outlined in LabelMe."""
    root, rng = tmp_path_factory.mktemp("marked"), np.random.default_rng(0)
    for folder, count in (("train/bad", 6), ("train/good", 2), ("test/bad", 2)):
        (root / folder).mkdir(parents=True)
        for number in range(count):
            photo = rng.integers(80, 96, (96, 128, 3), np.uint8) + np.uint8([20, 10, 0])
            top, left = rng.integers(10, 60), rng.integers(10, 90)
            photo[top : top + 24] += 60
            if "bad" in folder:
                label, level, width, height = [("pit", 30, 9, 8), ("scratch", 250, 22, 4)][number % 2]
                photo[top + 8 : top + 8 + height, left : left + width] = level
                corners = np.array([[0, 0], [1, 0], [1, 1], [0.5, 1.1], [0, 1]]) * (width - 1, height - 1)
                points = (corners + np.array([left, top + 8])).tolist()
                shape = {"label": label, "shape_type": "polygon", "points": points}
                (root / folder / f"{number}.json").write_text(json.dumps({"shapes": [shape]}))
            Image.fromarray(photo).save(root / folder / f"{number}.png")
    return root


@pytest.fixture(scope="session")
def painter(tmp_path_factory, marked, tiny):
    settings = tiny | {"size": 32, "latent": 64, "critic": "none"}
    return ganforge.train(marked, tmp_path_factory.mktemp("painter"), recipe="paint", steps=4, **settings)


@pytest.fixture(scope="session")
def painter_file(painter, plain_onnx):
    return plain_onnx(ganforge.export(painter))


@pytest.fixture
def browser():
    """A page, and all that it requests or complains of."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("console", lambda message: events.append(message.text))
        yield page, events


@pytest.fixture(scope="session")
def classes(pictures, tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for name in "ab":
        shutil.copytree(pictures, root / name)
    return root
