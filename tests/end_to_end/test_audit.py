"""`pytest --dispatchguard=audit`, on a small library. Each run is a process of its own, with the default simulator."""

import sys
from collections import Counter
from pathlib import Path

import pytest
from support import run

from dispatchguard import GuardError
from dispatchguard.policy.policy import BUILT_IN
from dispatchguard.policy.rules.loading import load
from dispatchguard.pytest_plugin import baseline, outcomes
from dispatchguard.pytest_plugin.findings import Key
from dispatchguard.pytest_plugin.source import Line, Project

SAMPLE = Path(__file__).with_name("baselines") / "version_1.toml"

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the real device")

LIBRARY = """\
import torch
import torch.nn.functional as F

def precise(x):
    wide = x.double()
    total = wide.exp() + torch.ones(3, dtype=wide.dtype, device=x.device)
    return total + torch.ones(3, dtype=torch.float64, device=x.device)

def eigenvalues(x):
    return torch.linalg.eig(x)[0]

def warp(x, points):
    return F.grid_sample(x, x.new_zeros(1, points, 1, 2), align_corners=True)

def pool(x):
    return F.adaptive_avg_pool2d(x, 2)

def weigh(x):
    return x * torch.tensor([1.0, 2.0, 3.0])

def magnitude(x):
    return x.abs()

def widest(device):
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32

def table(x):
    return torch.arange(3, dtype=torch.float64).sin().float().to(x.device) + x

def scale(x):
    return x * torch.tensor(2.0)[None].expand(3).to(x.device).sum(0)
"""
ON_DEVICE = """\
import pytest, torch, lib
from conftest import DEVICE

def ones(*shape):
    return torch.ones(shape, device=DEVICE)

def test_goes_on_after_each_problem():
    assert lib.precise(ones(3)).dtype is torch.float64
    assert lib.eigenvalues(ones(1, 1)).tolist() == [1]
    assert lib.warp(ones(1, 1, 2, 2), 0).shape == (1, 1, 0, 1)
    assert lib.pool(ones(1, 1, 3, 3)).sum() == 4
    assert lib.weigh(ones(3)).tolist() == [1, 2, 3]

def test_fine():
    assert ones(0).sum() == 0 and torch.svd(ones(1, 1)).S == 1 and lib.warp(ones(1, 1, 2, 2), 1).item() == 1
    assert lib.widest(DEVICE) is torch.float32
    lib.magnitude(ones(3).long()), lib.table(ones(3)), lib.scale(ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        ones(3) + torch.ones(3)
    with pytest.raises(Exception, match="square"):
        torch.linalg.eig(ones(2, 3))

def test_pinned():
    torch.empty(2, pin_memory=True)

def test_elsewhere():
    assert torch.ones(2).sum() == 2
"""
ON_CPU = """\
import numpy, torch, lib

def test_eigenvalues():
    assert lib.eigenvalues(torch.ones(1, 1)).tolist() == [1]

def test_table():
    assert lib.table(torch.zeros(3))[0] == 0

def test_numpy():
    assert lib.scale(torch.tensor(numpy.ones(3))).numpy().sum() == 18
"""
CONFTEST = "import torch\nDEVICE = torch.device('mps' if torch.backends.mps.is_available() else 'cpu')"
KEEP = "--dispatchguard-baseline=known.toml"
UPDATE = "--dispatchguard-update-baseline"


def make_project(folder, tests):
    for name, text in {"lib/__init__.py": LIBRARY, "test_lib.py": tests, "conftest.py": CONFTEST}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "pytest.ini").touch()
    return folder


