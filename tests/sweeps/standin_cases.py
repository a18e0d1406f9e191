"""What the bare stand-in does. test_standin.py runs this file in a process that has it."""

import pytest
import standin_mps
import torch
import torch.nn.functional as F
from support import sample
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def sparse(device, seed=0):
    return sample(4, 4, seed=seed).relu().to(device).to_sparse()


def sparse_adam(device):
    table = torch.nn.Embedding.from_pretrained(sample(6, 3), freeze=False, sparse=True).to(device)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for rows in [1, 1, 4], [0, 4]:
        optimizer.zero_grad()
        table(torch.tensor(rows, device=device)).square().sum().backward()
        optimizer.step()
    return table.weight, table.weight.grad


def product_gradients(device):
    left, right = sparse(device).requires_grad_(), sample(4, 2, device=device).requires_grad_()
    return torch.autograd.grad(torch.sparse.mm(left, right).sum(), (left, right))


def linear_gradients(device, dtype=torch.complex64):
    leaves = [sample(*shape, dtype=dtype, device=device).requires_grad_() for shape in ((2, 3, 4), (5, 4), (5,))]
    return torch.autograd.grad(F.linear(*leaves), leaves, sample(2, 3, 5, dtype=dtype, device=device) * 1j)


def attention(device):
    query, key = sample(1, 4, 3, 8, device=device), sample(1, 2, 5, 8, device=device)
    return F.scaled_dot_product_attention(query, key, key, torch.ones(3, 5).tril().bool().to(device), enable_gqa=True)


def attention_gradient(device):
    x = sample(1, 2, 3, 8, device=device).requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, is_causal=True).square().sum(), x)


PROGRAMS = {
    "attention_gradient": attention_gradient,
    "upload": lambda device: sparse("cpu").to(device),
    "to_dense": lambda device: sparse(device).to_dense(),
    "add": lambda device: sparse(device) + sparse(device, 1),
    "add_": lambda device: sparse(device).add_(sparse(device, 1)),
    "mul": lambda device: sparse(device) * sparse(device, 1),
    "sin": lambda device: sparse(device).sin(),
    "coalesce": lambda device: torch.cat([sparse(device), sparse(device)]).t().coalesce().values(),
    "softmax": lambda device: torch.sparse.softmax(sparse(device), 1),
    "sum": lambda device: torch.sparse.sum(sparse(device), 0),
    "sparse_mask": lambda device: sample(4, 4, seed=3, device=device).sparse_mask(sparse(device)),
    "sparse @ sparse": lambda device: sparse(device) @ sparse(device, 1),
    **{program.__name__: program for program in (sparse_adam, product_gradients, linear_gradients, attention)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gives_the_cpus_answer(name):
    def fetch(tensor):
        assert tensor.is_mps
        return tensor.cpu()

    torch.testing.assert_close(tree_map_only(torch.Tensor, fetch, PROGRAMS[name]("mps")), PROGRAMS[name]("cpu"))


@pytest.mark.parametrize(
    ("work", "error", "words"),
    [
        (lambda x: torch.hspmm(x, x.to_dense()), NotImplementedError, "'SparseMPS' backend"),
        (lambda x: x.to_dense().to_sparse_csr(), NotImplementedError, "not currently implemented for the MPS"),
        (lambda x: x.cpu().to_sparse_csr().to("mps"), NotImplementedError, "new_compressed_tensor"),
        (lambda x: torch.quantize_per_tensor(x.to_dense(), 1, 0, torch.qint8), NotImplementedError, "MPS"),
        (lambda x: x.double(), TypeError, "float64"),
        (lambda x: torch.sparse.mm(x, torch.ones(4, 4)), RuntimeError, "same device"),
    ],
)
def test_refuses_what_a_mac_does(work, error, words):
    with pytest.raises(error, match=words):
        work(sparse("mps"))


def test_a_traced_kernel_can_be_broken():
    left, right = sparse("mps"), sample(4, 2, device="mps")
    with standin_mps.trace() as reached:
        assert torch.sparse.mm(left, right).cpu().any()
    assert ("addmm", torch.float32, "") in reached
    standin_mps.break_op("addmm", torch.float32, "wrong")
    try:
        assert not torch.sparse.mm(left, right).cpu().any()
    finally:
        standin_mps.break_op("addmm", torch.float32, "")


def test_attention_and_linear_backward_are_one_job_each():
    x = sample(1, 2, 4, 4, device="mps")
    before = standin_mps.jobs()
    F.scaled_dot_product_attention(x, x, x)
    torch.ops.aten.linear_backward(x, x, x[0, 0], [True] * 3)
    assert standin_mps.jobs() - before == 2


def test_a_mode_meets_the_attention_kernel_of_a_mac():
    met = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            met.append(func.__name__)
            return func(*args, **kwargs)

    x = sample(1, 2, 4, 4, device="mps")
    with Watch():
        F.scaled_dot_product_attention(x, x, x)
    assert met == ["_scaled_dot_product_attention_math_for_mps.default"]
