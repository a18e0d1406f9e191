"""audit, rewrite, OperatorSupport and the command. test_executorch.py holds them against ExecuTorch."""

import io
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from graph_models import Function, export
from support import sample
from torch.export import Dim
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

from dispatchguard import GuardError, OperatorSupport, Report, RuleError, audit, rewrite
from dispatchguard.cli import main

METAL, VULKAN = "executorch-metal", "executorch-vulkan"


class Sampler(torch.nn.Module):
    def forward(self, logits):
        return (logits * 2).argmax(-1) + 1


sampler = Sampler()


@pytest.fixture(scope="module")
def logits():
    return sample(3, 5000, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def program(logits):
    return export(sampler, logits)


def rules_met(program, target=VULKAN, **options):
    return [event.rule for event in audit(program, target=target, **options).events]


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def partitioner(program, support):
    return CapabilityBasedPartitioner(program.graph_module, support, allows_single_node_partition=True)


def test_audit_finds_the_bfloat16_argmax(program):
    report = audit(program, target=METAL)
    (event,) = report.events
    assert isinstance(report, Report)
    assert (event.op, event.rule, event.action) == ("aten.argmax.default", "et-metal-argmax-bfloat16", "upcast")
    assert (event.details["shapes"], event.details["dtypes"]) == ([[3, 5000]], ["bfloat16"])
    assert event.location == f"test_export.py:{Sampler.forward.__code__.co_firstlineno + 1}"
    assert (report.nodes, report.supported_share, report.partitions) == (3, pytest.approx(2 / 3), 2)
    assert "supports 2 of 3 nodes (66.6%), in 2 partitions" in str(report)


def test_audit_of_a_module_that_is_all_supported():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(inplace=True), torch.nn.Linear(6, 2)
    )
    report = audit(model.eval(), (sample(1, 3, 8, 8),), target=VULKAN)
    assert (report.events, report.supported_share, report.partitions) == ([], 1.0, 1)


@pytest.mark.parametrize(
    ("function", "shape", "rules"),
    [
        (lambda x: x.sum(-1), (2, 3), []),
        (lambda x: x.sum(dim=0), (2, 3), ["vulkan-reduce-keepdim"]),
        (lambda x: x.sum(keepdim=True, dim=0), (2, 3), []),
        (lambda x: x.mean(), (2, 3), ["missing-kernel"]),
        (lambda x: x.sum(), (2, 3), ["vulkan-reduce-keepdim"]),
        (lambda x: x.amax((0, 1, 2), True), (2, 3, 4), ["vulkan-reduce-dims"]),
        (lambda x: x.argmax(0, True), (2, 3, 2, 3, 2), ["vulkan-reduce-texture"]),
        (lambda x: x.relu(), (2, 3, 2, 3, 2), ["vulkan-float-ops"]),
        (lambda x: F.interpolate(x, size=(2, 20000)), (1, 1, 2, 2), ["vulkan-texture"]),
        (lambda x: x.bfloat16(), (2,), ["vulkan-dtypes"]),
        (lambda x: x * x.sum(-1).item(), (2,), ["missing-kernel"]),
        (lambda x: F.silu(F.layer_norm(x, (3,))), (2, 3), []),
        (lambda x: x.t().erf(), (2, 3), ["missing-kernel"]),
    ],
)
def test_vulkan_conditions(function, shape, rules):
    assert rules_met(export(function, sample(*shape))) == rules


def test_composite_is_judged_by_the_ops_inside_it():
    program = export(lambda x: F.conv2d(x, x), sample(2, 3, 4, 4))
    (event,) = audit(program, target=VULKAN).events
    assert (event.op, event.details["lowered_op"]) == ("aten.conv2d.default", "aten.convolution.default")
    assert rules_met(program.run_decompositions()) == [event.rule] == ["vulkan-conv-batch"]
    assert rules_met(program, ignore="vulkan-conv-batch") == []


