"""What whole programs need beyond single kernels: threads, random state, a choice of float64, and sparse tensors."""

import io
import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, sample
from torch.utils.checkpoint import checkpoint

import dispatchguard
from dispatchguard import GuardError

DOUBLE = torch.float64
THREADS = """
    import standin_mps
    from concurrent.futures import ThreadPoolExecutor
    x = torch.ones(4, 4, device="mps")
    def serve(_):
        for _ in range(20):
            y = (x * 2).tanh().neg()  # trusted ops alone
        torch.mps.synchronize()
        return (y @ x).cpu().sum().item()
    expected = serve(0)
    {}
    for _ in range(60):
        serve(0)
    standin_mps.abort_on_overlap()
    with ThreadPoolExecutor(3) as pool:
        print(set(pool.map(serve, range(12))) == {{expected}})
"""


@pytest.mark.parametrize("guarding", ["pass", "dispatchguard.enable()", "serve = dispatchguard.guard()(serve)"])
def test_threads_never_encode_at_once(stand_in, guarding):
    child = run_on_device(THREADS.format(guarding))
    assert "encoding at once" in child.stderr if guarding == "pass" else child.stdout == "True\n", child.stderr


def test_a_kernel_may_wait_for_another_thread(protect, device):
    from dispatchguard.backend import BACKENDS

    def kernel(x):
        (helper := threading.Thread(target=lambda: results.append(x.cumsum(0)))).start()
        helper.join(30)
        return results[0]

    results = []
    with torch.library._scoped_library("waiting", "DEF") as library, protect():
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", kernel, BACKENDS[device].dispatch_key)
        assert torch.ops.waiting.op(torch.ones(2, device=device)).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_the_same_mask(protect, device, use_reentrant, dtype):
    with protect():
        x = torch.ones(500, dtype=dtype, device=device, requires_grad=True)
        y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y)


def test_a_cpu_generator_gives_the_cpus_numbers(protect, device, no_live_tensors):
    def draw(device):
        options = {"generator": torch.Generator().manual_seed(7), "device": device}
        filled = torch.empty(20, device=device).uniform_(generator=options["generator"])
        return filled, torch.randn(20, **options), torch.randint(9, (5,), **options), torch.randperm(7, **options)

    with pytest.raises(RuntimeError, match="generator"):
        draw(device)
    with protect():
        for _ in range(3):
            assert_like_cpu(draw, device, exact=True)


def test_float8_is_converted_on_the_device(protect, device):
    codes = torch.arange(256, dtype=torch.uint8)
    with protect(strict=True):
        assert_like_cpu(lambda d: codes.to(d).view(torch.float8_e5m2).float(), device, exact=True)


def test_float32_on_request(protect, device, no_live_tensors):
    host = sample(3, dtype=DOUBLE).requires_grad_()
    with protect(float64=" Float32") as guard:
        x = host.to(device)
        results = [
            x,
            x.double(),
            x.sum(dtype=DOUBLE),
            torch.linspace(0, 1, 3, dtype=DOUBLE, device=device),
            torch.arange(3, device=device) * torch.tensor(0.5, dtype=DOUBLE),
            torch.float_power(x.detach(), 2),
        ]
        assert {result.dtype for result in results} == {torch.float32}
        assert torch.ones(1, dtype=torch.complex128, device=device).dtype == torch.complex64
        assert x.to("cpu", DOUBLE).dtype == DOUBLE
        (x.double() * 2).sum().backward()
    assert (host.grad.dtype, host.grad.tolist()) == (DOUBLE, [2, 2, 2])
    assert any("lowered to float32 at test_programs.py" in note for note in guard.report.notes)


def test_a_float64_checkpoint_loads_as_float32(protect, device, no_live_tensors):
    saved, file = sample(4, 5, dtype=DOUBLE)[1:, ::2], io.BytesIO()
    torch.save(saved, file), file.seek(0)
    with protect(float64="float32"):
        torch.testing.assert_close(torch.load(file, map_location=device).cpu(), saved.float())


