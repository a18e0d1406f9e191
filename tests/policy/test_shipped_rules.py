"""Every shipped rule is checked by its own `example` and `near_miss`; a new rule needs no new test."""

import itertools
import math
import re
from pathlib import Path

import pytest
import torch
from rule_reference import reference

from dispatchguard import simulator
from dispatchguard.policy.decide import decide
from dispatchguard.policy.fast_path import holds_for_signature
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.names import Catalogue, op_key
from dispatchguard.policy.ops.shapes import result_shape, shape_function, span
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.loading import SHIPPED, load, shipped_names
from dispatchguard.policy.rules.schema import Example
from dispatchguard.policy.rules.validation import check_pack
from dispatchguard.policy.target import Target
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS

RULES = [pytest.param(name, rule, id=rule.id) for name in shipped_names() for rule in load(name).pack.rule]
TORCH = [f"2.{minor}.0" for minor in range(10, 30)]
MACOS = ["26.5", "14.5", "15.0", "26.2", "27.0"]
NAMESPACES = Catalogue().namespaces


def is_loaded(rule):
    return op_key(rule.example.op).partition(".")[0] in NAMESPACES


def target_inside(name, rule):
    chip = rule.chips[0] if rule.chips else "Apple M4"
    targets = (
        Target(name, frozenset({"meta"}), None, release, macos, chip, rule.scope == "compiled")
        for release, macos in itertools.product(TORCH, MACOS)
    )
    return next(target for target in targets if target.is_covered_by(rule))


@pytest.mark.parametrize("name", shipped_names())
def test_pack_is_valid_and_sourced(name):
    loaded = load(name)
    check_pack(loaded, set(loaded.pack.composites_with_kernels) or None)
    assert [rule.id for rule in loaded.pack.rule if not rule.source.startswith("https://")] == []
    assert [rule.id for rule in loaded.pack.rule if not (rule.example and rule.near_miss)] == []


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_rule_decides_its_example_and_not_its_near_miss(name, rule):
    if not is_loaded(rule):
        pytest.skip("the op's library is not imported")
    policy = policy_for(target_inside(name, rule))

    def deciding_id(example):
        call = example_call(example)
        verdict = decide(policy, policy.rules_for(call.op), call)
        return verdict and verdict.entry.id

    assert deciding_id(rule.example) == rule.id
    assert deciding_id(rule.near_miss) != rule.id
    call = example_call(rule.example)
    assert not holds_for_signature(policy, policy.rules_for(call.op), call)


def verdict_on(release, op, **args):
    policy = policy_for(Target("mps", frozenset({"meta"}), None, release, "26.5", "Apple M4"))
    call = example_call(Example(op=f"aten.{op}", args=args))
    verdict = decide(policy, policy.rules_for(call.op), call)
    return verdict and verdict.entry.id


@pytest.mark.parametrize(
    ("dtype", "gaps"),
    [
        ("float8_e4m3fn", ["mps-float8", None, None]),
        ("float8_e8m0fnu", ["mps-float8", "mps-float8-e8m0", None]),
        ("float8_e5m2", ["mps-float8", "mps-float8-others", "mps-float8-others"]),
    ],
)
def test_float8_is_left_to_the_releases_that_have_it(dtype, gaps):
    releases = ("2.14.1", "2.15.0", "2.16.0")
    assert [verdict_on(release, "_to_copy", self=f"{dtype}[4]", dtype="bfloat16") for release in releases] == gaps


def test_uploads_block_until_2_16():
    upload = {"self": "float32[4] cpu", "device": "mps", "non_blocking": True}
    verdicts = [verdict_on(f"2.{minor}.0", "_to_copy", **upload) for minor in range(12, 17)]
    assert verdicts == ["mps-copy-non-blocking", *["mps-copy-non-blocking-hang"] * 3, None]


def test_products_convolutions_and_attention_are_never_trusted():
    trusted = [name for trust in load("mps").pack.trust for name in trust.ops]
    assert [name for name in trusted if re.search(r"mm|linear|conv|attention", name)] == []


@pytest.mark.parametrize("name", ["mps", "cuda"])
def test_no_refusal_takes_an_error_that_is_never_retried(name):
    pack = load(name).pack
    refused = [text for refusal in pack.refusal for text in refusal.messages]
    assert any("out of memory" in text for text in pack.never_retried)
    assert [(text, kept) for text in refused for kept in pack.never_retried if text in kept or kept in text] == []


@pytest.mark.parametrize("release", ["2.13.0", "2.16.0"])
def test_a_large_models_weights_are_not_cut(release):
    table = "bfloat16[262144,5376]"  # 2.8 GB
    assert verdict_on(release, "linear", input="bfloat16[1,1,5376]", weight=table) is None
    assert verdict_on(release, "index_select", self=table, dim=0, index="int64[1]") is None


