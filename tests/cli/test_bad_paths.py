"""A path that is mistyped, or that names no ordinary file, gets one clear line wherever it is given."""

import pytest
from support import run_python

import dispatchguard
from dispatchguard.cli import main
from dispatchguard.report import files

PATHS = {
    "tilde": "~.cache/x",
    "loop": "loop",
    "inside a loop": "loop/x",
    "long": "x" * 5000,
    "below a file": "file/x",
    "dangling": "dangling",
}
READERS = [["report"], ["audit", "--target=executorch-vulkan"], ["rules", "--rules"], ["explain", "sum", "--rules"]]
OTHERS = [["run"], ["doctor", "--rules"], ["cache", "--save"], ["probe", "--output"]]


@pytest.fixture(autouse=True)
def folder(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("gone/x")
    (tmp_path / "file").touch()


def assert_one_line(arguments, capsys):
    assert main(arguments) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("dispatchguard: ")


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("command", READERS + OTHERS, ids=lambda command: command[0])
def test_in_a_command(command, kind, capsys):
    assert_one_line([*command, PATHS[kind]], capsys)


@pytest.mark.parametrize("path", ["/dev/zero", "/dev/null/x", "."])
@pytest.mark.parametrize("command", READERS, ids=lambda command: command[0])
def test_what_has_no_end_or_no_content(command, path, capsys):
    assert_one_line([*command, path], capsys)


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("variable", ["DISPATCHGUARD_REPORT", "DISPATCHGUARD_RULES"])
def test_in_a_variable(variable, kind, monkeypatch):
    monkeypatch.setenv(variable, PATHS[kind])
    with pytest.raises(dispatchguard.GuardError, match=PATHS[kind][:20]):
        dispatchguard.guard()


def test_the_cache_is_refused_at_start_up():
    child = run_python("import dispatchguard", DISPATCHGUARD="1", DISPATCHGUARD_CACHE="~.cache/x")
    assert child.stderr.startswith("dispatchguard: DISPATCHGUARD_CACHE: "), child.stderr
    assert (child.returncode, len(child.stderr.splitlines())) == (1, 1)


def test_a_missing_slash_is_pointed_out():
    with pytest.raises(dispatchguard.RuleError, match=r"did you mean '~/\.config/rules\.toml'"):
        dispatchguard.guard(rules="~.config/rules.toml")
