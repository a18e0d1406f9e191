"""Dtypes that the device cannot compute in give the CPU's exact answer, on tensors that still say `mps`."""

import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import safetensors.torch
import torch
from support import assert_like_cpu, counts, run_python, sample

from dispatchguard import GuardError, disable, guard
from dispatchguard.intercept.hooks import live_tensors
from dispatchguard.remedies import raw_bytes

F64 = torch.float64


def precise(*shape, device):
    """Values that float32 cannot hold."""
    return (sample(*shape).double() + 2**-40).to(device)


def assignment(device):
    target = torch.zeros(4, 3, dtype=F64, device=device)
    target[1:, 0], target[0] = precise(3, device=device), sample(3, device=device)
    target[target > 1] = 0.1
    return target


def complex_views(device):
    z = torch.complex(precise(3, 3, device=device), precise(3, 3, device=device).T)
    return z.mH @ z, z.conj().imag.clone(), z.conj().clone(), z.T.contiguous(), z[1:, ::2].real * 2, torch.fft.fft(z)


CASES = {
    "double": lambda d: sample(3, device=d).double() / 3,
    "numpy": lambda d: torch.tensor(numpy.array([0.1, 1e300]), device=d) * 3,
    "factories": lambda d: [f(3, dtype=F64, device=d) / 3 for f in (torch.ones, torch.arange, torch.eye, torch.zeros)],
    "empty then fill": lambda d: torch.empty(2, 3, dtype=F64, device=d).fill_(0.1),
    "dtype argument": lambda d: sample(9, device=d).sum(dtype=F64),
    "view of bytes": lambda d: precise(3, device="cpu").view(torch.uint8).to(d).view(F64) + 1,
    "float_power": lambda d: torch.float_power(sample(3, device=d).abs(), 0.3),
    "bincount": lambda d: torch.bincount(torch.tensor([0, 2, 2], device=d), torch.tensor([1, 2, 3], device=d)),
    "0-dim operand": lambda d: torch.arange(3, device=d) * precise(device=d),
    "narrowing": lambda d: (precise(3, device=d).float(), precise(3, device=d).long()),
    "assignment": assignment,
    "gathers": lambda d: torch.cat([precise(5, 2, device=d)[torch.tensor([4, 0], device=d)], precise(1, 2, device=d)]),
    "resize": lambda d: precise(2, device=d).resize_(50)[:2],
    "empty": lambda d: precise(0, 3, device=d).sum(0),
    "linear algebra": lambda d: torch.linalg.solve(precise(4, 4, device=d), precise(4, device=d)),
    "large": lambda d: [(precise(200, 200, device=d).T * 3).exp_() for _ in range(2)],
    "complex128": complex_views,
    "float8": lambda d: (x := sample(8, device=d).to(torch.float8_e4m3fn)).float() * x[1:2].to(torch.bfloat16),
    "float8 e5m2": lambda d: sample(8).to(torch.float8_e5m2).to(d)[::2].contiguous().half(),
}


@pytest.mark.parametrize("name", CASES)
def test_is_exact(protect, device, no_live_tensors, name):
    with protect():
        assert_like_cpu(CASES[name], device, exact=True)


def test_the_device_refuses_without_the_guard(device, no_live_tensors):
    with pytest.raises(TypeError, match="float64"):
        precise(3, device=device)


def test_an_integer_tensor_times_a_host_float64(device, no_live_tensors):
    with guard():
        assert_like_cpu(lambda d: torch.arange(3, device=d) * precise(device="cpu"), device, exact=True)


def test_a_float32_op_with_a_host_float64_stays_on_the_device(protect, device):
    with protect() as active:
        assert_like_cpu(lambda d: sample(3, device=d) * precise(device="cpu"), device)
        assert_like_cpu(lambda d: precise(3, device="cpu").to(d, torch.float32), device)
    assert not active.report.events


def test_moving_to_the_meta_device(protect, device):
    with protect():
        moved = [precise(3, device=device).to("meta"), sample(3, device=device).to("meta", F64)]
    assert [(tensor.is_meta, tensor.dtype) for tensor in moved] == [(True, F64)] * 2


def test_copying_into_a_host_float64(protect, device):
    with protect(strict=True):
        assert torch.equal(torch.zeros(3, dtype=F64).copy_(sample(3, device=device)), sample(3).double())
        assert torch.equal(sample(3, device=device).to("cpu", F64), sample(3).double())


