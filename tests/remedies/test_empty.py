"""Empty ops give the CPU's values, shapes, dtypes and errors, and dispatch no job."""

import os

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, sample


def none(*shape, device, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=device)


def no_index(device):
    return none(0, device=device, dtype=torch.int64)


EMPTY_OPERANDS = {
    "bitwise_not": lambda d: ~none(0, device=d, dtype=torch.int32),
    "linear gives the bias": lambda d: F.linear(none(2, 0, device=d), none(3, 0, device=d), sample(3, device=d)),
    "mean gives NaN": lambda d: none(0, 3, device=d).mean(0),
    "all gives True": lambda d: none(0, 6, device=d, dtype=torch.bool).all(0),
    "prod gives one": lambda d: none(3, 0, device=d).prod(1),
    "sum promotes": lambda d: none(0, device=d, dtype=torch.int8).sum(),
    "mm gives zeros": lambda d: none(2, 0, device=d) @ none(0, 3, device=d),
    "two results": lambda d: tuple(none(0, 3, device=d).sort(1)),
    "index list with None": lambda d: sample(3, 4, device=d)[:, no_index(d)],
    "softmax": lambda d: none(0, 3, device=d).softmax(1),
    "convolution": lambda d: F.conv2d(none(0, 2, 5, 5, device=d), sample(3, 2, 3, 3, device=d)),
    "inside a composite": lambda d: sample(1, device=d).diff().cumsum(0),
    "random": lambda d: none(0, device=d).normal_(),
}
EMPTY_RESULTS = {
    "zeros": lambda d: torch.zeros(0, device=d),
    "arange": lambda d: torch.arange(0, device=d),
    "eye": lambda d: torch.eye(0, device=d),
    "randperm": lambda d: torch.randperm(0, device=d),
    "linspace": lambda d: torch.linspace(0, 1, 0, device=d),
    "tril_indices": lambda d: torch.tril_indices(3, 3, -5, device=d),
    "repeat": lambda d: sample(2, device=d).repeat(0),
    "topk": lambda d: tuple(sample(4, device=d).topk(0)),
    "lu_unpack": lambda d: tuple(torch.lu_unpack(sample(2, 2, device=d), no_index(d).int(), unpack_pivots=False)),
    "negative pad": lambda d: F.pad(sample(2, 2, device=d), (-1, -1)),
    "adaptive pool": lambda d: F.adaptive_max_pool2d(sample(1, 4, 4, device=d), (0, 2)),
}
CASES = EMPTY_OPERANDS | EMPTY_RESULTS


@pytest.mark.usefixtures("one_thread")  # beside another, a wait is a job
@pytest.mark.parametrize("name", CASES)
def test_gives_the_cpus_answer_and_dispatches_no_job(protect, device, ledger, name):
    with protect(strict=True) as guard:
        before = ledger.jobs()
        assert_like_cpu(CASES[name], device)
        assert ledger.jobs() == before
    assert {event.action for event in guard.report.events} == {"empty"}


@pytest.mark.usefixtures("ledger")
@pytest.mark.skipif(os.environ.get("STANDIN_MPS") == "allow", reason="this device is set to survive")
def test_the_device_fails_without_the_guard():
    child = run_on_device("~torch.empty(0, dtype=torch.int32, device='mps')")
    assert child.returncode != 0
    assert "empty" in child.stderr


@pytest.mark.parametrize(
    "compute",
    [
        lambda d: none(0, 3, device=d).amax(0),
        lambda d: none(0, device=d).max(),
        lambda d: none(0, 3, device=d) @ sample(4, 2, device=d),
        lambda d: none(3, 0, device=d)[torch.tensor([7], device=d)].sum(),
        lambda d: torch.cat([none(0, 3, device=d), sample(2, 4, device=d)]),
        lambda d: sample(3, device=d).index_add_(0, no_index(d), sample(2, device=d)),
        lambda d: sample(200, 200, device=d).index_add_(5, no_index(d), none(0, 200, device=d)),
    ],
)
def test_raises_the_cpus_error(protect, device, compute):
    try:
        expected = compute("cpu")
    except (RuntimeError, IndexError) as error:
        with protect(strict=True), pytest.raises(type(error)) as raised:
            compute(device)
        assert str(raised.value).splitlines()[0] == str(error).splitlines()[0]
    else:
        with protect(strict=True):
            torch.testing.assert_close(compute(device).cpu(), expected)


def gradients(forward, *shapes):
    def compute(device):
        leaves = [sample(*shape, device=device).requires_grad_() for shape in shapes]
        return torch.autograd.grad(forward(*leaves).sum(), leaves)

    return compute


@pytest.mark.parametrize(
    "compute",
    [
        gradients(F.linear, (0, 4), (3, 4), (3,)),
        gradients(F.linear, (2, 0), (3, 0), (3,)),
        gradients(F.conv2d, (0, 2, 5, 5), (3, 2, 3, 3)),
        gradients(lambda x: x[3:].exp(), (3, 2)),
        gradients(lambda x, w: F.layer_norm(x, (4,), w), (0, 4), (4,)),
        gradients(lambda x: F.max_pool2d(x, 2), (0, 1, 4, 4)),
        gradients(lambda w: F.embedding(no_index(w.device), w), (5, 3)),
    ],
)
def test_backward(protect, device, compute):
    with protect(strict=True):
        assert_like_cpu(compute, device)


