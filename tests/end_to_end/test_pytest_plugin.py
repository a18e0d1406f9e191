"""The fixtures, the marker, the flag and their precedence."""

import pytest

import dispatchguard

FALLBACK = """
import pytest, torch
{marker}
def test_fallback(mps_device{fixture}):
    torch.special.log_ndtr(torch.eye(2, device=mps_device))
"""
UNGUARDED, STRICT = "*NotImplementedError*", "*GuardError*strict*"


@pytest.fixture
def project(pytester, device, no_live_tensors):
    def run(*flags, ini="", marker=None, fixture=False):
        pytester.makeini(f"[pytest]\n{ini}")
        marker = "" if marker is None else f"@pytest.mark.dispatchguard({marker})"
        path = pytester.makepyfile(FALLBACK.format(marker=marker, fixture=", dispatch_guard" * fixture))
        return pytester.runpytest_inprocess(*flags, path, "-p", "no:benchmark", "-p", "no:hypothesispytest")

    return run


@pytest.mark.parametrize(
    ("flags", "options", "failure"),
    [
        ([], {}, UNGUARDED),
        ([], {"fixture": True}, None),
        ([], {"marker": ""}, None),
        (["--dispatchguard"], {}, None),
        (["--dispatchguard=strict"], {}, STRICT),
        (["--dispatchguard=strict"], {"fixture": True}, STRICT),
        ([], {"ini": "dispatchguard = Strict"}, STRICT),
        (["--dispatchguard"], {"ini": "dispatchguard = strict"}, None),
        (["--dispatchguard=off"], {"ini": "dispatchguard = true"}, UNGUARDED),
        (["--dispatchguard=strict"], {"marker": "strict=False"}, None),
        (["--dispatchguard"], {"marker": "strict=True"}, STRICT),
        (["--dispatchguard"], {"marker": "enabled=False"}, UNGUARDED),
        (["--dispatchguard=strict"], {"ini": "dispatchguard_allow = aten.sin aten.special_log_ndtr"}, None),
        (["--dispatchguard=strict"], {"ini": "dispatchguard_allow = aten.sin"}, STRICT),
        (["--dispatchguard=strict"], {"marker": "allow=['missing-kernel']"}, None),
        (["--dispatchguard"], {"ini": "dispatchguard_ignore = missing-kernel"}, UNGUARDED),
    ],
)
def test_precedence(project, flags, options, failure):
    result = project(*flags, **options)
    result.assert_outcomes(passed=int(not failure), failed=int(bool(failure)))
    if failure:
        result.stdout.fnmatch_lines([failure])


def test_the_error_for_a_missing_kernel_names_a_way_that_works(project):
    project("--dispatchguard=strict").stdout.fnmatch_lines(
        ['E * or pass allow=?"aten.special_log_ndtr"? to let this op*']
    )


def test_the_flag_wins_over_the_environment(project, monkeypatch):
    monkeypatch.setattr("dispatchguard.autoload._started", True)
    monkeypatch.setenv("DISPATCHGUARD", "strict")
    project(fixture=True).assert_outcomes(failed=1)
    project("--dispatchguard").assert_outcomes(passed=1)


def test_rule_files_are_relative_to_the_ini_file(project, pytester, monkeypatch):
    pytester.makefile(".toml", mine='[[rule]]\nid="no"\nops=["special_log_ndtr"]\naction="reject"\nreason="Never."')
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    project("--dispatchguard", ini="dispatchguard_rules = mine.toml").stdout.fnmatch_lines(["*rule no: Never.*"])


@pytest.mark.parametrize("ini", ["dispatchguard = sometimes", "dispatchguard = on\ndispatchguard_rules = gone.toml"])
def test_bad_configuration_is_a_usage_error(project, ini):
    assert project(ini=ini).ret == pytest.ExitCode.USAGE_ERROR


def test_a_misspelt_marker_option(project):
    project(marker="stirct=True").stdout.fnmatch_lines(["*takes these keywords only*"])


def test_the_summary_is_merged_across_workers(pytester):
    pytester.makepyfile("""
        import pytest, torch
        @pytest.fixture(scope="session", autouse=True)
        def wide(mps_device):
            yield
            torch.ones(1, device=mps_device)[:0].prod()
        @pytest.mark.parametrize("size", [0, 1, 0])
        def test_sum(mps_device, size):
            torch.empty(size, device=mps_device).sum()
    """)
    result = pytester.runpytest_subprocess("--dispatchguard", "-n2")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["2 of 3 guarded tests needed the guard", "*test_sum?0*aten.sum*empty*1", "*test_sum?0*"]
    )
    result.stdout.fnmatch_lines(["session fixture wide*aten.prod*empty*2"])