def test_as_the_default_dtype(protect, device, no_live_tensors):
    with protect():
        torch.set_default_dtype(F64)
        try:
            assert_like_cpu(lambda d: (torch.arange(3, device=d) / 3, torch.ones(2, device=d) / 3), device, exact=True)
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_a_module(protect, device, options):
    def train(device):
        torch.manual_seed(0)
        layers = torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3), torch.nn.Tanh(), torch.nn.Linear(4, 1)
        model, calls = torch.nn.Sequential(*layers).double(), []
        model[0].weight.register_hook(calls.append)
        optimizer = torch.optim.Adam(model.to(device).parameters(), **options)
        for _ in range(3):
            model(precise(4, 2, 5, device=device)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return [model[0].weight, *model[1:].state_dict().values()], len(calls)

    with protect():
        torch.testing.assert_close(train(device), train("cpu"), check_device=False, rtol=1e-9, atol=1e-9)


def test_gradcheck(protect, device):
    with protect():
        leaf = precise(2, 3, device=device).requires_grad_()
        assert torch.autograd.gradcheck(lambda x: (x @ x.T).softmax(1), leaf, check_forward_ad=True)


def test_printing(protect, device):
    values = torch.tensor([1e300, 1 + 1e-9], dtype=F64)
    with protect():
        for host in (values, values[1:]):
            assert str(host.to(device)).replace(" device='mps:0',", "") == str(host)
        assert f"{values.to(device)[1]:.9f}" == "1.000000001"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies(protect, device, clone):
    with protect():
        assert_like_cpu(lambda d: clone({"weight": torch.nn.Parameter(precise(3, 2, device=d))}), device, exact=True)


def test_a_checkpoint_loads_with_and_without_dispatchguard(protect, device, tmp_path):
    with protect():
        torch.save(precise(3, 2, device=device).T, tmp_path / "saved.pt")
        assert_like_cpu(lambda d: torch.load(tmp_path / "saved.pt", map_location=d) * 3, device, exact=True)
    assert b"dispatchguard" not in (tmp_path / "saved.pt").read_bytes()
    child = run_python("import torch; print(torch.load('saved.pt', map_location='cpu').tolist())", cwd=tmp_path)
    assert child.stdout.strip() == str(precise(3, 2, device="cpu").T.tolist()), child.stderr


def test_a_loaded_tensor_is_looked_after(protect, device, no_live_tensors):
    torch.save(precise(3, device="cpu"), saved := io.BytesIO())
    with protect():
        loaded = torch.load(io.BytesIO(saved.getvalue()), map_location=device)
    gc.collect(), disable()
    assert torch.equal((loaded * 3).cpu(), precise(3, device="cpu") * 3)


def test_safetensors(protect, device, tmp_path):
    with protect():
        tensors = {"wide": precise(3, device=device), "narrow": sample(4, device=device).to(torch.float8_e4m3fn)}
        safetensors.torch.save_file(tensors, tmp_path / "saved")
        loaded = safetensors.torch.load_file(tmp_path / "saved", device=device)
        assert loaded["wide"].is_mps
        assert loaded["wide"].tolist() == precise(3, device="cpu").tolist()
        assert loaded["narrow"].float().tolist() == sample(4).to(torch.float8_e4m3fn).float().tolist()


def test_stays_usable_after_its_guard_and_on_any_thread(protect, device, no_live_tensors):
    expected = precise(3, device="cpu")
    with ThreadPoolExecutor(1) as pool:
        with protect():
            leaf = precise(3, device=device).requires_grad_()
            assert pool.submit(lambda: (leaf + 1).tolist()).result() == (expected + 1).tolist()
            loss = (leaf * leaf).sum()
        loss.backward()
        assert pool.submit(lambda: leaf.grad.tolist()).result() == (2 * expected).tolist()
    with pytest.raises(NotImplementedError):  # all else is as without the guard
        torch.special.log_ndtr(sample(3, 3, device=device))


def test_the_hooks_go_when_the_last_such_tensor_has(device, no_live_tensors, monkeypatch):
    from dispatchguard.backend import BACKENDS
    from dispatchguard.intercept.hooks.table import table_for

    monkeypatch.setattr(live_tensors, "_LINGER_SECONDS", 0)
    table, small = table_for(BACKENDS[device].dispatch_key), sample(1, device=device)
    with guard():
        small + 1
        assert not table.hooked_names()
        view = precise(3, device=device)[1:]
    table.remove_idle()
    assert table.hooked_names()
    del view
    with pytest.raises(TypeError, match="float64"):
        precise(3, device=device)
    for _ in range(5000):
        small.clone()
    assert not table.hooked_names()


def test_a_gather_moves_no_bytes(protect, device):
    with protect() as active:
        table = precise(500, 100, device=device)
        active.report.clear()
        torch.nn.functional.embedding(torch.tensor([3], device=device), table)
    assert [(event.action, event.bytes_moved) for event in active.report.events] == [("reinterpret", 0)]


def test_the_report_says_where_it_came_in_and_what_to_do(protect, device):
    with protect() as active:
        value = torch.ones(3, dtype=F64, device=device)
        entry = active.report.events[0].location
        for _ in range(150):
            value = value.sin()
    assert entry.startswith("test_float64.py:")
    assert f"float64 first reached the device at {entry}" in str(active.report)
    assert 'float64="float32"' in active.report.to_dict()["notes"][1]
    assert counts(active, "cpu")["sin"] == 150


def test_a_device_that_garbles_such_views_gives_a_clear_error(protect, device, monkeypatch):
    monkeypatch.setattr(raw_bytes, "copy_bits", lambda target, source: raw_bytes.as_bits(target).zero_())
    raw_bytes.check_storage.cache_clear()
    with protect(), pytest.raises(GuardError, match=r"cannot hold torch\.float64"):
        torch.empty(3, dtype=F64, device=device)


@pytest.mark.parametrize("source_of", [lambda x: x, lambda x: (x * 2)[1:], lambda x: x.untyped_storage()])
def test_set_of_a_lowered_tensor_keeps_its_values(protect, device, source_of):
    def compute(device):
        source = source_of(torch.arange(1.0, 5, dtype=torch.float64).to(device))
        return torch.empty(0, dtype=torch.float64, device=device).set_(source).float()

    with protect(float64="float32"):
        for _ in range(2):
            assert_like_cpu(compute, device)


def test_set_does_not_guess_whether_a_storage_was_lowered(protect, device):
    with protect(float64="float32"), pytest.raises(GuardError, match="Pass the tensor"):
        storage = (torch.ones(4, dtype=torch.float64, device=device) * 2).untyped_storage()
        torch.empty(0, dtype=torch.float64, device=device).set_(storage)
