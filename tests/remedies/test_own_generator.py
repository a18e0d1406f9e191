"""A random op on the CPU neither reads nor sets the generator that the process's other threads draw from."""

import threading

import pytest
import torch
from support import sample

from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.validation import inner_ops
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.remedies.cpu.rng import run_seeded

X, HEADS = sample(6, 5, 3), sample(1, 2, 8, 4)


def recurrent(layer, state):
    return (X, state, [each.detach() for each in layer.parameters()], True, 2, 0.5, True, False, False)


STATE = sample(2, 5, 4)
CALLS = {
    "rand": ([9],),
    "native_dropout": (X, 0.5, True),
    "dropout": (X, 0.5, True),
    "feature_alpha_dropout": (X, 0.5, True),
    "rand_like": (X,),
    "scaled_dot_product_attention": (HEADS, HEADS, HEADS, None, 0.5),
    "_scaled_dot_product_attention_math_for_mps": (HEADS, HEADS, HEADS, None, 0.5),
    "gru.input": recurrent(torch.nn.GRU(3, 4, 2), STATE),
    "_lstm_mps": recurrent(torch.nn.LSTM(3, 4, 2), [STATE, STATE]),
}


@pytest.mark.parametrize("name", CALLS)
def test_draws_follow_the_seed_alone(name, monkeypatch):
    def run(seed):
        result = run_seeded(cpu_kernel(op), seed, Call(op, CALLS[name], {}))
        return result[0] if isinstance(result, tuple) else result

    op, before = find_operator(f"aten::{name}"), torch.get_rng_state()
    monkeypatch.delattr(torch, "set_rng_state")  # so that it cannot be borrowed and put back
    first, again, other = run(1), run(1), run(2)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_librarys_random_op_too():
    with torch.library._scoped_library("own_generator", "DEF") as library:
        library.define("noisy(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
        library.impl("noisy", lambda x: x + torch.randn(x.shape), "CPU")
        before = torch.get_rng_state()
        result = run_seeded(Call.run, 3, Call(find_operator("own_generator::noisy"), (X,), {}))
    assert torch.equal(result, X + torch.randn(X.shape, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(torch.get_rng_state(), before)


def test_reading_a_rule_file_draws_nothing(monkeypatch):
    before = torch.get_rng_state()
    monkeypatch.delattr(torch, "set_rng_state")
    assert "aten.rrelu_with_noise" in inner_ops(find_operator("aten::rrelu"))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loader_thread_draws_what_it_would_alone(protect, device, ledger):
    def loader():
        while not stop.is_set():
            drawn.append(torch.randint(1 << 62, ()).item())

    drawn, stop = [], threading.Event()
    with protect():
        x = torch.ones(50_000, dtype=torch.float64).to(device)
        torch.manual_seed(0)
        (thread := threading.Thread(target=loader)).start()
        try:
            kept = [torch.native_dropout(x, 0.5, True)[1].cpu().float().mean().item() for _ in range(10)]
        finally:
            stop.set(), thread.join()
    assert kept == pytest.approx([0.5] * 10, abs=0.02)
    assert drawn == torch.randint(1 << 62, (len(drawn),), generator=torch.Generator().manual_seed(0)).tolist()
