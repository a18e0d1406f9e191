"""Fixtures, a marker and a flag that run tests under `guard()`. Torch is imported only by a test that uses them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import dispatchguard
from dispatchguard.errors import GuardError
from dispatchguard.settings import parse_level

if TYPE_CHECKING:
    import torch

_GUARD = pytest.StashKey["dispatchguard.Guard"]()
_MARKER_OPTIONS = ("enabled", "device", "rules", "ignore", "strict", "verify", "allow")
_LISTS = {
    "rules": "rule files, relative to this file, and names of shipped packs",
    "ignore": "ids of rules to lift",
    "allow": "ops and rule ids whose CPU detours strict mode permits",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dispatchguard")
    # One flag for each value: a flag with an optional value would swallow the test path that follows it.
    for flags, level, effect in (
        (["--dispatchguard", "--dispatchguard=on", "--dispatchguard=1"], "on", "run every test under the guard"),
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
        options |= {"strict": level == "strict", "verify": level == "verify"}
    return options


def _marked(node: pytest.Item) -> dict[str, Any] | None:
    """Options from the module's marker, then the class's, then the test's own. None: there is no marker."""
    options = None
    for marker in reversed(list(node.iter_markers("dispatchguard"))):
        if marker.args or not marker.kwargs.keys() <= set(_MARKER_OPTIONS):
            pytest.fail(f"the dispatchguard marker takes these keywords only: {', '.join(_MARKER_OPTIONS)}", False)
        options = (options or {}) | {"enabled": True} | dict(marker.kwargs)
    return options


@pytest.fixture
def dispatch_guard(request: pytest.FixtureRequest) -> Iterator[dispatchguard.Guard]:
    """Runs the test under the guard, whose `report` the test can inspect."""
    options = _configured(request.config) | (_marked(request.node) or {})
    options.pop("enabled", None)
    with dispatchguard.guard(**options) as guard:
        request.node.stash[_GUARD] = guard
        yield guard


@pytest.fixture(autouse=True)
def _dispatchguard_if_asked_for(request: pytest.FixtureRequest) -> None:
    marked = _marked(request.node)
    if _level(request.config) != "off" if marked is None else marked["enabled"]:
        request.getfixturevalue("dispatch_guard")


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
    if call.when == "teardown" and (guard := item.stash.get(_GUARD, None)) is not None:
        del item.stash[_GUARD]
        # Plain data on the report, so that pytest-xdist carries it from the worker.
        report.dispatchguard = [[event.op, event.action, event.rule, event.count] for event in guard.report.events]
    return report


class _Summary:
    def __init__(self) -> None:
        self._guarded = 0
        self._counts: Counter[tuple[str, str, str, str]] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (events := getattr(report, "dispatchguard", None)) is not None:
            self._guarded += 1
            for op, action, rule, count in events:
                self._counts[report.nodeid, op, action, rule] += count

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._guarded:
            return
        needed = len({test for test, *_ in self._counts})
        terminalreporter.section("dispatchguard")
        terminalreporter.line(f"{needed} of {self._guarded} guarded tests needed the guard")
        if needed:
            from dispatchguard.report.tables import table_text

            rows = [(*key, count) for key, count in sorted(self._counts.items())]
            terminalreporter.line(table_text(("test", "op", "action", "rule", "count"), rows))
