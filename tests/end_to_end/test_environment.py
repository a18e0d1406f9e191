"""`DISPATCHGUARD=1 python app.py` needs no import and no edit."""

import json
import sys
import textwrap

import pytest
import torch
from support import counts, run, run_on_device, run_python, sample

from dispatchguard import GuardError, guard, settings

# Only a machine with no device needs the second line.
APP = """
import torch
if not torch.backends.mps.is_available(): import dispatchguard.simulator; dispatchguard.simulator.install()
def job(): return torch.ones(0, device="mps").sum().item()
"""


def app(tmp_path, body):
    (tmp_path / "app.py").write_text(APP + textwrap.dedent(body))
    return tmp_path / "app.py"


def reports(folder):
    return {path.name: json.loads(path.read_text())["events"] for path in sorted(folder.glob("*.json"))}


@pytest.mark.parametrize(
    ("value", "level"),
    [("", "off"), ("0", "off"), ("No", "off"), ("OFF", "off"), ("1", "on"), (" True ", "on"), ("STRICT", "strict")],
)
def test_spellings(value, level):
    assert settings.parse_level(value) == level


def test_arguments_win_over_the_environment(device, monkeypatch, rule_file):
    packs = [rule_file(f'ops = ["{op}"]', 'action = "cpu"', id=op) for op in ("sin", "cos")]
    monkeypatch.setenv("DISPATCHGUARD", "strict")
    monkeypatch.setenv("DISPATCHGUARD_RULES", f"{packs[0]}, {packs[1]}")
    monkeypatch.setenv("DISPATCHGUARD_IGNORE", "cos")
    vector = sample(2, device=device)
    with guard(), pytest.raises(GuardError, match="strict"):
        vector.sin()
    for options, expected in (({}, {"sin": 1}), ({"ignore": ()}, {"sin": 1, "cos": 1})):
        with guard(strict=False, **options) as active:
            vector.sin().cos()
        assert counts(active) == expected


@pytest.mark.parametrize("value", ["", "0"])
def test_off_imports_none_of_the_engine(value):
    child = run_python(
        "import sys, torch; print(*(m for m in sys.modules if 'dispatchguard' in m))",
        DISPATCHGUARD=value,
        DISPATCHGUARD_SIMULATE=value,
    )
    assert set(child.stdout.split()) <= {f"dispatchguard{m}" for m in ("", ".autoload", ".settings", ".errors")}
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("first", ["torch", "dispatchguard", "dispatchguard.policy.ops.call"])
def test_either_import_order(first):
    child = run_python(f"import {first}" + APP + "print(job())", DISPATCHGUARD=1)
    assert (child.stdout, child.stderr) == ("0.0\n", "")


def test_with_torchs_own_start_up_hook_switched_off():
    code = "import sys, torch; print('dispatchguard.guards' in sys.modules)"
    child = run_python(code, DISPATCHGUARD=1, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert child.stdout == "True\n", child.stderr


def test_without_the_device_it_does_nothing():
    child = run_python("import torch; print(torch.ones(0).sum().item())", DISPATCHGUARD="strict", STANDIN_MPS="")
    assert (child.stdout, child.stderr) == ("0.0\n", "")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"DISPATCHGUARD": "stirct"}, "DISPATCHGUARD='stirct' is not understood"),
        ({"DISPATCHGUARD": 1, "DISPATCHGUARD_RULES": "gone.toml"}, "gone.toml: cannot read"),
        ({"DISPATCHGUARD": 1, "DISPATCHGUARD_REPORT": "no/such/folder.json"}, "cannot write"),
    ],
)
def test_a_bad_setting_stops_the_program_with_one_message(variables, expected):
    child = run_python("import torch; print('ran')", **variables)
    assert (child.returncode, child.stdout, child.stderr.count("\n")) == (1, "", 1)
    assert expected in child.stderr


def test_the_report_is_written_after_an_exception_and_a_change_of_directory(tmp_path):
    script = app(tmp_path, "import os; job(); os.chdir('/'); raise ValueError")
    child = run(sys.executable, script, cwd=tmp_path, DISPATCHGUARD=1, DISPATCHGUARD_REPORT="out.json")
    assert child.returncode == 1
    assert {event["location"] for event in reports(tmp_path)["out.json"]} == {"app.py:4"}
    assert {path.name for path in tmp_path.iterdir()} == {"app.py", "out.json"}


def test_a_full_disk_loses_neither_the_old_report_nor_the_new(tmp_path):
    (tmp_path / "out.json").write_text("old")
    child = run_on_device(
        """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        with dispatchguard.guard():
            torch.ones(0, device="mps").sum()
        """,
        cwd=tmp_path,
        DISPATCHGUARD_REPORT="out.json",
        PYTHONDONTWRITEBYTECODE=1,  # a .pyc that the limit cuts short would break later runs
    )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.json", "old")]
    assert "cannot write" in child.stderr
    assert "aten.sum" in child.stderr


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_data_loader_workers_are_guarded_and_report_apart(tmp_path, device, start):
    if start == "fork" and sys.platform == "darwin":
        pytest.skip("Metal does not survive a fork")
    script = app(
        tmp_path,
        f"""
        class Jobs(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return job()
        if __name__ == "__main__":
            job()
            loader = torch.utils.data.DataLoader(Jobs(), num_workers=1, multiprocessing_context="{start}")
            print([batch.item() for batch in loader])
        """,
    )
    child = run(sys.executable, script, cwd=tmp_path, DISPATCHGUARD=1, DISPATCHGUARD_REPORT="out.json")
    assert child.stdout == "[0.0, 0.0]\n", child.stderr
    totals = {name[:7]: events[-1]["count"] for name, events in reports(tmp_path).items()}
    assert totals == {"out.jso": 1, "out.pid": 2}


def test_two_ranks_under_torchrun(tmp_path):
    if not torch.distributed.is_gloo_available():
        pytest.skip("this torch has no gloo")
    script = app(
        tmp_path,
        """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(dist.get_rank() + 1):
            job()
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total.item() == 2
        try:
            dist.broadcast(torch.ones(1, device="mps"), 0)
        except RuntimeError:
            pass
        else:
            raise SystemExit("a collective was routed")
        dist.destroy_process_group()
        """,
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    child = run(*launcher, "--nproc-per-node=2", script, cwd=tmp_path, DISPATCHGUARD=1, DISPATCHGUARD_REPORT="out.json")
    assert child.returncode == 0, child.stderr
    found = reports(tmp_path)
    assert [found[f"out.rank{rank}.json"][-1]["count"] for rank in (0, 1)] == [1, 2]
