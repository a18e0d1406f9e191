"""Fixtures, a marker and a flag that run tests under `guard()`. Torch is imported only where they are used."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import dispatchguard
from dispatchguard.errors import GuardError
from dispatchguard.settings import parse_level

if TYPE_CHECKING:
    import torch

# The test or fixture, location, op, action, rule, count and seconds. Plain data, which pytest-xdist can carry.
_Row = tuple[str, str, str, str, str, int, float]

_GUARD = pytest.StashKey["dispatchguard.Guard"]()
_FIXTURE_ROWS = pytest.StashKey[list[_Row]]()  # those that no test's report has carried yet
_MARKER_OPTIONS = ("enabled", "device", "rules", "ignore", "strict", "verify", "allow", "float64")
_LISTS = {
    "rules": "rule files, relative to this file, and names of shipped packs",
    "ignore": "ids of rules to lift",
    "allow": "ops and rule ids whose CPU fallbacks strict mode permits",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dispatchguard")
    # One flag for each value: a flag with an optional value would swallow the test path that follows it.
    for flags, level, effect in (
        (
            ["--dispatchguard", "--dispatchguard=on", "--dispatchguard=1"],
            "on",
            "run every test and fixture under the guard",
        ),
        (["--dispatchguard=strict"], "strict", "and fail a test that needs the CPU"),
        (["--dispatchguard=verify"], "verify", "and check the device's answers against the CPU's"),
        (["--dispatchguard=off", "--dispatchguard=0"], "off", "override the ini option"),
    ):
        group.addoption(*flags, dest="dispatchguard", action="store_const", const=level, help=effect)
    parser.addini("dispatchguard", "run every test under the guard: on, strict, verify or off")
    for name, meaning in _LISTS.items():
        parser.addini(f"dispatchguard_{name}", meaning, type="args")


def _level(config: pytest.Config) -> str:
    try:
        return config.getoption("dispatchguard") or parse_level(str(config.getini("dispatchguard")), "dispatchguard")
    except GuardError as error:
        raise pytest.UsageError(f"ini option {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"dispatchguard({', '.join(_MARKER_OPTIONS)}): run this test under the guard")
    config.stash[_FIXTURE_ROWS] = []
    config.pluginmanager.register(_Summary(), "dispatchguard-summary")
    if _level(config) != "off":
        try:
            dispatchguard.guard(**_configured(config))  # one message for a bad rule file, not one for each test
        except GuardError as error:
            raise pytest.UsageError(str(error)) from None


def _configured(config: pytest.Config) -> dict[str, Any]:
    options: dict[str, Any] = {name: value for name in _LISTS if (value := config.getini(f"dispatchguard_{name}"))}
    if "rules" in options:
        folder = config.inipath.parent if config.inipath else Path.cwd()
        options["rules"] = [folder / name if (folder / name).is_file() else name for name in options["rules"]]
    if (level := _level(config)) != "off":
        options["strict"] = level == "strict"
    if level == "verify":  # False would switch the default checks off
        options["verify"] = True
    return options


def _marked(node: pytest.Item | pytest.Collector) -> dict[str, Any] | None:
    """Options from the module's marker, then the class's, then the test's own. None: there is no marker."""
    options = None
    for marker in reversed(list(node.iter_markers("dispatchguard"))):
        if marker.args or not marker.kwargs.keys() <= set(_MARKER_OPTIONS):
            pytest.fail(f"the dispatchguard marker takes these keywords only: {', '.join(_MARKER_OPTIONS)}", False)
        options = (options or {}) | {"enabled": True} | dict(marker.kwargs)
    return options


def _is_asked_for(request: pytest.FixtureRequest) -> bool:
    marked = _marked(request.node)
    return _level(request.config) != "off" if marked is None else marked["enabled"]


