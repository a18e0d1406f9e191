"""Fixtures, a marker and a flag that run tests under `guard()`. Torch is imported only where they are used."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import dispatchguard
from dispatchguard.errors import GuardError
from dispatchguard.pytest_plugin.summary import Row, guarded_table
from dispatchguard.settings import parse_level

if TYPE_CHECKING:
    import torch

    from dispatchguard.pytest_plugin.audit import Runner

_GUARD = pytest.StashKey["dispatchguard.Guard"]()
_AUDIT: pytest.StashKey[Runner] = pytest.StashKey()
_FIXTURE_ROWS = pytest.StashKey[list[Row]]()  # those that no test's report has carried yet
_MARKER_OPTIONS = ("enabled", "device", "rules", "ignore", "strict", "verify", "allow", "float64", "mixed")
_AUDIT_FLAGS = ("baseline", "update_baseline", "default_device")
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
        (["--dispatchguard=audit"], "audit", "list each line that would fail on a Mac without the guard"),
        (["--dispatchguard=off", "--dispatchguard=0"], "off", "override the ini option"),
    ):
        group.addoption(*flags, dest="dispatchguard", action="store_const", const=level, help=effect)
    group.addoption("--dispatchguard-baseline", metavar="FILE", help="the findings that do not fail an audit")
    group.addoption("--dispatchguard-update-baseline", action="store_true", help="write an audit's findings to FILE")
    group.addoption("--dispatchguard-default-device", action="store_true", help="audit with mps as the default device")
    parser.addini("dispatchguard", "run every test under the guard: on, strict, verify, audit or off")
    parser.addini("dispatchguard_baseline", "the findings that do not fail an audit, relative to this file")
    for name, meaning in _LISTS.items():
        parser.addini(f"dispatchguard_{name}", meaning, type="args")


@contextmanager
def _as_usage_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except GuardError as error:
        raise pytest.UsageError(f"{prefix}{error}") from None


def _flag(config: pytest.Config, name: str) -> Any:
    """A command-line option's value, even before the first conftest.py, when the line is only partly parsed."""
    return config.getoption(name, None) or getattr(config.known_args_namespace, name, None)


def _level(config: pytest.Config) -> str:
    word = str(config.getini("dispatchguard"))
    with _as_usage_error("ini option "):
        return _flag(config, "dispatchguard") or parse_level(word, "dispatchguard", ("strict", "verify", "audit"))


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py, and the library that it imports, may ask at once whether there is an `mps` device."""
    if not (_flag(early_config, "help") or _flag(early_config, "version")):
        _start_audit(early_config)


def _start_audit(config: pytest.Config) -> None:
    if _level(config) == "audit" and _AUDIT not in config.stash:
        from dispatchguard.pytest_plugin.audit import Runner

        with _as_usage_error():
            config.stash[_AUDIT] = Runner(config, _configured(config), _flag(config, "dispatchguard_default_device"))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"dispatchguard({', '.join(_MARKER_OPTIONS)}): run this test under the guard")
    config.stash[_FIXTURE_ROWS] = []
    _start_audit(config)
    if (runner := config.stash.get(_AUDIT, None)) is not None:
        from dispatchguard.pytest_plugin.audit import Judge

        config.pluginmanager.register(runner, "dispatchguard-runner")
        if not hasattr(config, "workerinput"):  # as pytest-xdist's workers have
            with _as_usage_error():
                config.pluginmanager.register(Judge(config, runner), "dispatchguard-judge")
        return
    for name in _AUDIT_FLAGS:
        if config.getoption(f"dispatchguard_{name}"):
            raise pytest.UsageError(f"--dispatchguard-{name.replace('_', '-')} needs --dispatchguard=audit")
    config.pluginmanager.register(_Summary(), "dispatchguard-summary")
    if _level(config) != "off":
        with _as_usage_error():
            dispatchguard.guard(**_configured(config))  # one message for a bad rule file, not one for each test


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
    # An audit has a guard over the whole process.
    return _level(request.config) not in ("off", "audit") if marked is None else marked["enabled"]


def _guard_for(request: pytest.FixtureRequest) -> dispatchguard.Guard:
    options = _configured(request.config) | (_marked(request.node) or {})
    options.pop("enabled", None)
    if (runner := request.config.stash.get(_AUDIT, None)) is not None:
        return runner.watcher.watch(dispatchguard.guard(**runner.watcher.options | options))
    return dispatchguard.guard(**options)


def _rows(name: str, guard: dispatchguard.Guard) -> list[Row]:
    return [(name, e.location, e.op, e.action, e.rule, e.count, e.seconds) for e in guard.report.events]


@pytest.fixture
def dispatch_guard(request: pytest.FixtureRequest) -> Iterator[dispatchguard.Guard]:
    """Runs the test under a guard, with the options of the ini file and of the ``dispatchguard`` marker.

    Yields:
        The :class:`~dispatchguard.Guard`, whose ``report`` the test can inspect.

    Example::

        >>> def test_stays_on_the_gpu(mps_device, dispatch_guard):
        ...     torch.ones(3, device=mps_device).relu()
        ...     assert not dispatch_guard.report.events
    """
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
    """The real ``mps`` device where there is one. Elsewhere it installs the simulator, for the rest of the run.

    Returns:
        ``torch.device("mps")``.

    Example::

        >>> def test_sum(mps_device):
        ...     assert torch.ones(3, device=mps_device).sum().item() == 3
    """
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
            report.dispatchguard_had_device = guard.engine() is not None
        if rows := item.config.stash[_FIXTURE_ROWS]:
            report.dispatchguard_fixtures, item.config.stash[_FIXTURE_ROWS] = rows, []
    return report


class _Summary:
    def __init__(self) -> None:
        self._guarded = 0
        self._needed = 0
        self._had_device = False
        self._rows: list[Row] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (rows := getattr(report, "dispatchguard", None)) is not None:
            self._guarded += 1
            self._needed += bool(rows)
            self._had_device |= getattr(report, "dispatchguard_had_device", False)
            self._rows += rows
        self._rows += getattr(report, "dispatchguard_fixtures", [])

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        rows = self._rows + config.stash[_FIXTURE_ROWS]  # after an interrupt, fixtures end outside any test
        if self._guarded or rows:
            terminalreporter.section("dispatchguard")
            terminalreporter.line(f"{self._needed} of {self._guarded} guarded tests needed the guard")
        if self._guarded and not self._had_device:
            advice = "--dispatchguard=audit simulates one."
            terminalreporter.line(f"No test reached the device: this machine has no mps device. {advice}", yellow=True)
        if rows:
            terminalreporter.line(guarded_table(rows, whole=config.get_verbosity() > 0))
