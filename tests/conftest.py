"""Without a GPU the kernels run in Triton's interpreter, which must be chosen before Triton is imported."""

import os
import subprocess
import sys

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import ONNX Runtime before ganforge
# No test downloads, or finds what this machine has downloaded: recipes then do without their backbones.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.join(os.path.dirname(__file__), "no-downloads")}
HAS_GPU = os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

DINO_SCRIPT = """
import torch, transformers
torch.manual_seed(0)
config = transformers.Dinov2Config(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=70)
model = transformers.Dinov2Model(config).eval().requires_grad_(False)
for weight in model.parameters():
    weight += 0.05 * torch.randn_like(weight)
model.save_pretrained(".")
images = torch.rand(2, 3, 112, 112)
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
torch.save((images, model((images - mean) / deviation).pooler_output), "expected.pt")
"""


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: too slow for every commit")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "triton: runs Triton kernels, on a GPU or in the interpreter")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("slow; `make kernel-check` runs it")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU; `make gpu-check` runs it")
    if item.get_closest_marker("triton"):
        triton = pytest.importorskip("triton")
        import numpy as np

        if (
            not HAS_GPU
            and triton.__version__.startswith("3.6")
            and np.lib.NumpyVersion(np.__version__) >= "2.4.0"
        ):
            pytest.skip("Triton 3.6's interpreter needs numpy < 2.4")


@pytest.fixture(scope="session")
def kernel_device():
    import torch

    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(scope="session", params=["bfloat16" if HAS_GPU else "float32", "float16"])
def kernel_dtype(request):
    """The interpreter has no bf16, and a GPU runs no fp32 kernels."""
    import torch

    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def python():
    """Runs a fresh Python, outside the interpreter mode, and returns its output."""

    def run(*arguments):
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        root = os.path.dirname(os.path.dirname(__file__))
        done = subprocess.run([sys.executable, *arguments], env=env, cwd=root, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def small_dino(tmp_path_factory):
    """A random two-layer DINOv2 as `transformers` saves it, and what that makes of two images."""
    folder = tmp_path_factory.mktemp("dino")
    subprocess.run([sys.executable, "-c", DINO_SCRIPT], cwd=folder, check=True)  # away from `kernels/`
    return folder