def audit(folder, *flags, level="audit", mac="torch=2.13", **variables):
    plugins = "-p", "dispatchguard.pytest_plugin", "-p", "xdist.plugin"
    variables = {"STANDIN_MPS": "", "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1} | variables
    command = sys.executable, "-m", "pytest", *plugins, f"--dispatchguard={level}", *flags
    child = run(*command, cwd=folder, DISPATCHGUARD_SIMULATE=mac, **variables)
    return child.returncode, child.stdout + child.stderr


def section(output, heading):
    """The places that a part of the summary lists, each with its rule."""
    lines = iter(output.splitlines())
    next(line for line in lines if line.startswith(f"{heading} ("))
    places = []
    for line in lines:
        if line.endswith(("):", "reached the device.")):
            break
        if line.endswith("]") and not line.startswith("    "):
            places.append((line.split()[0].rstrip(":"), line.rpartition("[")[2][:-1]))
    return places


EXPECTED = [
    ("lib/__init__.py:5", "mps-float64"),
    ("lib/__init__.py:7", "mps-float64"),
    ("lib/__init__.py:10", "missing-kernel"),
    ("lib/__init__.py:13", "empty"),
    ("lib/__init__.py:16", "mps-refused-arguments"),
    ("lib/__init__.py:19", "mixed-devices"),
]


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_it_lists_each_line_that_fails_on_a_mac_and_no_other(tmp_path, flags):
    status, output = audit(make_project(tmp_path, ON_DEVICE), *flags)
    assert status == 1 and "3 passed, 1 skipped" in output, output
    assert section(output, "Findings") == EXPECTED
    caught = [("lib/__init__.py:26", "mps-float64"), ("test_lib.py:19", "mixed-devices")]
    assert section(output, "Raises on a Mac, and the code expects that") == caught
    assert section(output, "Beyond the simulator, so not judged") == [("test_lib.py:24", "simulator")]
    assert "lib/__init__.py:22: Integer abs" in output
    for words in (
        "2 of 4 tests reached the device.",
        "aten.grid_sampler_2d raises RuntimeError on torch <2.14.",
        "https://github.com/kornia/kornia/pull/4354",
        "Instead: return early",
        "aten.linalg_eig raises NotImplementedError on torch 2.10 to",
    ):
        assert words in output


def test_those_lines_fail_without_the_guard(tmp_path):
    calls = ["precise(ones(3))", "eigenvalues(ones(1, 1))", "warp(ones(1, 1, 2, 2), 0)", "pool(ones(1, 1, 3, 3))"]
    tests = "".join(f"def test_{at}(): lib.{call}\n" for at, call in enumerate([*calls, "weigh(ones(3))"]))
    _, output = audit(make_project(tmp_path, ON_DEVICE.partition("def test_")[0] + tests), level="off")
    assert "5 failed" in output


def test_another_mac_and_values_that_show_a_fault(tmp_path):
    large = "def test_large(): lib.magnitude(torch.tensor([-2**24 - 1], device=DEVICE))\n"
    large += "def test_small(): torch.unique(ones(2).long(), return_inverse=True)\n"
    large += "def test_symmetric(): torch.conv2d(ones(1, 1, 2, 2), ones(1, 1, 2, 2).mT)\n"
    large += "def test_lopsided(): torch.conv2d(ones(1, 1, 2, 2), ones(1, 1, 2, 2).triu().mT)\n"
    _, output = audit(make_project(tmp_path, ON_DEVICE + large), mac="torch=2.12,chip=M1")
    assert "audit: torch 2.12.0, macOS 15.6, Apple M1 (simulated)" in output
    assert section(output, "Findings") == [
        *EXPECTED,
        ("lib/__init__.py:22", "mps-abs-integers"),
        ("test_lib.py:31", "mps-conv-strided-weight"),
    ]
    _, output = audit(tmp_path, mac="torch=2.14")
    assert {"empty", "mps-abs-integers"}.isdisjoint(rule for _, rule in section(output, "Findings"))


def test_calls_that_the_guard_cannot_serve_are_findings_too(tmp_path):
    calls = {
        "mixed-devices": "torch.zeros(2).add_(ones(2))",
        "numpy": "ones(2).numpy()",
        "mps-rank-limit": "ones(1).view([1] * 17).neg()",
        "missing-kernel": "ones(2, 2).to_sparse_csr()",
    }
    tests = "".join(f"def test_{at}(): {call}\n" for at, call in enumerate(calls.values()))
    tests += "def test_state(): torch.nn.GRU(2, 2).to(DEVICE)(ones(1, 2), torch.zeros(1, 2))"
    _, output = audit(make_project(tmp_path, ON_DEVICE.partition("def test_")[0] + tests))
    assert "5 failed" in output
    assert [rule for _, rule in section(output, "Findings")] == [*calls, "mixed-devices"]


def test_a_suite_for_the_cpu_fails_the_audit_until_mps_is_the_default(tmp_path):
    status, output = audit(make_project(tmp_path, ON_CPU), KEEP, UPDATE, mac="")
    assert status == 1 and "3 passed" in output and "no test reached the device" in output
    assert not (tmp_path / "known.toml").exists()
    _, output = audit(tmp_path, "--dispatchguard-default-device")
    assert "2 passed, 1 xfailed" in output and "3 of 3 tests reached" in output
    assert section(output, "Findings") == [("lib/__init__.py:10", "missing-kernel")]
    of_default = [("lib/__init__.py:31", "mps-float64"), ("test_lib.py:10", "default-device")]
    assert section(output, "Comes of the default device, and may be fine without it")[:2] == of_default


def test_strict_says_when_there_was_no_device(tmp_path):
    status, output = audit(make_project(tmp_path, ON_CPU), level="strict", mac="")
    assert status == 0 and "No test reached the device: this machine has no mps device" in output


def test_a_baseline_outlasts_moved_lines_and_partial_runs_but_not_a_new_line(tmp_path):
    known, library = make_project(tmp_path, ON_DEVICE) / "known.toml", tmp_path / "lib/__init__.py"
    assert audit(tmp_path, KEEP, UPDATE)[0] == 0
    assert known.read_text() == SAMPLE.read_text()
    library.write_text("\n\n" + LIBRARY.replace("x.double()", "x.double(  # reformatted\n    )"))
    assert audit(tmp_path, KEEP)[0] == 0
    again = "    return torch.linalg.eig(x)[0]\n"
    library.write_text(LIBRARY.replace(again, f"    torch.linalg.eig(x)\n{again}").replace(", 2.0, 3.0])", ", 2, 3])"))
    status, output = audit(tmp_path, KEEP)
    assert status == 1 and [place for place, _ in section(output, "New findings")] == [
        "lib/__init__.py:10",
        "lib/__init__.py:20",
    ]
    assert audit(tmp_path, KEEP, UPDATE, "-k", "fine")[0] == 0
    assert [key.function for key in baseline.load(SAMPLE) - baseline.load(known)] == ["weigh"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dispatchguard=audit", KEEP], "there is no baseline at"),
        (["--dispatchguard=audit", UPDATE], "needs --dispatchguard-baseline=FILE"),
        (["--dispatchguard=audit", "--dispatchguard-baseline=conftest.py", UPDATE], "conftest.py is damaged"),
        (["--dispatchguard", KEEP], "--dispatchguard-baseline needs --dispatchguard=audit"),
    ],
)
def test_a_bad_request_is_one_usage_error(pytester, device, flags, words):
    text = pytester.makeconftest("# mine\nimport os").read_text()
    result = pytester.runpytest_inprocess(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and words in result.stderr.str()
    assert (pytester.path / "conftest.py").read_text() == text


def test_a_real_device_is_audited_too(tmp_path, stand_in):
    again = "def test_one(): ones(2) + 1\ndef test_same_again(): ones(2) + 1\n"
    _, output = audit(make_project(tmp_path, ON_DEVICE + again), mac="", STANDIN_MPS="abort-unless-elementwise")
    assert "simulated" not in output and "4 of 6 tests reached" in output
    assert {*EXPECTED[:3], EXPECTED[5]} <= set(section(output, "Findings"))


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("lib/", "lib\\\\")])
def test_the_first_format_opens_as_people_save_it(tmp_path, save):
    (tmp_path / "known.toml").write_bytes(save(SAMPLE.read_text()).encode())
    known = baseline.load(tmp_path / "known.toml")
    assert known.total() == 6
    assert known[Key("lib/__init__.py", "precise", "wide = x.double()", "mps-float64", "")] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is damaged"),
        ("version = 1\n<<<<<<< HEAD\n", "is damaged"),
        ('version = 1\n[[finding]]\nfile = "a.py"', "is damaged"),
        ("version = 2\nnew = 1", "upgrade dispatchguard"),
    ],
)
def test_a_damaged_or_newer_baseline_is_refused(tmp_path, text, words):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(GuardError, match=words):
        baseline.load(tmp_path / "known.toml")