def test_metal_keeps_linear_and_attention_whole():
    def block(x):
        return F.scaled_dot_product_attention(x, x, x), F.linear(x[0, 0], x[0, 0], x[0, 0, :, 0])

    assert rules_met(export(block, sample(1, 2, 4, 64)), METAL) == []
    assert rules_met(export(block, sample(1, 2, 4, 80)), METAL) == ["et-metal-attention-head-size"]


def test_nodes_inside_control_flow_and_no_grad_regions():
    def function(x):
        with torch.no_grad():
            x = x.erf()
        return torch.cond(x.sum(-1) > 0, lambda x: x.cumsum(0), lambda x: x.sin(), (x,))

    events = audit(export(function, sample(4)), target=VULKAN).events
    assert [event.op for event in events] == ["aten.erf.default", "aten.cumsum.default"]


@pytest.mark.parametrize("through_a_file", [False, True])
@pytest.mark.parametrize(("most", "is_reported"), [(16384, False), (16385, True), (None, True)])
def test_symbolic_size_that_may_break_a_limit(most, is_reported, through_a_file):
    program = export(lambda x: x.flip(0), sample(8), dynamic=({0: Dim("length", max=most)},))
    program = reloaded(program) if through_a_file else program
    (size,) = next(iter(program.graph.nodes)).meta["val"].shape
    environment = size.node.shape_env
    before = list(environment.guards), dict(environment.var_to_range)
    events = audit(program, target=VULKAN).events
    assert [event.details["condition"] for event in events] == [f"{size} > 16384"] * is_reported
    assert (list(environment.guards), dict(environment.var_to_range)) == before


def test_size_that_depends_on_data_is_reported():
    program = export(lambda x: x.nonzero().float().flip(0), sample(20000))
    assert [event.rule for event in audit(program, target=VULKAN).events if "flip" in event.op] == ["vulkan-texture"]


@pytest.mark.parametrize("decomposed", [False, True])
def test_rewrite_upcasts_and_the_result_saves_loads_and_lowers(logits, decomposed):
    def function(x):
        return sampler(x), *x.t().max(0), x.argmin()

    program = export(function, logits, dynamic=({0: Dim("batch", min=1, max=64)},))
    program = program.run_decompositions() if decomposed else program
    code = program.graph_module.code
    rewritten = rewrite(program, target=METAL)
    assert program.graph_module.code == code and len(rules_met(program, METAL)) == 3
    for version in (rewritten, reloaded(rewritten), rewritten.run_decompositions()):
        assert rules_met(version, METAL) == []
        for batch in (logits, logits[:1], logits.repeat(3, 1)):
            torch.testing.assert_close(version.module()(batch), function(batch), rtol=0, atol=0)


def test_rewrite_reaches_into_composites_writes_and_branches(rule_file):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(sample(4, 4, dtype=torch.bfloat16))
            self.register_buffer("total", torch.zeros(4, dtype=torch.bfloat16))

        def forward(self, input):
            self.total.add_(input[0])
            return torch.cond(input.sum() > 0, torch.argmax, torch.argmin, (input @ self.weight,)), self.total * 1

    rules = rule_file('ops = ["aten.mm", "aten.add"]', 'dtypes = ["bfloat16"]', 'action = "upcast"')
    x, model = sample(2, 4, dtype=torch.bfloat16), Model()
    assert len(audit(Model(), (x,), target=METAL, rules=rules).events) == 4
    rewritten = rewrite(Model(), (x,), target=METAL, rules=rules)
    assert rules_met(rewritten, METAL, rules=rules) == []
    module = rewritten.module()
    for inputs in (x, -x, x):
        torch.testing.assert_close(module(inputs), model(inputs))


