"""`dispatchguard probe`, against faults that are planted in the device."""

import os
import signal
import subprocess
import sys
import time
import tomllib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import assert_like_cpu, run_command, sample

from dispatchguard import cli
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.rules.loading import load
from dispatchguard.policy.rules.schema import Example, Rule
from dispatchguard.policy.target import backend_named, local_target
from dispatchguard.probe import recheck_rules
from dispatchguard.probe.pool import Crash, Done, Pool

pytest.importorskip("expecttest")

FAULTS = {"cumsum": "wrong", "tanh": "abort", "mm": "raise", "sigmoid_backward": "wrong"}


def planted(folder, ledger, faults, extra=""):
    """The environment in which every Python process has these faults."""
    lines = [f"device.break_op({op!r}, torch.float32, {how!r})" for op, how in faults.items()]
    code = ["import torch", f"import {ledger.__name__} as device", *lines, extra]
    (folder / "sitecustomize.py").write_text("\n".join(code))
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def arguments(output, ops, dtypes="float32"):
    return (
        "probe",
        "--simulate",
        "--workers",
        "1",
        "--samples",
        "8",
        "--output",
        str(output),
        "--ops",
        ops,
        "--dtypes",
        dtypes,
    )


def rules_in(path):
    return {rule["id"]: rule for rule in tomllib.loads(path.read_text()).get("rule", ())}


@pytest.fixture(scope="module")
def probed(tmp_path_factory, ledger):
    folder = tmp_path_factory.mktemp("probe")
    (path := folder / "found.toml").write_text("mine")
    command = arguments(path, "cumsum,aten.tanh,matmul,sigmoid,sin", "float32,half")
    done = run_command(*command, **planted(folder, ledger, FAULTS), DISPATCHGUARD="1")
    assert done.returncode == 0, done.stderr
    return path, done


def test_each_fault_is_laid_on_its_own_op_and_dtype(probed):
    rules = rules_in(probed[0])
    assert rules.pop("probe-empty-aborts")["operand"] == {"elements": 0}  # the device's own, not a planted one
    assert {name: rule["ops"] for name, rule in rules.items()} == {
        "probe-cumsum-wrong": ["aten.cumsum", "aten.cumsum_"],
        "probe-mm-refuses": ["aten.mm"],
        "probe-sigmoid-backward-wrong": ["aten.sigmoid_backward"],
        "probe-tanh-aborts": ["aten.tanh", "aten.tanh_"],
    }
    for rule in rules.values():
        assert rule["dtypes"] == ["float32"]
        assert rule.keys() >= {"torch", "macos", "chips"}
        assert not rule.keys() & {"when", "operand"}


def test_written_pack_neutralises_the_faults(probed, protect, device, ledger):
    def compute(device):
        x = sample(5, 5, device=device).requires_grad_()
        y = (x @ x).tanh().cumsum(0).sigmoid()
        return y, *torch.autograd.grad(y.sum(), x)

    try:
        for op, how in FAULTS.items():
            ledger.break_op(op, torch.float32, how)
        with protect(rules=[probed[0]]) as guard:
            assert_like_cpu(compute, device)
    finally:
        for op in FAULTS:
            ledger.break_op(op, torch.float32, "")
    assert {event.rule for event in guard.report.events} == rules_in(probed[0]).keys() - {"probe-empty-aborts"}


def test_summary_names_shipped_rules_and_keeps_the_old_file(probed):
    path, done = probed
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines() if line.startswith("Shipped"))
    named = {name for ids in lines.values() for name in ids.split(", ")}
    assert named <= {rule.id for rule in load("mps").pack.rule}
    here = policy_for(local_target(backend_named("mps")))
    assert named >= {rule.id for rule in here.rules if "aten.mm" in rule.ops}
    assert path.with_suffix(".toml.bak").read_text() == "mine"
    assert "dispatchguard: probed" in done.stderr


@pytest.mark.parametrize(
    ("fault", "tensor", "state"),
    [
        ("wrong", "float32[6]", recheck_rules.REPRODUCES),
        ("raise", "float32[6]", recheck_rules.REPRODUCES),
        ("", "float32[6]", recheck_rules.GONE),
        ("wrong", "float32[2] strides=4294967296", recheck_rules.TOO_LARGE),
    ],
)
def test_shipped_rule_is_judged_by_its_example(device, ledger, fault, tensor, state):
    example = Example(op="aten.cumsum", args={"self": tensor, "dim": 0})
    rule, sent = Rule(id="a", reason="b", ops=["aten.cumsum"], action="cpu", example=example), []
    ledger.break_op("cumsum", torch.float32, fault)
    try:
        recheck_rules.RuleTask(device, rule)(SimpleNamespace(send=sent.append, announce=lambda checkpoint: None))
    finally:
        ledger.break_op("cumsum", torch.float32, "")
    assert sent == [state]


def test_interrupt_keeps_the_findings(tmp_path, ledger):
    path = tmp_path / "found.toml"
    command = [sys.executable, "-m", "dispatchguard", *arguments(path, "cumsum,nn.functional")]
    environment = os.environ | planted(tmp_path, ledger, {"cumsum": "wrong"})
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert "Interrupted" in process.communicate()[0]
    assert process.returncode == 130
    assert "probe-cumsum-wrong" in rules_in(path)
    assert "Stopped after" in load(path).pack.description


def misbehave(how, channel):
    channel.announce(how)
    if how == "aborts":
        print("last words", flush=True)
        os.abort()
    if how == "hangs":
        signal.pause()
    channel.send("fine")


def test_pool_outlives_an_abort_and_a_hang():
    with Pool(int, size=1, timeout=2, may_fork=True) as pool:
        pool.tasks.extend(partial(misbehave, how) for how in ("aborts", "hangs", "works"))
        messages = [message for _, message in pool.results()]
    assert messages == [Crash("aborts", "aborts", "last words"), Crash("hangs", "hangs", ""), "fine", Done()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ops", "cumsun"], "did you mean 'cumsum'"),
        (["--dtypes", "flaot32"], "did you mean 'float32'"),
        (["--dtypes", "float64"], "cannot compute in float64"),
        (["--device", "tpu"], "cannot guard device 'tpu'"),
        (["--output", "no/such/folder.toml"], "cannot write"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(options, message, tmp_path, capsys, device):
    (path := tmp_path / "found.toml").write_text("mine")
    assert cli.main(["probe", "--simulate", "--workers", "1", "--output", str(path), *options]) == 2
    assert message in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the device")
def test_simulator_is_used_only_when_asked_for(tmp_path):
    done = run_command("probe", "--output", tmp_path / "found.toml", STANDIN_MPS="")
    assert (done.returncode, "try --simulate" in done.stderr) == (2, True)


@pytest.mark.slow
def test_full_probe_of_a_healthy_device_finds_no_wrong_answer(tmp_path):
    done = run_command("probe", "--simulate", "--dtypes", "float32", "--output", tmp_path / "found.toml")
    assert done.returncode == 0, done.stderr
    rules = rules_in(tmp_path / "found.toml")
    assert len(rules["probe-empty-aborts"]["ops"]) > 100
    assert [name for name in rules if "wrong" in name] == []