def test_code_stays_text_in_a_baseline(tmp_path):
    known = Counter({Key("é/a.py", "<lambda>", 'f("""\\n[[finding]]\x1b""", \'#\')', "empty", "aten.mm"): 2})
    baseline.save(known, tmp_path / "known.toml")
    assert baseline.load(tmp_path / "known.toml") == known


@pytest.mark.parametrize(
    ("handler", "is_caught"),
    [
        ("except (OSError, RuntimeError): pass", True),
        ("except: pass", True),
        ("except TypeError: pass", False),
        ("except RuntimeError as error: raise ValueError from error", False),
        ("except RuntimeError as error:\n if 'out of memory' not in str(error): raise", False),
        ("except RuntimeError as error:\n if 'MPS' not in str(error): raise", True),
        ("except RuntimeError as error:\n if 'MPS' in str(error): return\n raise", True),
        ("except RuntimeError as error:\n if 'out of memory' in str(error): return\n raise", False),
        ("finally: pass", False),
    ],
)
def test_which_handlers_expect_a_macs_error(tmp_path, handler, is_caught):
    (tmp_path / "lib.py").write_text(f"try: work()\n{handler}\n")
    project, error = Project(tmp_path, ["test_*.py"]), NotImplementedError()
    assert bool(project.catcher_of(error, [Line(str(tmp_path / "lib.py"), 1, "f")])) == is_caught
    assert not project.catcher_of(error, [Line(str(tmp_path / "lib.py"), 2, "f")])


