"""A trusted op loses its hook once the program has settled, and gets it back when that matters."""

import sys
import threading

import pytest
import torch
from support import assert_like_cpu, run_on_device, sample

import dispatchguard
from dispatchguard._torch import registration
from dispatchguard.backend import BACKENDS
from dispatchguard.intercept import threads
from dispatchguard.intercept.hooks import call_sites, quiet
from dispatchguard.intercept.hooks.demand import Demand, Level, plan
from dispatchguard.intercept.hooks.table import table_for
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.target import Target


@pytest.fixture
def table(device, no_live_tensors, monkeypatch):
    """Of a program that settles after a few calls."""
    monkeypatch.setattr(quiet, "QUIET_CALLS", 10)
    monkeypatch.setattr(threads, "has_others", lambda: False)  # an earlier test may have left one
    monkeypatch.setattr(call_sites, "_monitoring", None)  # as before Python 3.12; test_call_sites.py has the rest
    yield table_for(BACKENDS[device].dispatch_key)
    dispatchguard.disable()


def settle(table, *steps):
    for _ in range(30):
        for step in steps:
            step()
    return table.demand


def is_hooked(demand, name):
    return plan(demand, name).level is not Level.NONE


def demand_for(release, **facts):
    """The CPU's key stands in for the device's, since it has a kernel for all these ops."""
    policy = policy_for(Target("mps", frozenset({"mps"}), torch=release))
    every = frozenset({"aten::tanh", "aten::mul.Tensor", "aten::mm", "aten::sum.dim_IntList"})
    return Demand("CPU", policy, trusts=True, quiet=every)._replace(**facts)


@pytest.mark.parametrize(
    ("demand", "name", "level"),
    [
        (demand_for("2.16.0"), "aten::tanh", Level.NONE),
        (demand_for("2.16.0"), "aten::mul.Tensor", Level.NONE),
        (demand_for("2.13.0"), "aten::mul.Tensor", Level.LIGHT),
        (demand_for("2.11.0"), "aten::mul.Tensor", Level.FULL),
        (demand_for("2.16.0"), "aten::sum.dim_IntList", Level.LIGHT),
        (demand_for("2.16.0"), "aten::mm", Level.FULL),
        (demand_for("2.16.0"), "aten::empty_strided", Level.FULL),
        (demand_for("2.16.0"), "aten::_to_copy", Level.SHORTCUT),
        (demand_for("2.16.0", sees_calls=True), "aten::empty_strided", Level.NONE),
        (demand_for("2.16.0", sees_calls=True), "aten::sum.dim_IntList", Level.NONE),
        (demand_for("2.13.0", sees_calls=True), "aten::sum.dim_IntList", Level.FULL),
        (demand_for("2.13.0", sees_calls=True), "aten::mul.Tensor", Level.LIGHT),
        (demand_for("2.16.0", sees_calls=True, has_threads=True), "aten::empty_strided", Level.FULL),
        (demand_for("2.16.0"), "aten::view", Level.NONE),
        (demand_for("2.16.0", quiet=frozenset()), "aten::tanh", Level.FULL),
        (demand_for("2.16.0", trusts=False), "aten::tanh", Level.FULL),
        (demand_for("2.16.0", has_threads=True), "aten::tanh", Level.FULL),
        (demand_for("2.16.0", tracked=demand_for("2.16.0").policies), "aten::tanh", Level.FULL),
        (demand_for("2.16.0"), "aten::resize_", Level.NONE),
        (demand_for("2.16.0", has_threads=True), "aten::resize_", Level.FULL),
        (Demand("CPU"), "aten::mm", Level.NONE),
        (Demand("CPU", awaits_first_use=True), "aten::mm", Level.NONE),
        (Demand("CPU", awaits_first_use=True), "aten::empty_strided", Level.FULL),
    ],
)
def test_the_plan(demand, name, level):
    assert plan(demand, name).level is level


def test_a_trusted_op_gets_its_hook_back_when_the_program_moves_on(table, device, breaks):
    breaks("tanh", how="wrong if strided")
    x = sample(3, 4, device=device)
    dispatchguard.enable()
    assert not is_hooked(settle(table, x.tanh), "aten::tanh")
    x.cumsum(0)
    settle(table, lambda: torch.testing.assert_close(x.T.tanh().cpu(), x.cpu().T.tanh()), x.tanh)


AFTER_SETTLING = {
    "a CPU scalar": lambda x: x.long() * torch.tensor([0.1, 0.3], dtype=torch.float64)[1],
    "a dtype": lambda x: x.sum(0, dtype=torch.float64),
    "a generator": lambda x: x.clone().bernoulli_(0.5, generator=torch.Generator().manual_seed(0)),
    "float64": lambda x: x.double() * x.double(),
    "a new signature elsewhere": lambda x: (x.cumsum(0), x.T * x.T),
}