def test_rewrite_leaves_a_node_whose_remedy_would_fix_a_symbolic_size(rule_file):
    rules = rule_file('ops = ["aten.mm"]', 'predicate = "long_inner_dim"', 'action = "chunk"')
    x, options = sample(16, 40000), {"target": VULKAN, "rules": rules}
    fixed = rewrite(export(lambda x: x @ x.t(), x), **options)
    assert "test-rule" not in rules_met(fixed, rules=rules)
    torch.testing.assert_close(fixed.module()(x), x @ x.t(), rtol=1e-4, atol=1e-2)
    dynamic = rewrite(export(lambda x: x @ x.t(), x, dynamic=({1: Dim("inner")},)), **options)
    assert rules_met(dynamic, rules=rules) == ["test-rule"]
    torch.testing.assert_close(dynamic.module()(x[:, :9]), x[:, :9] @ x[:, :9].t())


def test_operator_support_leaves_the_argmax_on_the_cpu(logits, caplog):
    program = export(sampler, logits)
    with caplog.at_level(logging.INFO, "dispatchguard"):
        fused = partitioner(program, OperatorSupport(METAL)).partition_and_fuse()
    assert [node.target for node in fused.graph.nodes if node.op == "call_function"] == [torch.ops.aten.argmax.default]
    assert torch.equal(fused(logits)[0], sampler(logits))
    (message,) = (record.message for record in caplog.records if record.name == "dispatchguard")
    assert "skips argmax at" in message and "et-metal-argmax-bfloat16" in message and "bfloat16[3, 5000]" in message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.erf(),
        lambda x: x.sin().erf().cos().erf().exp(),
        lambda x: x.sin().erf() + x.cos().erf(),
        lambda x: (x.sin(), x.erf().cos()),
        lambda x: x.sin() + x.sin().erf().cos().erf(),
        lambda x: x.sin().sort()[0].cos(),
    ],
)
def test_partitions_are_as_many_as_torch_makes(function):
    program = export(function, sample(4))
    made = partitioner(program, OperatorSupport(VULKAN)).propose_partitions()
    assert audit(program, target=VULKAN).partitions == len(made)


def test_mistakes_get_clear_errors(program):
    with pytest.raises(GuardError, match=r"unknown target 'executorch-vulcan'.*did you mean 'executorch-vulkan'"):
        audit(program, target="executorch-vulcan")
    with pytest.raises(GuardError, match="needs a tuple of example inputs"):
        rewrite(Function(sampler), target=METAL)
    with pytest.raises(GuardError, match="not str"):
        audit("model.pt2", target=METAL)
    with pytest.raises(RuleError, match="cannot ignore"):
        OperatorSupport(METAL, ignore="nothing")
    bare = torch.fx.symbolic_trace(lambda x: torch.ops.aten.sin.default(x))
    with pytest.raises(GuardError, match="unknown shape"):
        CapabilityBasedPartitioner(bare, OperatorSupport(METAL)).propose_partitions()


def test_command(program, tmp_path, capsys):
    path = tmp_path / "model.pt2"
    torch.export.save(program, path)
    assert main(["audit", str(path), "--target", METAL]) == 1
    assert "aten.argmax.default | bfloat16[3,5000] | upcast" in capsys.readouterr().out
    assert main(["audit", str(path), "--target", METAL, "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed == audit(program, target=METAL).to_dict() and printed["version"] == 1
    torch.export.save(rewrite(program, target=METAL), path)
    assert main(["audit", str(path), "--target", METAL]) == 0
    assert "(100%), in 1 partition" in capsys.readouterr().out


@pytest.mark.parametrize("damage", ["absent", "folder", "empty", "cut short", "weights"])
def test_command_on_a_bad_file(program, tmp_path, capsys, damage):
    path = tmp_path / "model.pt2"
    if damage == "folder":
        path.mkdir()
    elif damage == "weights":
        torch.save({"weight": torch.ones(2)}, path)
    elif damage != "absent":
        torch.export.save(program, path)
        path.write_bytes(path.read_bytes()[: 500 * (damage == "cut short")])
    assert main(["audit", str(path), "--target", METAL]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and str(path) in printed.err and "Traceback" not in printed.err