@pytest.mark.parametrize(
    ("text", "function", "is_caught"),
    [
        ("pass\nself.assertRaises(TypeError, work)", "f", True),
        ("pass\ninfo = pytest.raises(TypeError, work)", "f", True),
        ("pass\nself.assertRaises(KeyError, work, TypeError)", "f", False),
        ("with self.assertRaisesRegex(TypeError, 'float64'):\n work()", "f", True),
        ("with self.assertRaisesRegex(TypeError, 'other'):\n work()", "f", False),
        ("try:\n later = (work() for _ in x)\nexcept TypeError: pass", "f.<locals>.<genexpr>", False),
        ("try:\n later = lambda: work()\nexcept TypeError: pass", "<lambda>", False),
        ("try:\n def later(): work()\nexcept Exception: pass", "later", False),
    ],
)
def test_only_code_that_is_running_can_expect_an_error(tmp_path, text, function, is_caught):
    (tmp_path / "lib.py").write_text(text)
    stack = [Line(str(tmp_path / "lib.py"), 2, function)]
    assert bool(Project(tmp_path, []).catcher_of(TypeError("no float64"), stack)) == is_caught


def test_a_test_can_expect_an_error_through_its_helpers(tmp_path):
    (path := tmp_path / "test_it.py").write_text("def helper(): work()\nwith pytest.raises(TypeError):\n helper()")
    stack = [Line(str(path), 1, "helper"), Line(str(path), 3, "<module>")]
    assert Project(tmp_path, ["test_*.py"]).catcher_of(TypeError(), stack) == stack[1]


def test_a_test_that_is_known_to_fail_on_a_mac_does_not_fail_by_passing(tmp_path):
    tests = """import unittest
@pytest.mark.xfail(strict=True)
def test_known(): lib.precise(ones(3))
@pytest.mark.xfail(strict=True)
def test_mended(): ones(3)
class Known(unittest.TestCase):
    @unittest.expectedFailure
    def test_known(self): lib.precise(ones(3))
"""
    _, output = audit(make_project(tmp_path, ON_DEVICE.partition("def test_")[0] + tests))
    assert "1 failed, 2 xfailed" in output and "FAILED test_lib.py::test_mended" in output


def test_workers_and_numpy_under_the_default_device(tmp_path):
    tests = """import numpy, torch
def load(data): return list(torch.utils.data.DataLoader(data, num_workers=1, timeout=30))
def test_made_in_the_worker(): assert load([7])[0].item() == 7
def test_on_the_device(): load(torch.ones(1, 2))
def test_numpy(): numpy.testing.assert_allclose(torch.ones(1), [1])
"""
    status, output = audit(make_project(tmp_path, tests), "--dispatchguard-default-device")
    assert status == 0 and "1 passed, 2 xfailed" in output, output
    assert "test_lib.py:5: can't convert" in output


@pytest.mark.parametrize(
    ("more", "flags"), [("pytest.exit('', 0)", []), ("lib.precise(ones(3))", ["--ignore=test_z.py"])]
)
def test_an_update_keeps_what_the_tests_that_did_not_run_may_meet(tmp_path, more, flags):
    head = ON_DEVICE.partition("def test_")[0]
    make_project(tmp_path, f"{head}def test_one(): ones(1)")
    (tmp_path / "test_z.py").write_text(f"{head}def test_more(): {more}")
    (tmp_path / "known.toml").write_text(SAMPLE.read_text())
    assert "Wrote 6 findings" in audit(tmp_path, KEEP, UPDATE, *flags)[1]


def test_an_installed_library_is_named_and_not_its_test(tmp_path):
    paths = "/v/site-packages/other/ops.py", "/v/site-packages/mine/inner.py", "/v/site-packages/mine/api.py"
    stack = [Line(path, 1, "f") for path in (*paths, str(tmp_path / "tests/helpers.py"))]
    project = Project(tmp_path, ["test_*.py"])
    assert project.location_of(project.own_line(stack)) == "mine/inner.py:1"


def test_the_outcomes_name_rules_that_exist():
    named = {key.split()[0] for keys in outcomes.DATA.values() for key in keys}
    assert named - {entry.id for entry in (*BUILT_IN, *load("mps").pack.entries())} == {"mixed-devices", "numpy"}


def test_fallbacks_in_an_audit_copy_nothing_and_give_the_cpus_answer(tmp_path):
    tests = """
def work(device):
    x = torch.arange(6.0, dtype=torch.float64, device=device).view(2, 3)
    x[:, 1].mul_(0.1)
    grown = torch.cat([x, x.exp()], out=x.new_empty(1).resize_(0))
    return [(grown @ grown.T + 1).tolist() for _ in range(3)]

def test_it(dispatch_guard):
    assert work(DEVICE) == work("cpu")
    [event] = [event for event in dispatch_guard.report.events if event.op.startswith("aten.mul_")]
    assert (event.bytes_moved == 0) == hasattr(torch.mps, "_host_alias_storage")
"""
    _, output = audit(make_project(tmp_path, ON_DEVICE.partition("def test_")[0] + tests))
    assert "1 passed" in output, output
