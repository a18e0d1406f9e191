"""The package's tables name ops that exist, and its patches are documented."""

import ast
from pathlib import Path

import dispatchguard
from dispatchguard._torch.patching import PATCHES
from dispatchguard.policy.ops.names import Catalogue

PACKAGE = Path(dispatchguard.__file__).parent


def test_each_name_given_to_aten_is_an_op():
    names = [
        name
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "aten"
        if isinstance(node.args[0], ast.Constant)
        for name in node.args[0].value.split()
    ]
    known = set(Catalogue())
    # Recipes are registered without the underscore of an in-place form.
    unknown = [name for name in names if known.isdisjoint({f"aten.{name.lower()}", f"aten.{name.lower()}_"})]
    assert len(names) > 200
    assert unknown == []


def test_the_architecture_lists_each_patch():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert [name for name in PATCHES if name.rpartition(":")[2] not in page] == []
