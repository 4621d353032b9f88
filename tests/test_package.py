import re
import shutil
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"engine": "ganforge", "kernels": "ganforge/kernels", "export": "ganforge/export"}


def test_the_wheel_holds_every_module_and_recipe(python, tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = set()
    for folder, package in PACKAGES.items():
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
        files = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
        wanted |= {f"{package}/{path.relative_to(tmp_path / folder)}" for path in files}
    python("-m", "build", "--wheel", "--no-isolation", str(tmp_path))
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
    assert "ganforge/recipes/dcgan-2015.toml" in wanted


@pytest.mark.parametrize("folder", ["kernels", "export"])
def test_imports_run_one_way(folder):
    sources = "".join(path.read_text() for path in (ROOT / folder).glob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) (ganforge\.?\w*|\.\.|bench)", sources, re.MULTILINE))
    assert sources and imported <= {f"ganforge.{folder}"}


@pytest.mark.triton
def test_the_example_of_the_kernels_page_runs():
    example, names = re.search(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL), {}
    exec(example[1], names)
    assert names["images"].shape == (8, 3, 16, 16)
    assert all(weight.grad.abs().sum() > 0 for weight in names["net"].parameters())
