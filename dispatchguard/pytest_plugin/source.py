"""Reads the audited code: whose line a call is, what that statement says, and whether an error there is caught."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dispatchguard.pytest_plugin.findings import Key
from dispatchguard.report.location import installed_name

_TEST_FOLDERS = {"test", "tests", "testing"}
_EXPECTS = re.compile(r"(assert_?)?raises(_?regex)?", re.IGNORECASE)  # pytest's, unittest's and NumPy's
_ABOUT_A_MAC = re.compile(r"mps|float64|not currently implemented", re.IGNORECASE)


class Line(NamedTuple):
    path: str
    number: int
    function: str

    @property
    def code(self) -> str:
        """The whole statement in a normal form, so that neither comments nor formatting change it."""
        statements = _statements_around(self.path, self.number)
        return _text_of(statements[-1]) if statements else linecache.getline(self.path, self.number).strip()


class Project:
    """Tells the tests, the library under test and other packages apart."""

    def __init__(self, root: Path, test_patterns: Iterable[str]) -> None:
        self._root, self._patterns = root, [*test_patterns, "conftest.py"]
        self.name_of, self.is_test = cache(self._name_of), cache(self._is_test)

    def _name_of(self, path: str) -> str:
        if name := installed_name(path):
            return name
        top = file = Path(os.path.abspath(path))
        while top != top.parent and (top.parent / "__init__.py").is_file() and top.parent != self._root:
            top = top.parent
        return self._from_root(path) if top == file else file.relative_to(top.parent).as_posix()

    def _from_root(self, path: str) -> str:
        file = Path(os.path.abspath(path))
        return file.relative_to(self._root).as_posix() if file.is_relative_to(self._root) else file.name

    def _is_test(self, path: str) -> bool:
        *folders, name = self.name_of(path).split("/")
        return any(fnmatch(name, pattern) for pattern in self._patterns) or not _TEST_FOLDERS.isdisjoint(folders)

    def location_of(self, line: Line) -> str:
        is_here = Path(os.path.abspath(line.path)).is_relative_to(self._root) and not installed_name(line.path)
        return f"{self._from_root(line.path) if is_here else self.name_of(line.path)}:{line.number}"

    def below_tests(self, stack: list[Line]) -> list[Line]:
        return list(takewhile(lambda line: not self.is_test(line.path), stack))

    def own_line(self, stack: list[Line]) -> Line:
        """Of a stack that starts with its innermost line: that of the library under test, or else the test's."""
        if not (below := self.below_tests(stack)):
            return stack[0]
        packages = [(installed_name(line.path) or "").partition("/")[0] for line in below]
        for line, package in zip(below, packages, strict=True):
            if not package or (self._root / package).exists() or (self._root / "src" / package).exists():
                return line
        return below[packages.index(packages[-1])]  # it is installed, as under tox: the package that the test called

    def catcher_of(self, error: Exception, stack: list[Line]) -> Line | None:
        """The line whose `try`, `suppress` or `pytest.raises` would take the error. A test's `try` hides nothing."""
        names = {kind.__name__ for kind in type(error).__mro__}
        for line in (*self.below_tests(stack), *(each for each in stack if self.is_test(each.path))):
            for statement in _running_statements(line):
                if any(_expects(call, error, names) for call in _calls_around(statement)):
                    return line
                if not isinstance(statement, ast.Try) or self.is_test(line.path):
                    continue
                if line.number <= (statement.body[-1].end_lineno or 0) and _recovers(statement, names):
                    return line
        return None

    def still_has(self, key: Key) -> bool:
        """Whether a baseline's entry is still in the source."""
        for folder in (str(self._root), str(self._root / "src"), *sys.path):
            if os.path.isfile(path := os.path.join(folder, key.file)):
                linecache.checkcache(path)
                return any(isinstance(node, ast.stmt) and _text_of(node) == key.code for node in ast.walk(_tree(path)))
        return True  # perhaps it is not installed for this run


def _tree(path: str) -> ast.AST:
    return _parsed("".join(linecache.getlines(path)))


@lru_cache(maxsize=64)
def _parsed(text: str) -> ast.AST:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])


@lru_cache(maxsize=4096)
def _statements_around(path: str, number: int) -> list[ast.stmt]:
    """Outermost first."""

    def within(node: ast.AST) -> Iterator[ast.stmt]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                if child.lineno <= number <= (child.end_lineno or 0):
                    yield from (child, *within(child))
                    return
            elif not isinstance(child, ast.expr):
                yield from within(child)

    return list(within(_tree(path)))


def _running_statements(line: Line) -> list[ast.stmt]:
    """Those of the line's own frame, innermost first. A `try` around a definition is over when its body runs."""
    if line.function.endswith(("<lambda>", "<genexpr>")):
        return []
    statements = _statements_around(line.path, line.number)[::-1]
    return list(takewhile(lambda each: not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef), statements))


def _calls_around(statement: ast.stmt) -> list[ast.expr]:
    """What may run the code for the statement: the managers of a `with`, or a call as in `assertRaises(Error, f)`."""
    if isinstance(statement, ast.With):
        return [item.context_expr for item in statement.items]
    return [statement.value] if isinstance(statement, ast.Expr | ast.Assign) else []


@lru_cache(maxsize=4096)
def _text_of(statement: ast.stmt) -> str:
    return ast.unparse(statement).strip().partition("\n")[0]  # of an `if` or a `for`, the first line


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {getattr(part, "id", getattr(part, "attr", "")) for node in nodes for part in ast.walk(node)}


def _recovers(statement: ast.Try, names: set[str]) -> bool:
    """A handler that may raise again is waiting for another error, such as running out of memory, unless it says so."""
    for handler in statement.handlers:
        if handler.type is None or names & _names_in([handler.type]):
            may_leave = any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler))
            if not may_leave and any(isinstance(node, ast.Raise) for node in handler.body):
                return False
            may_raise = any(isinstance(node, ast.Raise) for node in ast.walk(handler))
            return not may_raise or bool(_ABOUT_A_MAC.search(ast.unparse(handler)))
    return False


def _expects(call: ast.expr, error: Exception, names: set[str]) -> bool:
    if not isinstance(call, ast.Call):
        return False
    name = getattr(call.func, "id", getattr(call.func, "attr", ""))
    if name != "suppress" and not _EXPECTS.fullmatch(name):
        return False
    patterns = [word.value for word in call.keywords if word.arg in ("match", "expected_regex")]
    patterns += call.args[1:2] if "regex" in name.lower() else []
    is_meant = all(isinstance(each, ast.Constant) and re.search(str(each.value), str(error)) for each in patterns)
    return is_meant and bool(names & _names_in(call.args if name == "suppress" else call.args[:1]))
