"""Rule files as people write them, and as they get them wrong."""

import tomllib
from pathlib import Path

import msgspec
import pytest
import torch
from support import counts, sample

from dispatchguard import RuleError, guard
from dispatchguard.policy.rules import loading
from dispatchguard.policy.rules.loading import MAX_FILE_BYTES, load
from dispatchguard.policy.rules.validation import check_pack

CLEAN = """\
format = 1

[[rule]]
id = "half-sum"
ops = ["aten.sum"]
dtypes = ["float16"]
when = { keepdim = false }
action = "cpu"
reason = "Sums overflow."
"""


def written(tmp_path, content):
    path = tmp_path / "my rules.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("format = 1", "# héllo"),
        CLEAN.replace("float16", "torch.float16"),
        CLEAN.replace("float16", " Half "),
        CLEAN.replace("aten.sum", "torch.ops.aten.sum"),
        CLEAN.replace("aten.sum", "aten::sum.dim_intlist"),
        CLEAN.replace('["aten.sum"]', '"SUM"'),
        CLEAN.replace('"cpu"', '"CPU"').replace("[[rule]]", "[[Rule]]").replace("keepdim", "KeepDim"),
    ],
)
def test_spellings_give_the_same_result(tmp_path, device, content):
    half = sample(2, 3, dtype=torch.half, device=device)
    with guard(rules=written(tmp_path, content)) as active:
        half.sum(0), half.sum(0, True), half.float().sum(0)
    assert [(event.rule, event.action, event.count) for event in active.report.events] == [("half-sum", "cpu", 1)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("aten.sum", "aten.summ", "rule 'half-sum': key 'ops': unknown op 'aten.summ'; did you mean 'aten.sum'"),
        ("aten.sum", "atne.sum", "did you mean 'aten.sum'"),
        ("aten.sum", "sum.dim_IntList", "did you mean 'aten.sum.dim_intlist'"),
        ("aten.sum", "torch.linalg.eig", "is a Python function"),
        ("aten.sum", "aten.matmul", "could never fire; name the ops inside it, such as .*aten.mm"),
        ("aten.sum", "aten.view", "is a view"),
        ("float16", "flaot16", "key 'dtypes': unknown dtype 'flaot16'; did you mean 'float16'"),
        ("keepdim", "keep_dim", "key 'when.keep_dim': .* did you mean 'keepdim'"),
        ("false", '"false"', "key 'when.keepdim': .* type bool"),
        ("keepdim = false", "self = { rnak = 2 }", "unknown key 'rnak'; did you mean 'rank'"),
        ("keepdim = false", "self = { size = { last = 2 } }", "not 'last'"),
        ('"cpu"', '"rejcet"', "key 'action': .* did you mean 'reject'"),
        ("dtypes", "dtype", "rule 'half-sum': unknown key 'dtype'; did you mean 'dtypes'"),
        ('reason = "Sums overflow."', "", "rule 'half-sum': the key 'reason' is missing"),
        ('id = "half-sum"', "", "rule number 1: the key 'id' is missing"),
        ('["aten.sum"]', "[]", "key 'ops'"),
        ("[[rule]]", "[[rules]]", "unknown key 'rules'; did you mean 'rule'"),
        ("[[rule]]", "[rule]", r"write \[\[rule\]\]"),
        ("action", 'torch = "2.13"\naction', "key 'torch': '2.13' is no version range"),
        ("action", 'predicate = "mixed_floats"\naction', "did you mean 'mixed_float_dtypes'"),
        ("action", "parameters = { max_inner = 3 }\naction", "unknown parameter 'max_inner'; .* take none"),
        ('"cpu"', '"chunk"\nparameters = { max_element = 3 }', "key 'parameters': .* did you mean 'max_elements'"),
        ('"cpu"', '"chunk"\nparameters = { max_elements = 0 }', "whole number above 0"),
        ('"cpu"', '"chunk"\nparameters = { max_elements = "3" }', "key 'parameters': Expected"),
        ("action", 'predicate = "leading_dim"\nparameters = { last_dims = [1] }\naction', "must be a number"),
        ("action", "result = { elements = 3 }\naction", "key 'result': .* not known in advance"),
        ("action", 'ID = "other"\naction', "differ only in letter case"),
        ("format = 1", "format = 2", "upgrade dispatchguard"),
        ("format = 1", 'format = "1"', "key 'format': Expected `int`"),
        ("format = 1", CLEAN, "another entry has the same id"),
        ('"cpu"', "cpu", r"invalid TOML: .*line 8"),
        ("false", "[" * 5000, "invalid TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_before_any_op_runs(tmp_path, old, new, expected):
    path = written(tmp_path, CLEAN.replace(old, new))
    with pytest.raises(RuleError, match=expected) as raised:
        guard(rules=[path])
    assert str(raised.value).startswith(f"{path}: ")


@pytest.mark.parametrize(
    ("content", "expected"),
    [(CLEAN.encode("utf-16"), "save it as UTF-8"), (b"#" * (MAX_FILE_BYTES + 1), "at most 1 MiB")],
    ids=["utf-16", "too large"],
)
def test_a_file_that_cannot_be_read(tmp_path, content, expected):
    with pytest.raises(RuleError, match=expected):
        guard(rules=[written(tmp_path, content)])


def test_a_misspelt_pack_or_id(tmp_path):
    with pytest.raises(RuleError, match="did you mean 'mps-no-bfloat16'"):
        guard(rules=["mps-no-bf16"])
    with pytest.raises(RuleError, match="Is a directory"):
        guard(rules=[tmp_path])
    with pytest.raises(RuleError, match="did you mean 'mps-rank-limit'"):
        guard(ignore=["rank-limit"])
    with pytest.raises(RuleError, match="did you mean 'missing-kernel'"):
        guard(allow=["missing-kernels"])


def test_an_edited_file_is_read_again(tmp_path, device):
    for op in ("sum", "cumsum"):
        with guard(rules=[written(tmp_path, CLEAN.replace("sum", op).replace("when", "#"))]) as active:
            sample(3, dtype=torch.half, device=device).cumsum(0).sum()
        assert counts(active) == {op: 1}


def test_a_namespace_is_checked_when_it_loads(protect, device, no_live_tensors, rule_file):
    good = rule_file('ops = ["late_library.twice"]', 'action = "reject"', id="good")
    bad = rule_file('ops = ["late_library.twise"]', 'action = "cpu"', id="bad")
    for pack, expected in ((good, "rule good"), (bad, "did you mean 'late_library.twice'")):
        with protect(rules=[pack]), torch.library._scoped_library("late_library", "DEF") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x * 2, "CPU")
            with pytest.raises(RuntimeError, match=expected):
                torch.ops.late_library.twice(sample(2, device=device))


KEEPDIM_CALLS = {
    "sum": [lambda x: x.sum(0), lambda x: x.sum(0, False), lambda x: x.sum(dim=0, keepdim=False)],
    "argmax": [lambda x: x.argmax(), lambda x: x.argmax(0, False), lambda x: x.argmax(keepdim=False)],
    "linalg_vector_norm": [
        torch.linalg.vector_norm,
        lambda x: torch.linalg.vector_norm(x, 1, 0, False),
        lambda x: torch.linalg.vector_norm(x, dim=0, keepdim=False),
    ],
}


@pytest.mark.parametrize("op", KEEPDIM_CALLS)
def test_arguments_are_bound_by_name(protect, device, rule_file, op):
    matrix = sample(2, 3, device=device)
    with protect(rules=[rule_file(f'ops = ["{op}"]', "when = { keepdim = false }", 'action = "cpu"')]) as active:
        getattr(torch.ops.aten, op)(matrix, dim=0, keepdim=True)
        assert not active.report.events
        for call in KEEPDIM_CALLS[op]:
            call(matrix)
    assert counts(active) == {op: 3}


def test_users_rules_come_first_and_in_order(protect, device, rule_file):
    packs = [rule_file('ops = ["sin"]', 'action = "cpu"', id=name) for name in ("first", "second")]
    for ignore, expected in (([], "first"), (["First"], "second")):
        with protect(rules=packs, ignore=ignore) as active:
            sample(2, device=device).sin()
        assert [event.rule for event in active.report.events] == [expected]


def test_a_rule_on_copies_does_not_loop(protect, device, rule_file):
    with protect(rules=[rule_file('ops = ["copy_", "_to_copy", "clone"]', 'action = "cpu"')]):
        assert torch.equal(sample(3).to(device).clone().cpu(), sample(3))


@pytest.mark.parametrize(("parameters", "routed"), [("", 1), ("parameters = { LAST_DIMS = 2 }", 3)])
def test_parameters_reach_the_predicate(protect, device, rule_file, parameters, routed):
    pack = rule_file('ops = ["cumsum"]', 'predicate = "leading_dim"', parameters, 'action = "cpu"')
    with protect(rules=[pack]) as active:
        for dim in range(5):
            sample(2, 2, 2, 2, 2, device=device).cumsum(dim)
    assert counts(active) == {"cumsum": routed}


def test_chunk_without_parameters_cuts_as_it_did_in_the_first_release(rule_file):
    (rule,) = load(rule_file('ops = ["mm"]', 'action = "chunk"')).pack.rule
    assert rule.parameters == {"max_elements": 2**30, "max_inner": 2**14, "max_extent": 2**15, "max_unfolded": 2**26}


def holds_all_of(loaded, written):
    if isinstance(written, dict):
        return all(
            holds_all_of(getattr(loaded, key) if isinstance(loaded, msgspec.Struct) else loaded[key.lower()], value)
            for key, value in written.items()
        )
    if isinstance(written, list):
        return len(loaded) == len(written) and all(map(holds_all_of, loaded, written))
    return loaded == written


# The packs of commit c75372e, and in a folder those that eb2a78f changed, with a file that its `save_rules` wrote.
RELEASED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("path", sorted(RELEASED.rglob("*.toml")), ids=lambda path: str(path.relative_to(RELEASED)))
def test_a_released_rule_file_opens_whole(path):
    loaded = load(path)
    check_pack(loaded, set(loaded.pack.composites_with_kernels) or None)
    assert holds_all_of(loaded.pack, tomllib.loads(path.read_text(encoding="utf-8")))
    if path.stem != "found":  # users name a shipped pack's ids in `ignore` and `allow`
        assert {entry.id for entry in loaded.pack.entries()} <= {entry.id for entry in load(path.stem).pack.entries()}


def test_a_copy_without_its_packs_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "SHIPPED", tmp_path)
    with pytest.raises(RuleError, match="no rule packs"):
        loading.shipped_names.__wrapped__()