def test_trusted_ops_are_not_cut():
    assert verdict_on("2.13.0", "exp", self="float16[32768,65536]") is None
    assert verdict_on("2.13.0", "cumsum", self="float16[32768,65536]", dim=1) == "mps-operand-past-2p31"


def test_reference_is_current():
    written = (Path(__file__).parents[2] / "docs" / "rule-reference.md").read_text(encoding="utf-8")
    assert written == reference(), "run: python tools/rule_reference.py > docs/rule-reference.md"


# The CPU has no answer for these: test_chunk_and_decompose.py covers histc, and LSTM needs Metal's states.
NO_REFERENCE = {"mps-histc-integers", "mps-linear-mixed-dtypes", "mps-lstm-backward-strided"}
# A routed random op draws from the device's seed, so its values are not those of the same call on the CPU.
RANDOM = {
    "mps-attention-dropout",
    "mps-exponential-zero",
    "mps-lstm-dropout",
    "mps-multinomial-impossible",
    "mps-rand-half-reaches-one",
}


def is_small(rule):
    call = example_call(rule.example)
    if rule.result is not None and math.prod(result_shape(call, shape_function(call.op))) >= 2**26:
        return False
    return all(tensor.storage_offset() + span(tensor.shape, tensor.stride()) < 2**21 for _, tensor in call.tensors)


RUNNABLE = [
    rule for rule in load("mps").pack.rule if rule.id not in NO_REFERENCE and is_loaded(rule) and is_small(rule)
]


def filled_in(call, device):
    """The example with data, its strides and offsets kept."""
    generator = torch.Generator().manual_seed(0)

    def fill(argument, model):
        count = model.storage_offset() + span(model.shape, model.stride())
        values = torch.rand(count, generator=generator)
        if model.dtype == torch.bool:
            values = values > 0.5
        elif argument.name == "indices" and "renorm" in call.op.name:
            values = torch.arange(count)
        elif model.dtype == torch.int64:
            values = torch.randint(-(2**40), 2**40, (count,), generator=generator)
        elif model.dtype in (torch.uint16, torch.int32):
            values = values * 1000
        elif model.dtype == torch.int8:
            values = values * 255 - 128
        elif call.get("beta") == 0 and argument.name == "self":
            values.fill_(math.nan)
        storage = values.to(model.dtype).to("cpu" if model.is_cpu else device)
        return storage.as_strided(model.shape, model.stride(), model.storage_offset())

    call = call.map_tensors(fill)
    return call.replace(device=torch.device(device)) if call.get("device") else call


def pack_of_only(rule, folder):
    """The rule's own text without its ranges, so that it fires on whatever runs this test."""
    head, *blocks = re.split(r"^(?=\[\[)", (SHIPPED / "mps.toml").read_text(encoding="utf-8"), flags=re.MULTILINE)
    block = next(block for block in blocks if f'id = "{rule.id}"\n' in block)
    path = folder / "only.toml"
    path.write_text(head + re.sub(r"^(torch|macos|chips|scope) = .*", "", block, flags=re.MULTILINE), encoding="utf-8")
    return path


@pytest.mark.parametrize("rule", RUNNABLE, ids=lambda rule: rule.id)
def test_example_gives_the_cpu_answer(rule, device, protect, tmp_path):
    example = example_call(rule.example)
    if rule.id == "mps-always-cpu-svd" and simulator.is_installed():
        pytest.skip("at its worst the simulator has no kernel for this composite, so only the op inside it arrives")
    if torch.__version__ < "2.13" and rule.id.startswith(("mps-scaled-mm-v2", "mps-multinomial")):
        pytest.skip("this torch lacks a kernel that the remedy or the CPU's answer needs")
    call, on_cpu = filled_in(example, device), filled_in(example, "cpu")
    expected = MPS_ONLY_CPU_KERNELS.get(example.op.packet, Call.run)(on_cpu)
    with protect(rules=[pack_of_only(rule, tmp_path)]) as guard, torch.no_grad():
        result = call.run()

    actions = {event.rule: event.action for event in guard.report.events}
    assert actions[rule.id] == rule.action
    assert rule.action == "cpu" or "cpu" not in actions.values()
    if "attention" in example.op.name:
        result, expected = result[0], expected[0]  # Metal leaves the weights undefined
    if result is None:  # an optimizer's step returns nothing
        result, expected = call["self"], on_cpu["self"]
    for got, wanted in zip(tensors_in(result), tensors_in(expected), strict=True):
        if rule.id in RANDOM:
            assert (got.shape, got.dtype, got.device.type) == (wanted.shape, wanted.dtype, torch.device(device).type)
            continue
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if wanted.dtype in (torch.float32, torch.complex64) else {}
        torch.testing.assert_close(got.cpu(), wanted, **tolerance)
