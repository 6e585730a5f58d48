"""Which file may import which."""

import ast
import sys

import pytest
from helpers import ROOT

UP_TO_PROBE = {"support", "figures", "model", "data", "probe"}
UP_TO_TRAIN = UP_TO_PROBE | {"train"}
EXPERIMENTS = UP_TO_TRAIN | {"erd", "relations"}
ALLOWED_IMPORTS = {
    "model": set(),
    "support": {"support"},
    "figures": {"figures", "support"},
    "data": {"support"},
    "probe": UP_TO_PROBE,
    "train": UP_TO_PROBE,
    "erd": UP_TO_TRAIN,
    "relations": UP_TO_TRAIN,
    "llm": UP_TO_PROBE | {"llm"},
    "arc_agi": UP_TO_TRAIN | {"erd", "arc_agi"},
    "llm_probe": EXPERIMENTS | {"llm"},
    "arc": EXPERIMENTS | {"arc_agi"},
    "sweep": EXPERIMENTS,
}


def find_imports(path):
    """Return the top-level names of the modules that a file imports."""
    modules = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def test_top_level_has_only_the_scripts():
    names = {path.stem for path in ROOT.glob("*.py")}
    assert len(names) <= 11
    assert names - ALLOWED_IMPORTS.keys() == {"__init__", "__main__"}


@pytest.mark.parametrize("name", ALLOWED_IMPORTS)
def test_imports_follow_the_layout(name):
    paths = [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/*.py")]
    assert paths
    for path in paths:
        assert find_imports(path) & ALLOWED_IMPORTS.keys() <= ALLOWED_IMPORTS[name], path


def test_model_imports_only_pytorch():
    assert find_imports(ROOT / "model.py") - sys.stdlib_module_names == {"torch"}
