"""Each folder imports only from those before it, and some never import torch."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ORDER = [
    "base", "config", "recipes", "data.images", "data.sources", "data.loaders", "models", "nets", "runtime",
    "metrics", "runs", "tasks", "training", "api", "cli",
]  # fmt: skip
WITHOUT_TORCH = ["base", "config", "data.images", "data.sources", "models"]
ENGINE = {
    ".".join(path.relative_to(ROOT / "engine").with_suffix("").parts): path
    for path in (ROOT / "engine").rglob("*.py")
}


def layer_of(module):
    return next((layer for layer in ORDER if f"{module}.".startswith(f"{layer}.")), None)


def imports(path):
    """Yields every name that a file imports, at any depth and for type checking too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test cannot place"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_file_has_a_layer_and_few_lie_loose():
    assert {name for name in ENGINE if not layer_of(name)} == {"__init__", "__main__", "data.__init__"}
    assert sum(path.is_file() for path in (ROOT / "engine").iterdir()) <= 6


@pytest.mark.parametrize("layer", ORDER)
def test_imports_run_one_way(layer):
    later = ORDER[ORDER.index(layer) + 1 :]
    wrong = [
        (name, target)
        for name, path in ENGINE.items()
        if layer_of(name) == layer
        for target in imports(path)
        if target.startswith("bench.") or (target.startswith("ganforge.") and layer_of(target[9:]) in later)
    ]
    assert not wrong


def test_the_first_layers_import_no_torch(python):
    modules = [name.removesuffix(".__init__") for name in ENGINE if layer_of(name) in WITHOUT_TORCH]
    script = "".join(f"import ganforge.{name}\n" for name in (*modules, "api", "cli"))
    assert (
        len(modules) > 30 and python("-c", script + "import sys; print('torch' in sys.modules)") == "False\n"
    )
    named = {(name, t) for name in ENGINE if layer_of(name) in WITHOUT_TORCH for t in imports(ENGINE[name])}
    assert not {each for each in named if each[1].split(".")[0] == "torch"}
