"""Which devices can be guarded, and what a torch release or a Mac that tells little is given."""

import platform
import sys

import pytest
import torch
from support import run_command, run_on_device

import dispatchguard
from dispatchguard._torch.operators import all_operator_names, find_operator, is_defined
from dispatchguard.policy import target
from dispatchguard.policy.ops.roles import Role, role_of
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.target import NEWEST_TORCH, Target, backend_named
from dispatchguard.simulator import releases


def policy_on(release, *rules):
    return policy_for(Target("mps", frozenset({"mps"}), torch=release), rules)


@pytest.mark.parametrize(("device", "key"), [("cuda:1", "CUDA"), (" XPU", "XPU"), (torch.device("mtia"), "MTIA")])
def test_any_accelerator_that_torch_knows_can_be_named(device, key):
    assert backend_named(device).dispatch_key == key


@pytest.mark.parametrize("device", ["cpu", "meta", "", "no such thing", "nn"])
def test_nothing_else_can(device):
    with pytest.raises(dispatchguard.GuardError, match=r"cannot guard device .*cuda"):
        dispatchguard.guard(device)


def test_a_device_needs_no_pack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "xpu").write_text("not a pack")
    policy = policy_for(Target("xpu", frozenset({"xpu"})), ignore=["empty"])
    assert (policy.packs, policy.guards_empty, policy.guards_missing) == ((), False, True)


def test_every_structured_op_knows_its_out_form():
    ops = [find_operator(name) for name in all_operator_names() if name.startswith("aten::") and is_defined(name)]
    structured = [op for op in ops if op.is_structured]
    assert len(structured) > 300
    assert [op for op in structured if op.out_form is None] == []


def test_an_op_that_is_served_through_its_out_kernel_is_not_missing():
    forms = [find_operator(name) for name in ("aten::tril", "aten::tril_")]
    assert [role_of(op, "IPU") for op in forms] == [Role.MISSING] * 2
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tril.out", lambda *args, out: out, "IPU")
        assert [role_of(op, "IPU") for op in forms] == [Role.KERNEL] * 2


@pytest.mark.parametrize("told", ["", "10.16", "16.0", "unknown"])
def test_torch_is_asked_where_python_does_not_know_the_macos(monkeypatch, told):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: version <= (15, 2))
    monkeypatch.setattr(platform, "mac_ver", lambda: (told, ("", "", ""), ""))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert target._macos_version() == "15.2"
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.1.1", ("", "", ""), ""))
    assert target._macos_version() == "26.1.1"


def test_the_newest_known_release_is_the_newest_recorded():
    assert "{}.{}".format(*max(releases.recorded())) == NEWEST_TORCH


@pytest.mark.parametrize("release", ["2.99.0", "3.0.0", "2.99.0.dev20300101"])
def test_an_unknown_release_gets_no_shipped_trust(release, tmp_path):
    (own := tmp_path / "own.toml").write_text('[[trust]]\nid = "mine"\nops = ["aten.sin"]\nreason = "Read."\n')
    assert policy_on(release).trusted_keys == set()
    assert policy_on(release, own).trusted_keys == {"aten.sin"}
    assert f"newer than {NEWEST_TORCH}" in policy_on(release).caveat


def test_a_nightly_is_trusted_as_the_release_before_it():
    nightly, before, own = (policy_on(release) for release in ("2.15.0.dev20260801", "2.14.1", "2.15.0"))
    assert nightly.trusted_keys == before.trusted_keys < own.trusted_keys
    assert "may predate" in nightly.caveat
    assert before.caveat is own.caveat is policy_on(f"{NEWEST_TORCH}.3").caveat is None


def test_the_guard_and_doctor_say_so_once():
    child = run_on_device("""
        from dispatchguard import cli
        from dispatchguard.policy import target
        target.NEWEST_TORCH = "2.9"
        with dispatchguard.guard(), dispatchguard.guard(strict=True):
            cli.main(["doctor"])
    """)
    assert [text.count("is newer than 2.9") for text in (child.stdout, child.stderr)] == [1, 1], child.stderr


def test_a_package_that_cannot_be_imported_is_named():
    child = run_command("rules", "--import", "no_such_backend")
    assert (child.returncode, "Traceback" in child.stderr) == (2, False)
    assert "cannot import 'no_such_backend'" in child.stderr