def _guard_for(request: pytest.FixtureRequest) -> dispatchguard.Guard:
    options = _configured(request.config) | (_marked(request.node) or {})
    options.pop("enabled", None)
    return dispatchguard.guard(**options)


def _rows(name: str, guard: dispatchguard.Guard) -> list[_Row]:
    return [(name, e.location, e.op, e.action, e.rule, e.count, e.seconds) for e in guard.report.events]


@pytest.fixture
def dispatch_guard(request: pytest.FixtureRequest) -> Iterator[dispatchguard.Guard]:
    """Runs the test under the guard, whose `report` the test can inspect."""
    with _guard_for(request) as guard:
        request.node.stash[_GUARD] = guard
        yield guard


@pytest.fixture(autouse=True)
def _dispatchguard_if_asked_for(request: pytest.FixtureRequest) -> None:
    if _is_asked_for(request):
        request.getfixturevalue("dispatch_guard")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
    """Guards a fixture that outlives a test, under the markers of its own scope: one test's must not bind the rest."""
    if request.scope == "function" or request.fixturename == "mps_device" or not _is_asked_for(request):
        return (yield)

    @contextmanager
    def guarded() -> Iterator[None]:
        guard = _guard_for(request)
        try:
            with guard:
                yield
        finally:
            request.config.stash[_FIXTURE_ROWS] += _rows(f"{request.scope} fixture {request.fixturename}", guard)

    def add_guarded(finalizer: Callable[[], object]) -> None:
        add_finalizer(guarded()(finalizer))

    # The code after a `yield` is added in this way too, and a factory fixture adds more while tests run.
    add_finalizer, request.addfinalizer = request.addfinalizer, add_guarded  # type: ignore[method-assign]
    with guarded():
        return (yield)


@pytest.fixture(scope="session")
def mps_device() -> torch.device:
    """The real `mps` device where there is one, else the simulator."""
    import torch

    from dispatchguard import simulator

    simulator.install_if_needed()
    return torch.device("mps")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "teardown":
        if (guard := item.stash.get(_GUARD, None)) is not None:
            del item.stash[_GUARD]
            report.dispatchguard = _rows(item.nodeid, guard)
        if rows := item.config.stash[_FIXTURE_ROWS]:
            report.dispatchguard_fixtures, item.config.stash[_FIXTURE_ROWS] = rows, []
    return report


class _Summary:
    def __init__(self) -> None:
        self._guarded = 0
        self._needed = 0
        self._rows: list[_Row] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (rows := getattr(report, "dispatchguard", None)) is not None:
            self._guarded += 1
            self._needed += bool(rows)
            self._rows += rows
        self._rows += getattr(report, "dispatchguard_fixtures", [])

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        rows = self._rows + config.stash[_FIXTURE_ROWS]  # after an interrupt, fixtures end outside any test
        if self._guarded or rows:
            terminalreporter.section("dispatchguard")
            terminalreporter.line(f"{self._needed} of {self._guarded} guarded tests needed the guard")
        if rows:
            terminalreporter.line(_table(rows, whole=config.get_verbosity() > 0))


def _table(rows: list[_Row], whole: bool) -> str:
    from dispatchguard.report.layout import MOST_ROWS, seconds_text
    from dispatchguard.report.tables import table_text

    totals: dict[tuple[str, ...], tuple[float, int]] = {}
    for row in rows:
        seconds, count = totals.get(key := tuple(row[:5]), (0.0, 0))
        totals[key] = seconds + row[6], count + row[5]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    if not whole and (rest := [amounts for _, amounts in ranked[MOST_ROWS:]]):
        label = f"({len(rest)} more, which -v shows)", "", "", "", ""
        ranked[MOST_ROWS:] = [(label, (sum(seconds for seconds, _ in rest), sum(count for _, count in rest)))]
    headers = ("test", "location", "op", "action", "rule", "seconds", "count")
    return table_text(headers, [(*key, seconds_text(seconds), count) for key, (seconds, count) in ranked])
