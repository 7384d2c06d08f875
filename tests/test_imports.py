"""The directions of imports that docs/architecture.md lays down."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("autoplan", "solver", "cost_models")


def imports():
    """Each module, with each name that it imports, at any depth."""
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), f"{module} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + alias.name) for alias in node.names)


def places():
    """For each name on the page, its row from the top, and its group within that row."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.search(r"^## Imports\n.*?```text\n(.*?)```", page, re.DOTALL | re.MULTILINE)[1].splitlines()
    return {
        name if name in PACKAGES else f"autoplan.{name}": (row, group)
        for row, line in enumerate(rows)
        for group, names in enumerate(line.split("|"))
        for name in names.split()
    }


def test_a_module_imports_only_its_own_group_and_the_rows_below():
    known = places()

    def place(name):
        listed = [each for each in known if f"{name}.".startswith(f"{each}.")]
        assert listed, f"docs/architecture.md gives {name} no place under Imports"
        return known[max(listed, key=len)]

    pairs = [
        (module, "autoplan.__init__" if name == "autoplan" else name)
        for module, name in imports()
        if name.partition(".")[0] in PACKAGES
    ]
    assert [(a, b) for a, b in pairs if place(a) != place(b) and place(a)[0] >= place(b)[0]] == []


def test_the_solver_and_the_cost_models_need_no_torch():
    assert [pair for pair in imports() if pair[1].startswith("torch") and not pair[0].startswith("autoplan")] == []


def test_only_one_module_imports_private_names_of_torch():
    private = {module for module, name in imports() if name.startswith("torch.") and "._" in name}
    assert private == {"autoplan.torch_private"}
