"""From Python 3.12 allocations lose their hooks too. Every way to make a float64 tensor must still work then."""

import operator
import sys
from contextlib import nullcontext
from functools import partial

import numpy
import pytest
import torch
from support import run_on_device, sample
from torch.utils.checkpoint import checkpoint

import dispatchguard
from dispatchguard.backend import BACKENDS
from dispatchguard.intercept import threads
from dispatchguard.intercept.hooks import call_sites, quiet, settling
from dispatchguard.intercept.hooks.table import table_for

needs_monitoring = pytest.mark.skipif(not call_sites.is_available(), reason="needs sys.monitoring")
aten = torch.ops.aten


@pytest.fixture
def table(device, no_live_tensors, monkeypatch, tmp_path):
    """Of a program that settles after a few calls, with reductions and arithmetic trusted as on the newest torch."""
    monkeypatch.setattr(quiet, "QUIET_CALLS", 20)
    monkeypatch.setattr(threads, "has_others", lambda: False)  # an earlier test may have left one
    (pack := tmp_path / "trust.toml").write_text('[[trust]]\nid = "sums"\nreason = "Because."\nops = ["sum", "mean"]')
    dispatchguard.enable(rules=[pack], ignore=["mps-cpu-scalar-offset", "mps-unsigned-arithmetic"])
    yield table_for(BACKENDS[device].dispatch_key)
    dispatchguard.disable()


def run(table, x, calls):
    """Warms up before each call, all from one line. Returns the last result, and whether the hooks were out for it."""
    for call, argument in calls:
        for _ in range(60):
            x.tanh(), x.sum(0), x.mean(0), x * x
            were_out = table.demand.sees_calls
        result = call(argument)
    return result, were_out


def scripted(x: torch.Tensor, dtype: torch.dtype):
    return torch.zeros_like(x, dtype=dtype)


def apply(function, *args, **kwargs):
    return function(*args, **kwargs)


WAYS = {
    "empty": lambda x, dtype: torch.empty(3, dtype=dtype, device=x.device).fill_(1),
    "empty_strided": lambda x, dtype: torch.empty_strided((3,), (1,), dtype=dtype, device=x.device).fill_(1),
    "zeros": lambda x, dtype: torch.zeros(3, dtype=dtype, device=x.device),
    "arange": lambda x, dtype: torch.arange(3, dtype=dtype, device=x.device),
    "tensor": lambda x, dtype: torch.tensor([0.1], dtype=dtype, device=x.device),
    "as_tensor": lambda x, dtype: torch.as_tensor(numpy.ones(2, str(dtype)[6:]), device=x.device),
    "ones_like": lambda x, dtype: torch.ones_like(x, dtype=dtype),
    "like a CPU tensor": lambda x, dtype: torch.ones_like(torch.ones(2).to(dtype), device=x.device),
    "new_full": lambda x, dtype: x.new_full((2,), 0.1, dtype=dtype),
    "new_empty": lambda x, dtype: x.new_empty(2, dtype=dtype).zero_(),
    "to": lambda x, dtype: x.to(dtype),
    "to, transposed": lambda x, dtype: x.T.to(dtype),
    "type": lambda x, dtype: x.type(dtype),
    "upload": lambda x, dtype: torch.ones(2).to(dtype).to(x.device),
    "sparse": lambda x, dtype: torch.eye(2).to(dtype).to_sparse().to(x.device).to_dense(),
    "view": lambda x, dtype: x.view(dtype),
    "sum": lambda x, dtype: x.sum(0, dtype=dtype),
    "mean": lambda x, dtype: torch.mean(x, 0, dtype=dtype),
    "softmax": lambda x, dtype: x.softmax(0, dtype),
    "cumsum": lambda x, dtype: x.cumsum(0, dtype=dtype),
    "norm": lambda x, dtype: torch.linalg.norm(x, dtype=dtype),
    "**": lambda x, dtype: torch.zeros_like(x, **{"dtype": dtype}),  # noqa: PIE804
    "passed on": lambda x, dtype: apply(torch.zeros_like, x, dtype=dtype),
    "passed to torch": lambda x, dtype: checkpoint(torch.zeros_like, x, dtype=dtype, use_reentrant=False),
    "an overload": lambda x, dtype: aten.sum.dim_IntList(x, [0], dtype=dtype),
    "an overload of a factory": lambda x, dtype: aten.ones_like.default(x, dtype=dtype),
    "map": lambda x, dtype: next(map(partial(torch.zeros_like, dtype=dtype), [x])),
    "methodcaller": lambda x, dtype: operator.methodcaller("sum", 0, dtype=dtype)(x),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("way", WAYS)
def test_a_warm_line_turns_to_float64(table, device, way, mode):
    x = sample(3, 4, device=device)
    make = partial(WAYS[way], x)
    with mode():
        made, _ = run(table, x, [(make, dtype) for dtype in (torch.float32, torch.float32, torch.float64)])
    torch.testing.assert_close(made.cpu(), WAYS[way](x.cpu(), torch.float64))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("way", ["partial", *["TorchScript"] * hasattr(torch.jit, "script")])
def test_a_warm_line_is_given_another_function(table, device, way):
    x = sample(3, 4, device=device)
    last = partial(torch.zeros_like if way == "partial" else torch.jit.script(scripted), dtype=torch.float64)
    made, were_out = run(table, x, [(lambda x: x, x), (lambda x: x, x), (last, x)])
    assert (made.dtype, made.device.type, were_out) == (torch.float64, device, call_sites.is_available())


@needs_monitoring
def test_a_debugger_that_attaches_late_makes_float64(table, device):
    x, made, monitoring = sample(3, 4, device=device), [], sys.monitoring
    tool, event = monitoring.DEBUGGER_ID, monitoring.events.PY_RETURN

    def stop(_):
        pass

    def attach(_):
        monitoring.use_tool_id(tool, "debugger")
        monitoring.register_callback(tool, event, lambda *_: made.append(x.sum(0, dtype=torch.float64)))
        monitoring.set_local_events(tool, stop.__code__, event)

    try:
        run(table, x, [(stop, ""), (stop, ""), (attach, ""), (stop, "")])
    finally:
        monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)
    torch.testing.assert_close(made[0].cpu(), x.cpu().sum(0, dtype=torch.float64))


