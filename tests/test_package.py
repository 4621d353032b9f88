import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"engine": "ganforge", "kernels": "ganforge/kernels", "export": "ganforge/export"}


USE = """
import sys
sys.modules.update({"triton": None, "nvidia.dali": None})  # as on macOS and Windows
import ganforge
assert ganforge.__file__.startswith(sys.argv[1]), ganforge.__file__
run = ganforge.train("demo", "run", size=8, width=4, steps=2, device="cpu", cache_dir="cache")
assert len(ganforge.sample(ganforge.export(run), 3)) == 3
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of what is packaged."""
    (root := tmp_path / "checkout").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, root)
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    return root


def test_the_wheel_holds_every_module_and_recipe(python, checkout):
    wanted = set()
    for folder, package in PACKAGES.items():
        files = (path for path in (checkout / folder).rglob("*") if path.is_file())
        wanted |= {f"{package}/{path.relative_to(checkout / folder)}" for path in files}
    python("-m", "build", "--wheel", "--no-isolation", str(checkout))
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
    assert "ganforge/recipes/dcgan-2015.toml" in wanted


def test_installed_from_git_it_works_elsewhere_without_triton_or_dali(python, checkout, tmp_path):
    author = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for command in ("init -q", "add .", f"{author} commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True)
    site, offline = str(tmp_path / "site"), ("--no-deps", "--no-index", "--no-build-isolation")
    python("-m", "pip", "install", *offline, "--target", site, f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    env = os.environ | {"PYTHONPATH": site}
    subprocess.run([sys.executable, "-c", USE, site], cwd=tmp_path, env=env, check=True)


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
