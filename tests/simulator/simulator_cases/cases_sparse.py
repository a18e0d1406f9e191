"""Sparse COO tensors have the kernels that torch lists for SparseMPS. Run by test_simulator.py."""

import copy

import pytest
import torch
from torch.testing import assert_close


def sparse(device):
    """Uncoalesced: one position is there twice."""
    return torch.sparse_coo_tensor([[0, 2, 2, 0], [1, 0, 2, 1]], [1.0, -2.0, 3.0, 4.0], (3, 3), device=device)


def dense(device):
    return torch.arange(9.0, device=device).view(3, 3)


@pytest.mark.parametrize(
    "compute",
    [
        lambda s, d: (s, s.cpu().to(d.device), s.clone(), s.half(), copy.deepcopy(s)),
        lambda s, d: (s.coalesce().indices(), s.coalesce().values(), s.to_dense(), d.to_sparse(), d.to_sparse(1)),
        lambda s, d: (s + s, d + s, s * d, s * 2, s / 2, -s, s.abs(), s.t(), s.unsqueeze(0), torch.cat([s, s])),
        lambda s, d: (s @ d, torch.sparse.mm(s, d), torch.addmm(d, s, d), s.sum(), torch.sparse.sum(s, 0)),
        lambda s, d: (d.sparse_mask(s.coalesce()), torch.sparse.softmax(s, 1), s.index_select(0, d[0].long())),
        lambda s, d: (s.add_(d.to_sparse()), s, d.add_(s)),
        lambda s, d: (s._values(), s.neg_(), s.mul_(2), s.clone().zero_()),
    ],
)
def test_ops_match_the_cpu(compute):
    results = compute(sparse("mps"), dense("mps"))
    assert all(result.is_mps for result in results)
    assert_close([result.cpu() for result in results], list(compute(sparse("cpu"), dense("cpu"))))


def test_training_with_sparse_gradients_and_a_sparse_buffer():
    def train(model, device):
        model.to(device)
        optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            torch.sparse.mm(model.adjacency, model(torch.tensor([1, 4, 1], device=device))).sin().sum().backward()
            optimizer.step()
        return model.weight.detach().cpu(), model.weight.grad.cpu()

    model = torch.nn.Embedding(5, 2, sparse=True)
    model.register_buffer("adjacency", sparse("cpu"))
    assert_close(train(copy.deepcopy(model), "mps"), train(model, "cpu"))


def test_what_a_mac_lacks_is_refused():
    with pytest.raises(NotImplementedError, match="'aten::hspmm' with arguments from the 'SparseMPS' backend"):
        torch.hspmm(sparse("mps"), dense("mps"))
    with pytest.raises(NotImplementedError):
        dense("mps").to_sparse_csr()
    with pytest.raises(NotImplementedError, match="new_compressed_tensor"):
        dense("cpu").to_sparse_csr().to("mps")
    with pytest.raises(NotImplementedError, match="new_compressed_tensor"):
        torch.sparse_csr_tensor([0, 1], [0], [1.0], device="mps")
    with pytest.raises(TypeError, match="float64"):
        sparse("cpu").double().to("mps")
    with pytest.raises(RuntimeError, match="two devices"):
        sparse("mps") @ dense("cpu")