@needs_monitoring
def test_allocations_and_reductions_lose_their_hooks(table, device):
    x, names = sample(3, 4, device=device), {"aten::empty.memory_format", "aten::empty_strided", "aten::mean.dim"}
    assert names <= set(table.hooked_names())
    hooked, _ = run(table, x, [(type(table).hooked_names, table)] * 3)
    assert names.isdisjoint(hooked)
    assert "aten::mm" in hooked


@needs_monitoring
def test_a_new_line_is_checked_although_its_op_had_lost_its_hook(table, device, breaks):
    breaks("mul", how="wrong if strided")
    x = sample(3, 4, device=device)
    strided = x.T
    product, were_out = run(table, x, [(len, x), (len, x), (lambda y: y * y, strided)])
    assert were_out
    torch.testing.assert_close(product.cpu(), strided.cpu() * strided.cpu())


@needs_monitoring
def test_nothing_is_watched_once_the_guard_has_gone(table, device):
    def tools():
        return [sys.monitoring.get_tool(number) for number in range(6)]

    run(table, sample(3, 4, device=device), [(len, "")])
    assert "dispatchguard" in tools()
    dispatchguard.disable()
    assert "dispatchguard" not in tools()


@needs_monitoring
def test_the_hooks_stay_where_other_tools_have_taken_the_places(table, device):
    for tool in (3, 4):
        sys.monitoring.use_tool_id(tool, "another")
    try:
        assert run(table, sample(3, 4, device=device), [(len, "")] * 3) == (0, False)
    finally:
        for tool in (3, 4):
            sys.monitoring.free_tool_id(tool)


@pytest.mark.parametrize(
    "source", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:1].expand(2, 4), lambda x: x[:1, None]]
)
def test_a_conversion_has_the_cpus_values_and_strides(table, device, source):
    def convert(device):
        x = source(sample(3, 4).to(device))
        return (
            x.half(),
            x.to("cpu", torch.half),
            x.cpu().to(device, torch.bfloat16),
            (x * 1j).conj().to(torch.cfloat, copy=True),
        )

    for _ in range(3):
        for actual, expected in zip(convert(device), convert("cpu"), strict=True):
            torch.testing.assert_close(actual.cpu(), expected)
            assert actual.stride() == expected.stride()


def test_a_conversion_enters_python_once(table, device, stand_in):
    x, entries = sample(3, 4, device=device), []
    x.half(), x.half(), x.half()
    sys.setprofile(lambda frame, event, _: event == "call" and entries.append(frame.f_back.f_code.co_filename))
    x.half()
    sys.setprofile(None)
    assert entries.count(__file__) == 1


@needs_monitoring
def test_a_huge_tensor_from_a_warm_line_ends_trust(table, device, monkeypatch):
    monkeypatch.setattr(settling, "element_limit", lambda policy: 1000)
    make = lambda rows: (torch.zeros(rows, 4, device=device), table.demand.trusts)[1]  # noqa: E731
    assert run(table, sample(3, 4, device=device), [(make, 2), (make, 2), (make, 300)]) == (False, True)


@needs_monitoring
def test_nothing_is_watched_at_exit():
    child = run_on_device("""
        import sys
        class Late:
            def __del__(self, write=sys.stdout.write, get_tool=sys.monitoring.get_tool):
                write(f"{get_tool(3)}")
        dispatchguard.enable()
        x, late = torch.ones(2).to("mps"), Late()
        for _ in range(1500):
            x.tanh()
        print(sys.monitoring.get_tool(3))
    """)
    assert (child.stdout, child.stderr) == ("dispatchguard\nNone", "")