LARGE = {
    "mm": lambda big: none(0, 512, device=big.device) @ big,
    "embedding": lambda big: F.embedding(no_index(big.device), big),
    "index": lambda big: big[no_index(big.device)],
    "index_put_": lambda big: big.index_put_((no_index(big.device),), torch.ones((), device=big.device)),
    "index_add": lambda big: big.index_add(0, no_index(big.device), none(0, 512, device=big.device)),
    "scatter_": lambda big: big.scatter_(0, no_index(big.device).view(0, 1), 1.0),
    "addmm": lambda big: torch.addmm(big, big[:, :0], big[:0], beta=2),
    "addmm_": lambda big: big.addmm_(big.new_empty(512, 0), big.new_empty(0, 512), beta=0.5),
    "topk": lambda big: big.topk(0)[0],
    "repeat": lambda big: big.repeat(0, 1),
    "grid_sample": lambda big: F.grid_sample(big[None, None], big.new_empty(1, 0, 3, 2), align_corners=False),
    "cat": lambda big: torch.cat([none(0, 512, device=big.device), big]),
    "cat of the legacy empty": lambda big: torch.cat([torch.tensor([], device=big.device), big], -2),
    "cat promotes": lambda big: torch.cat([none(0, 512, device=big.device), big.half()]),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_operand_stays_where_it_is(protect, device, ledger, name):
    big = sample(512, 512, device=device)
    with protect(strict=True, verify=False):  # the check of a first call copies its operands
        before = ledger.copied_bytes()
        result = LARGE[name](big)
        assert ledger.copied_bytes() - before < 1000
    torch.testing.assert_close(result.cpu(), LARGE[name](sample(512, 512)))


def test_backward_of_an_empty_batch_leaves_a_large_weight_where_it_is(protect, device, ledger):
    weight, batch = sample(512, 512, device=device), none(0, 512, device=device).requires_grad_()
    with protect(strict=True):
        before = ledger.copied_bytes()
        F.linear(batch, weight).sum().backward()
        assert ledger.copied_bytes() - before < weight.nbytes // 100
    assert batch.grad.shape == (0, 512)


def test_values_that_matter_are_not_replaced_by_zeros(protect, device):
    def solve(device):
        return torch.linalg.solve_ex(torch.eye(200, device=device) * 2, none(200, 0, device=device), check_errors=True)

    with protect():
        assert_like_cpu(lambda d: tuple(solve(d)), device)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, w: F.batch_norm(x, w.detach(), w.detach().abs(), w),
        lambda x, w: torch.ops.aten._batch_norm_with_update(x, w, w, w.detach().clone(), w.detach().abs(), 0.1, 0.1)[0],
    ],
)
def test_a_backward_op_with_an_empty_placeholder_stays_on_the_device(protect, device, forward):
    with protect(strict=True) as guard:
        assert_like_cpu(gradients(lambda x, w: forward(x, w).square(), (5, 3), (3,)), device)
    assert sum(event.bytes_moved for event in guard.report.events) == 0


def test_an_empty_out_is_no_empty_op(protect, device, ledger):
    matrix = sample(3, 3, device=device)
    with protect(verify=False) as guard:
        before = ledger.jobs("mm")
        result = torch.mm(matrix, matrix, out=none(0, device=device))
        assert ledger.jobs("mm") == before + 1
    assert not guard.report.events
    torch.testing.assert_close(result.cpu(), sample(3, 3) @ sample(3, 3))


def test_a_fused_optimizer_with_an_empty_parameter_stays_on_the_device(protect, device):
    def step(device):
        parameters = [sample(*shape, device=device).requires_grad_() for shape in ((0,), (3,))]
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()
        torch.optim.SGD(parameters, lr=0.5, fused=True).step()
        return parameters

    with protect(strict=True) as guard:
        assert_like_cpu(step, device)
    assert sum(event.bytes_moved for event in guard.report.events) == 0


class TestWhereTheCpuItselfFails:
    """Its kernels crash or leave the result unwritten, so the expected values come from the definitions."""

    def test_pdist_backward(self, protect, device):
        with protect():
            (grad,) = gradients(F.pdist, (1, 3))(device)
        assert torch.equal(grad.cpu(), torch.zeros(1, 3))

    def test_batch_norm_backward_in_eval_mode(self, protect, device):
        batch, ones = none(0, 2, device=device), torch.ones(2, device=device)
        with protect():
            grads = torch.ops.aten.native_batch_norm_backward(batch, batch, *[ones] * 5, False, 1e-5, [True] * 3)
        assert [grad.tolist() for grad in grads] == [[], [0, 0], [0, 0]]

    @pytest.mark.parametrize(("reduction", "expected"), [("sum", 0.0), ("mean", torch.nan)])
    @pytest.mark.parametrize(("loss", "labels"), [(F.multilabel_margin_loss, (0, 3)), (F.multi_margin_loss, (0,))])
    def test_margin_losses(self, protect, device, loss, labels, reduction, expected):
        with protect() as guard:
            actual = loss(
                none(0, 3, device=device), none(*labels, device=device, dtype=torch.int64), reduction=reduction
            )
        torch.testing.assert_close(actual.cpu(), torch.tensor(expected), equal_nan=True)
        assert counts(guard, "empty")
