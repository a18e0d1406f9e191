"""The fixtures, the marker, the flag and their precedence."""

import pytest

DETOUR = """
import pytest, torch
{marker}
def test_detour(mps_device{fixture}):
    torch.special.log_ndtr(torch.eye(2, device=mps_device))
"""
UNGUARDED, STRICT = "*NotImplementedError*", "*GuardError*strict*"


@pytest.fixture
def project(pytester, device, no_live_tensors):
    def run(*flags, ini="", marker=None, fixture=False):
        pytester.makeini(f"[pytest]\n{ini}")
        marker = "" if marker is None else f"@pytest.mark.dispatchguard({marker})"
        path = pytester.makepyfile(DETOUR.format(marker=marker, fixture=", dispatch_guard" * fixture))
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
        @pytest.mark.parametrize("size", [0, 1, 0])
        def test_sum(mps_device, size):
            torch.empty(size, device=mps_device).sum()
    """)
    result = pytester.runpytest_subprocess("--dispatchguard", "-n2")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["2 of 3 guarded tests needed the guard", "*test_sum?0*aten.sum*empty*1", "*test_sum?0*"]
    )


def test_torch_is_imported_only_when_used(pytester):
    pytester.makepyfile("import sys\ndef test_light(): assert 'torch' not in sys.modules")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*guarded tests*")
