"""`--dispatchguard=audit`: the part in each process that runs tests, and the part that gathers and judges."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from dispatchguard._util import user_path
from dispatchguard.errors import GuardError
from dispatchguard.pytest_plugin import baseline, summary
from dispatchguard.pytest_plugin.findings import Finding, Kind
from dispatchguard.pytest_plugin.source import Project
from dispatchguard.pytest_plugin.watcher import Watcher
from dispatchguard.report.layout import counted

_UNEXPECTED_PASS = re.compile(r"\[XPASS\(strict\)\]|(E +)?(Failed: )?Unexpected success")


class Runner:
    """Tells the watcher where tests begin and end, and sends what it found with each test's last report."""

    def __init__(self, config: pytest.Config, options: dict[str, Any], default_device: bool) -> None:
        cleanup = ExitStack()
        config.add_cleanup(cleanup.close)
        variables = cleanup.enter_context(pytest.MonkeyPatch.context())
        variables.setenv("DISPATCHGUARD_SIMULATE", os.environ.get("DISPATCHGUARD_SIMULATE", ""))  # to put it back
        self.project = Project(config.rootpath, config.getini("python_files"))
        self.watcher = Watcher(self.project, options, default_device, cleanup)
        self._wide_makers: set[str] = set()  # the modules and shared fixtures that put float64 on the device
        self._outside_tests: list[Finding] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        return (yield from self._watching_wide_tensors(collector.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        return (yield from self._watching_wide_tensors(fixturedef.argname))

    def _watching_wide_tensors(self, name: str) -> Generator[None, Any, Any]:
        before, self.watcher.has_wide_tensors = self.watcher.has_wide_tensors, False
        try:
            return (yield)
        finally:
            if self.watcher.has_wide_tensors:
                self._wide_makers.add(name)
            self.watcher.has_wide_tensors |= before

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._outside_tests += self.watcher.take_findings()
        marker = item.get_closest_marker("dispatchguard")
        self.watcher.start_test(is_guarded=marker is None or marker.kwargs.get("enabled", True))
        makers = (*getattr(item, "fixturenames", ()), *(node.nodeid for node in item.listchain()))
        self.watcher.has_wide_tensors = not self._wide_makers.isdisjoint(makers)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo and (found := self.watcher.explain_failure(call.excinfo.value)):
            if found.kind == Kind.DEFAULT_DEVICE:
                report.outcome, report.wasxfail = "skipped", f"comes of the default device: {found.reason}"
            elif found.kind == Kind.NOT_SIMULATED:
                report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1] or 0, found.reason)
        if report.failed and _UNEXPECTED_PASS.match(str(report.longrepr)) and self.watcher.has_findings():
            report.outcome, report.wasxfail = "skipped", "it passes only under the guard"
        if call.when == "teardown":
            report.dispatchguard_audit = {
                "reached": self.watcher.reached_device(),
                "inside": [list(finding) for finding in self.watcher.take_findings()],
                "outside": [list(finding) for finding in self._outside_tests],
            }
            self._outside_tests = []
        return report


class Judge:
    """Gathers the findings of all processes, compares them with the baseline, and sets the exit status."""

    def __init__(self, config: pytest.Config, runner: Runner) -> None:
        self._runner = runner
        self._updates = config.getoption("dispatchguard_update_baseline")
        self._path = _baseline_path(config)
        if self._updates and self._path is None:
            raise GuardError(f"{baseline.UPDATE} needs --dispatchguard-baseline=FILE")
        is_read = self._path is not None and (self._path.exists() or not self._updates)
        self._known: baseline.Baseline = baseline.load(self._path) if self._path and is_read else Counter()
        self._tests_of: dict[Finding, set[str]] = defaultdict(set)
        self._ran: set[str] = set()
        self._finished: set[str] = set()
        self._reached: set[str] = set()
        self._verdict: list[str] = []
        self._has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or report.failed:
            self._ran.add(report.nodeid)
        if (news := getattr(report, "dispatchguard_audit", None)) is None:
            return
        self._finished.add(report.nodeid)
        if news["reached"] and report.nodeid in self._ran:
            self._reached.add(report.nodeid)
        for row in news["outside"]:
            self._tests_of.setdefault(Finding(*row), set())
        for row in news["inside"]:
            self._tests_of[Finding(*row)].add(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.config.getoption("collectonly"):
            return
        self._verdict.append(f"{len(self._reached)} of {counted(len(self._ran), 'test')} reached the device.")
        found = baseline.baseline_of(finding for finding in self._tests_of if finding.kind == Kind.FINDING)
        if not self._reached:
            advice = "Have the tests use mps, or pass --dispatchguard-default-device."
            self._fail(f"No test reached the device, so nothing was audited. {advice}")
        elif self._updates:
            self._update(found, session)
        elif new := (found - self._known).total():
            self._fail(f"{counted(new, 'finding')}{f' not in {self._path}' if self._path else ''}.")
        else:
            self._verdict.append(f"No findings{f' beyond those in {self._path}' if self._path else ''}.")
        if self._reached and not self._updates and (unmet := (self._known - found).total()):
            self._verdict.append(f"This run did not meet {unmet} of the baseline's findings.")
        if self._has_failed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _fail(self, why: str) -> None:
        self._has_failed = True
        self._verdict.append(f"The audit failed: {why[0].lower()}{why[1:]}")

    def _update(self, found: baseline.Baseline, session: pytest.Session) -> None:
        assert self._path is not None
        # The other tests may still meet these.
        if len(self._finished) < session.testscollected or not _ran_everything(session):
            found |= Counter({key: lines for key, lines in self._known.items() if self._runner.project.still_has(key)})
        try:
            baseline.save(found, self._path)
        except GuardError as error:
            self._fail(f"{error}.")
        else:
            self._known = found
            self._verdict.append(f"Wrote {counted(found.total(), 'finding')} to {self._path}.")

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not self._verdict:
            return
        terminalreporter.section(f"dispatchguard audit: {self._runner.watcher.mac}")
        known = self._known if self._path else None
        for line in summary.audit_lines(self._tests_of, known, whole=config.get_verbosity() > 0):
            terminalreporter.line(line)
        for line in self._verdict:
            terminalreporter.line(line, red=self._has_failed, bold=True)


def _baseline_path(config: pytest.Config) -> Path | None:
    if (given := config.getoption("dispatchguard_baseline")) is not None:
        return user_path(given, "--dispatchguard-baseline")
    if given := config.getini("dispatchguard_baseline"):
        return (config.inipath.parent if config.inipath else config.rootpath) / given
    return None


def _ran_everything(session: pytest.Session) -> bool:
    config = session.config
    filters = "keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise"
    is_narrowed = any(config.getoption(name, None) for name in filters)
    is_at_root = config.args_source != config.ArgsSource.ARGS and config.invocation_params.dir == config.rootpath
    return session.exitstatus == pytest.ExitCode.OK and is_at_root and not is_narrowed
