"""What counts as the CPU's answer, and which rules follow from the evidence."""

import tomllib

import pytest
import torch
from support import sample

from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.rules.conditions import compile_rule
from dispatchguard.policy.target import Target
from dispatchguard.verification.cross_check import CrossCheck
from dispatchguard.verification.observations import HEALTHY, Observation, example_of, features_of
from dispatchguard.verification.rule_inference import rules_from
from dispatchguard.verification.rule_writer import RuleFile


def call(name, *args, **kwargs):
    return Call(find_operator(f"aten.{name}"), args, kwargs)


@pytest.fixture
def difference(device):
    """What the check says if the device answers so."""
    return lambda made, answer: CrossCheck(made.map_tensors(lambda _, t: t.to(device))).difference(answer)


TIES = torch.tensor([3.0, 1.0, 3.0, 1.0])
MATRIX = sample(4, 4)
U, S, VH = torch.linalg.svd(MATRIX)
VALUES, VECTORS = torch.linalg.eigh(MATRIX + MATRIX.T)
Q, R = torch.linalg.qr(MATRIX)


def of(*numbers):
    return torch.tensor(numbers)


# Each has a right answer that is not the CPU's, and a wrong one.
AMBIGUOUS = {
    "sort": (call("sort", TIES), (of(1.0, 1, 3, 3), of(3, 1, 2, 0)), (of(1.0, 1, 3, 3), of(0, 1, 2, 3))),
    "topk": (call("topk", TIES, 3, -1, True, False), (of(1.0, 3, 3), of(3, 2, 0)), (of(1.0, 3, 3), of(3, 2, 9))),
    "argmax": (call("argmax", TIES), torch.tensor(2), torch.tensor(1)),
    "mode": (call("mode", TIES), (TIES[0], torch.tensor(0)), (TIES[0] + 1, torch.tensor(0))),
    "svd": (call("_linalg_svd", MATRIX), (-U, S, -VH), (-U, S, VH)),
    "eigh": (call("_linalg_eigh", MATRIX + MATRIX.T), (VALUES, -VECTORS), (VALUES, VECTORS.flip(1))),
    "qr": (call("linalg_qr", MATRIX), (-Q, -R), (-Q, R)),
    "cast": (call("_to_copy", of(1e30, 2.0), dtype=torch.int32), of(7, 2).int(), of(7, 3).int()),
    "uniform": (call("uniform_", torch.empty(900)), torch.linspace(0, 1, 900), torch.linspace(0, 2, 900)),
}


@pytest.mark.parametrize(("made", "right", "wrong"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_any_right_answer_passes(difference, made, right, wrong):
    assert difference(made, right) is None
    assert difference(made, wrong)


def test_stable_sort_and_distinct_writes_have_one_answer(difference):
    assert difference(call("sort.stable", TIES, stable=True), AMBIGUOUS["sort"][1])
    assert difference(call("index_put", torch.zeros(2), [of(0, 0)], of(1.0, 2)), of(1.0, 0)) is None
    assert difference(call("index_put", torch.zeros(2), [of(0, 1)], of(1.0, 2)), of(1.0, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_passes_and_a_small_fault_does_not(difference, dtype):
    left, right = sample(16, 4096, dtype=dtype), sample(4096, 16, dtype=dtype, seed=1)
    in_pieces = sum(a @ b for a, b in zip(left.split(64, 1), right.split(64), strict=True))
    assert difference(call("mm", left, right), in_pieces) is None
    in_pieces[3, 5] += 64  # one standard deviation
    assert "1 of 256" in difference(call("mm", left, right), in_pieces)


def test_a_sum_that_cancels_is_judged_by_its_terms(difference):
    terms = torch.cat([sample(5000), -sample(5000)])
    assert difference(call("sum", terms), terms.sum() + 1e-5) is None
    assert difference(call("sum", terms), terms.sum() + 0.1)


def test_tf32_passes_only_where_it_is_allowed(difference):
    def coarse(made):
        return made.map_tensors(lambda _, tensor: tensor.half().float()).run()

    convolution = call("convolution", sample(1, 8, 40), sample(4, 8, 3), None, [1], [0], [1], False, [0], 1)
    product = call("mm", sample(32, 64), sample(64, 32, seed=1))
    assert difference(convolution, coarse(convolution)) is None
    assert difference(product, coarse(product))
    torch.set_float32_matmul_precision("high")
    try:
        assert difference(product, coarse(product)) is None
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("answer", [of(0.0, 0), of(1e-9, torch.nan), of(1e-9, 2e-9).double(), of(1e-9)])
def test_tiny_values_nan_dtype_and_shape_are_all_compared(difference, answer):
    assert difference(call("abs", of(1e-9, -2e-9)), answer)


def observation(made, kind, detail=""):
    made = Call(made.op, map_tensors(lambda tensor: tensor.to("meta"), made.args), made.kwargs)
    return Observation(features_of(made), kind, detail, example_of(made))


def summed(tensor, *flags):
    return call("sum.dim_IntList", tensor, [0], *flags)


@pytest.mark.parametrize(
    ("faulty", "keys"),
    [
        (summed(MATRIX.half()), {"dtypes": ["float16"]}),
        (summed(MATRIX.T), {"dtypes": ["float32"], "operand": {"contiguous": False}}),
        (summed(MATRIX[:0]), {"operand": {"elements": 0}}),
        (summed(MATRIX, True), {"dtypes": ["float32"], "when": {"keepdim": True}}),
        (summed(sample(99, 99)), {"dtypes": ["float32"], "operand": {"elements": {"above": 31}}}),
    ],
)
def test_rule_is_as_narrow_as_the_evidence(faulty, keys, tmp_path):
    target = Target("mps", frozenset({"meta"}), macos="15.2", chip='Apple "M9"\\')
    said = 'it said """\n[[rule]]\x1b'
    path = tmp_path / "found.toml"
    RuleFile(path).write([observation(faulty, "wrong", said), observation(summed(MATRIX), HEALTHY)], target, "probe")
    (written,) = tomllib.loads(path.read_text())["rule"]
    assert {key: written[key] for key in ("dtypes", "when", "operand") if key in written} == keys
    assert (written["macos"], written["chips"]) == ("==15.*", [target.chip])
    holds = compile_rule(policy_for(target, [path]).rules[0], faulty.op)
    assert (holds(faulty), holds(summed(MATRIX))) == (True, False)
    assert written["id"] not in [rule.id for rule in policy_for(target._replace(chip="Apple M1"), [path]).rules]


def test_an_index_is_not_taken_for_integer_data():
    index = of(0, 1)
    (rule,) = rules_from([observation(call("gather", index, 0, index), "wrong")], "probe")
    holds = compile_rule(rule, find_operator("aten.gather"))
    assert [holds(call("gather", data, 0, index)) for data in (index, TIES)] == [True, False]