@pytest.mark.parametrize("name", AFTER_SETTLING)
def test_a_light_hook_still_meets(table, device, breaks, tmp_path, name):
    (pack := tmp_path / "mine.toml").write_text(
        '[[trust]]\nid = "mine"\nreason = "x"\nops = ["sum", "bernoulli_"]\n'
        '[[rule]]\nid = "scalars"\nreason = "x"\nops = ["mul"]\noperand = { on_cpu = true }\naction = "cpu"\n'
    )
    breaks("mul", how="wrong if strided")
    x = sample(3, 4, device=device) * 9
    dispatchguard.enable(rules=[pack], ignore=["mps-unsigned-arithmetic"])  # before torch 2.12 it keeps `mul` hooked
    demand = settle(table, lambda: (x * x, x.long() * x.long(), x.sum(0), x.clone().bernoulli_(0.5)))
    assert {plan(demand, op).level for op in ("aten::mul.Tensor", "aten::sum.dim_IntList")} == {Level.LIGHT}
    assert_like_cpu(lambda d: AFTER_SETTLING[name](x.to(d)), device)


def test_a_warm_cache_takes_no_hook_off_sooner(tmp_path):
    code = """
        from dispatchguard.intercept.hooks.table import all_tables
        dispatchguard.enable()
        x, history = torch.ones(2).to("mps"), []
        def look(*results):
            names = {name for table in all_tables() for name in table.hooked_names()}
            history.append(" ".join(op for op in ("tanh", "cos", "sin") if f"aten::{op}" not in names))
        look(x.cos()), look((x - x).sin()), look((x - x).sin())
        for step in range(2500):
            look(x.tanh(), x.cumsum(0) if step == 1200 else None)
        print([(at, now) for at, now in enumerate(history) if now != history[at - 1] or not at])
    """
    first, second = (run_on_device(code, DISPATCHGUARD_CACHE=tmp_path) for _ in range(2))
    changes = [eval(run.stdout) for run in (first, second)]
    assert [names for _, names in changes[0]] == [names for _, names in changes[1]] == ["", "tanh", "", "tanh"]
    assert all(cold <= warm for (cold, _), (warm, _) in zip(*changes, strict=True))


def test_hooks_that_come_and_go_are_freed(table, device):
    x = sample(3, device=device)
    dispatchguard.enable()
    for _ in range(50):
        assert not is_hooked(settle(table, x.tanh, x.neg), "aten::tanh")
        (thread := threading.Thread(target=int)).start()
        thread.join()
        assert "aten::tanh" in table.hooked_names()
    assert len(registration._removed) < 10


@pytest.mark.parametrize("change", ["enable", "wake", "disable"])
def test_ctrl_c_at_any_moment_leaves_the_hooks_whole(table, device, key_state, change):
    x = sample(3, device=device)
    engine = dispatchguard.guard().engine()
    start, act = {
        "enable": (lambda: table.set_engine(None), lambda: table.set_engine(engine)),
        "wake": (lambda: (table.set_engine(engine), settle(table, x.tanh)), table.note_thread),
        "disable": (lambda: table.set_engine(engine), lambda: table.set_engine(None)),
    }[change]
    start(), act(), start()
    whole = [key_state(), act() or key_state()]
    assert whole[0] != whole[1]

    def interrupted_at(place):
        """Stops the change at the first call from a line that has not been tried."""

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("table.py", "registry.py", "registration.py", "patching.py")):
                return None
            if event == "call" and (line := (frame.f_back.f_code, frame.f_back.f_lineno)) not in place:
                place.add(line)
                raise KeyboardInterrupt
            return None

        sys.settrace(trace)
        try:
            act()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    tried = set()
    while True:
        start()
        if not interrupted_at(tried):
            break
        assert key_state() in whole
        act()
        assert key_state() == whole[1]
    assert len(tried) > 8
    table.set_engine(None)


@pytest.fixture
def key_state(table):
    def state():
        kernels = frozenset(torch._C._dispatch_get_registrations_for_dispatch_key(table.key))
        return kernels, frozenset(table.hooked_names()), hasattr(vars(threading.Thread)["start"], "__wrapped__")

    return state


def test_a_new_shape_after_steady_ones_brings_the_hooks_back(table, device):
    x = sample(8, 4, device=device)
    dispatchguard.enable()
    assert not is_hooked(settle(table, lambda: x.cumsum(0).tanh()), "aten::tanh")
    x[:7].cumsum(0)
    assert is_hooked(table.demand, "aten::tanh")


def test_a_fault_that_a_block_finds_brings_the_hook_back(table, device, breaks):
    x = sample(8, 4, device=device)
    dispatchguard.enable()
    assert not is_hooked(settle(table, x.tanh), "aten::tanh")
    breaks("tanh", how="wrong if strided")
    with dispatchguard.guard():
        x.T.tanh()
    assert is_hooked(settle(table, x.tanh), "aten::tanh")