def test_torch_is_imported_only_when_used(pytester, monkeypatch):
    monkeypatch.delenv("DISPATCHGUARD_SIMULATE", raising=False)
    pytester.makepyfile("import sys\ndef test_light(): assert 'torch' not in sys.modules")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*guarded tests*")


FIXTURE = """
import pytest, torch
{module_marker}
def fallback(device):
    torch.special.log_ndtr(torch.eye(2, device=device))

@pytest.fixture(scope="{scope}")
def wide(mps_device, request):
    fallback(mps_device)
    yield lambda: request.addfinalizer(lambda: fallback(mps_device))
    fallback(mps_device)

class TestIt:
    {test_marker}
    def test_first(self, wide):
        wide()

    @pytest.mark.dispatchguard(enabled=False)
    def test_no_guard_is_left_on(self, wide, mps_device):
        with pytest.raises(NotImplementedError):
            fallback(mps_device)
"""


@pytest.fixture
def with_fixture(pytester, device, no_live_tensors):
    def run(scope, *flags, module_marker=None, test_marker=None):
        module = "" if module_marker is None else f"pytestmark = pytest.mark.dispatchguard({module_marker})"
        test = "" if test_marker is None else f"@pytest.mark.dispatchguard({test_marker})"
        pytester.makepyfile(FIXTURE.format(scope=scope, module_marker=module, test_marker=test))
        return pytester.runpytest_inprocess(*flags, "-p", "no:benchmark", "-p", "no:hypothesispytest")

    return run


@pytest.mark.parametrize("scope", ["class", "module", "package", "session"])
def test_a_wide_fixture_is_guarded_in_setup_and_teardown(with_fixture, scope):
    with_fixture(scope).assert_outcomes(errors=2)
    result = with_fixture(scope, "--dispatchguard")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines([f"{scope} fixture wide*aten.special_log_ndtr*cpu*| 3"])


def test_a_function_fixture_counts_with_its_test(with_fixture):
    result = with_fixture("function", "--dispatchguard", "-k", "test_first")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*::test_first*aten.special_log_ndtr*cpu*| 3"])


@pytest.mark.parametrize(
    ("scope", "flags", "markers", "failure"),
    [
        ("module", ["--dispatchguard=strict"], {}, STRICT),
        ("module", ["--dispatchguard"], {"test_marker": "strict=True"}, None),
        ("module", ["--dispatchguard"], {"test_marker": "enabled=False"}, None),
        ("module", ["--dispatchguard"], {"module_marker": "strict=True"}, STRICT),
        ("module", ["--dispatchguard"], {"module_marker": "enabled=False"}, UNGUARDED),
        ("class", [], {"module_marker": ""}, None),
        ("session", ["--dispatchguard"], {"module_marker": "strict=True"}, None),
    ],
)
def test_a_wide_fixture_follows_the_markers_of_its_own_scope(with_fixture, scope, flags, markers, failure):
    result = with_fixture(scope, *flags, **markers)
    result.assert_outcomes(passed=0 if failure else 2, errors=2 if failure else 0)
    if failure:
        result.stdout.fnmatch_lines([failure])


@pytest.mark.parametrize(
    ("flag", "marker", "expected"),
    [
        ("--dispatchguard", None, {"strict": False}),
        ("--dispatchguard=strict", None, {"strict": True}),
        ("--dispatchguard=verify", None, {"strict": False, "verify": True}),
        (
            "--dispatchguard",
            "verify=False, float64='float32'",
            {"strict": False, "verify": False, "float64": "float32"},
        ),
    ],
)
def test_only_the_options_asked_for_reach_the_guard(project, monkeypatch, flag, marker, expected):
    calls, guard = [], dispatchguard.guard
    monkeypatch.setattr(dispatchguard, "guard", lambda **options: calls.append(options) or guard())
    project(flag, marker=marker).assert_outcomes(passed=1)
    assert calls[-1] == expected


def test_a_long_summary_is_cut_unless_verbose(pytester, device):
    pytester.makepyfile("""
        import pytest, torch
        @pytest.mark.parametrize("case", range(25))
        def test_sum(mps_device, case):
            torch.ones(1, device=mps_device)[:0].sum()
    """)
    flags = "--dispatchguard", "-p", "no:benchmark", "-p", "no:hypothesispytest"
    pytester.runpytest_inprocess(*flags).stdout.fnmatch_lines(["25 of 25 *", "(5 more, which -v shows)*| 5"])
    assert pytester.runpytest_inprocess(*flags, "-v").stdout.str().count("aten.sum") == 25
