"""The directions of imports that docs/architecture.md describes."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FORBIDDEN = {
    "solver": ["torch", "autoplan", "cost_models"],
    "cost_models": ["torch", "autoplan", "solver"],
    "autoplan/capture": ["autoplan.rules", "autoplan.search", "autoplan.lowering", "autoplan.runtime", "solver"],
    "autoplan/rules": ["autoplan.capture", "autoplan.search", "autoplan.lowering", "autoplan.runtime", "solver"],
    "autoplan/search": ["autoplan.lowering", "autoplan.runtime"],
    "autoplan/lowering": ["autoplan.search", "autoplan.runtime", "solver", "cost_models"],
}


def imported(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, f"{prefix}{alias.name}.") for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    forbidden = tuple(f"{name}." for name in FORBIDDEN[folder])
    assert [pair for pair in imported(folder) if pair[1].startswith(forbidden)] == []


def test_only_one_module_imports_private_names_of_torch():
    private = {path for path, name in imported("autoplan") if name.startswith("torch.") and "._" in name}
    assert private == {"torch_private.py"}