@pytest.mark.parametrize("options", [{"float64": "error"}, {"strict": True}])
@pytest.mark.parametrize("size", [0, 3])
def test_float64_is_refused_at_creation(protect, device, options, size):
    with protect(**options):
        for make in (torch.empty, torch.ones, lambda size, **to: torch.ones(size).to(**to)):
            with pytest.raises(TypeError, match="float64"):
                make(size, dtype=DOUBLE, device=device)
    with protect(strict=True, allow="mps-float64"):
        assert torch.ones(size, dtype=DOUBLE, device=device).sum().item() == size


def test_options_from_the_environment(protect, device, monkeypatch):
    monkeypatch.setenv("DISPATCHGUARD_FLOAT64", "torch.float32")
    monkeypatch.setenv("DISPATCHGUARD_ALLOW", "aten::special_log_ndtr, mps-float8")
    assert dispatchguard.current() is None
    with protect(strict=True) as guard:
        assert dispatchguard.current() is guard
        assert torch.special.log_ndtr(torch.ones(1, dtype=DOUBLE, device=device)).dtype == torch.float32
    with pytest.raises(GuardError, match="exact, float32 or error"):
        dispatchguard.guard(float64="half")


def sparse(device, dtype):
    return sample(4, 4, dtype=dtype).relu().to(device).to_sparse()


def sparse_adam(device, dtype):
    table = torch.nn.Embedding.from_pretrained(sample(5, 3, dtype=dtype, device=device), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    table(torch.tensor([1, 3, 1], device=device)).square().sum().backward()
    optimizer.step()
    return table.weight


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(
    "compute",
    [
        lambda d, dtype: torch.sparse.mm(sparse(d, dtype), sample(4, 2, dtype=dtype, device=d)),
        lambda d, dtype: torch.sparse.softmax(sparse(d, dtype), 1),
        lambda d, dtype: torch.smm(sparse(d, dtype), sample(4, 2, dtype=dtype, device=d)),
        lambda d, dtype: sparse(d, dtype).mul_(2).add_(sparse(d, dtype)),
        lambda d, dtype: torch.zeros(3, 3, dtype=dtype).to_sparse().to(d).sin(),
        lambda d, dtype: torch.sparse.mm(sparse(d, dtype).to_sparse_csr(), sample(4, 2, dtype=dtype, device=d), "mean"),
        sparse_adam,
    ],
)
def test_sparse_coo(protect, device, compute, dtype):
    with protect():
        assert_like_cpu(lambda d: compute(d, dtype).to_dense(), device)


@pytest.mark.parametrize("reduce", [(), ("mean",), ("amax",)])
def test_gradient_of_a_product_with_a_compressed_matrix(protect, device, reduce):
    def compute(device):
        features = sample(4, 2, device=device).requires_grad_()
        product = torch.sparse.mm(sparse(device, torch.float32).to_sparse_csr(), features, *reduce)
        return torch.autograd.grad(product.square().sum(), features)

    with protect():
        assert_like_cpu(compute, device)


def test_a_sparse_kernel_that_refuses_is_retried(protect, device, breaks):
    def compute(device):
        return torch.addmm(sample(4, 2, device=device), sparse(device, torch.float32), sample(4, 2, device=device))

    breaks("addmm", how="raise")
    with protect() as guard:
        assert_like_cpu(compute, device)
    assert counts(guard, "cpu") == {"addmm": 1}


@pytest.mark.parametrize(
    "make", [torch.Tensor.to_sparse_csr, lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)]
)
def test_a_layout_that_the_device_cannot_hold(protect, stand_in, device, make):
    with protect(), pytest.raises(GuardError, match=r"^mps cannot hold a \w+ tensor. Keep it on the CPU.*$"):
        make(sample(3, 3, device=device))
