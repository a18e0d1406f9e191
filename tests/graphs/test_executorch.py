"""The packs against ExecuTorch itself: `pip install executorch==1.4.1`, then `pytest -m slow -s` for the counts."""

import itertools
import operator
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from graph_models import Logits, export
from support import sample

import dispatchguard
from dispatchguard._torch.fx import operator_behind

pytestmark = pytest.mark.slow
VULKAN = "executorch-vulkan"


@pytest.fixture(scope="module")
def exir():
    return pytest.importorskip("executorch.exir")


def partition(exir, program):
    """The Edge graph's op nodes, each with whether the real partitioner takes it; the fused ones; the partitions."""
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.backends.vulkan.patterns import get_all_fusable_subgraphs

    partitioner = VulkanPartitioner()
    config = exir.EdgeCompileConfig(_check_ir_validity=False, preserve_ops=partitioner.ops_to_not_decompose(program)[0])
    edge = exir.to_edge(program, compile_config=config).exported_program()
    fused = {node for match in get_all_fusable_subgraphs(edge.graph_module) for node in match.all_nodes}
    partitions = len(partitioner.partition(edge).partition_tags)
    nodes = [node for node in edge.graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
    return {node: "delegation_tag" in node.meta for node in nodes}, fused, partitions


def differences(taken):
    support = dispatchguard.OperatorSupport(VULKAN)
    return [node for node, is_taken in taken.items() if support.is_node_supported({}, node) != is_taken]


SHAPES = [
    (5,),
    (70000,),
    (1, 7),
    (3, 4),
    (2, 16385),
    (2, 65536),
    (2, 65537),
    (16385, 16385),
    (2, 3, 4),
    (2049, 3, 4),
    (8193, 3, 4),
    (2, 20000, 4),
    (2, 3, 20000),
    (1, 2, 3, 4),
    (64, 64, 3, 4),
    (64, 129, 3, 4),
    (2, 3, 2, 3, 2),
]


def dim_choices(op, rank):
    singles = [*range(rank), -1]
    if op.startswith("arg"):
        return [None, *singles]
    several = [list(dims) for count in range(2, rank + 1) for dims in itertools.combinations(range(rank), count)]
    return [[], *([None] if op in ("sum", "mean") else []), *([dim] for dim in singles), *several]


@pytest.mark.parametrize("op", ["sum", "mean", "amax", "amin", "argmax", "argmin"])
def test_every_reduction_agrees_with_the_vulkan_partitioner(exir, op):
    cases = [(s, dim, keepdim) for s in SHAPES for dim in dim_choices(op, len(s)) for keepdim in (False, True)]

    def reductions(*inputs):
        return [getattr(torch, op)(inputs[SHAPES.index(shape)], dim, keepdim) for shape, dim, keepdim in cases]

    program = export(reductions, *map(torch.empty, SHAPES))
    taken, _, _ = partition(exir, program)
    assert differences(taken) == []
    flagged = {event.details["node"] for event in dispatchguard.audit(program, target=VULKAN).events}
    audited = [node.name not in flagged for node in program.graph.output_node().args[0]]
    assert [case for case, ours, real in zip(cases, audited, taken.values(), strict=True) if ours != real] == []
    print(f"\n{op}: {audited.count(True)} delegated and {audited.count(False)} not, all as audited")
    assert set(audited) == {True, False}


def lowered_name(name):
    return name.replace("_copy.", ".").replace("dim_order_ops._to_dim_order", "aten._to")


def models():
    import real_models
    import transformers

    tokens = real_models.tokens("cpu")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    return {
        "distilgpt2": lambda: (Logits(real_models.distilgpt2(pretrained=False), use_cache=False), tokens),
        "resnet18": lambda: (Logits(real_models.resnet18()), sample(1, 3, 224, 224)),
        "resnet18-batch": lambda: (Logits(real_models.resnet18()), sample(2, 3, 224, 224)),
        "whisper-encoder": lambda: (real_models.whisper_tiny(pretrained=False).get_encoder(), sample(1, 80, 3000)),
        "llama": lambda: (
            Logits(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval(), use_cache=False),
            tokens,
        ),
    }


@pytest.mark.parametrize("name", ["distilgpt2", "resnet18", "resnet18-batch", "whisper-encoder", "llama"])
def test_model_agrees_with_the_vulkan_partitioner(exir, name):
    pytest.importorskip("transformers")
    model, example = models()[name]()
    program = torch.export.export(model, (example,))
    report = dispatchguard.audit(program, target=VULKAN)
    taken, fused, partitions = partition(exir, program)
    skipped = Counter(
        lowered_name(operator_behind(node.target).name) for node, is_taken in taken.items() if not is_taken
    )
    flagged = Counter(lowered_name(e.details["lowered_op"]) for e in report.events for _ in range(e.count))
    print(f"\n{name}: {len(taken)} Edge nodes, {skipped.total()} skipped, {partitions} partitions, {len(fused)} fused")
    assert differences(taken) == []
    assert flagged == skipped
    assert report.partitions == partitions


def test_other_conditions_agree_with_the_vulkan_partitioner(exir):
    def mixture(image, batch, line, wide, table, index, flags, deep, grid):
        return [
            F.conv2d(image, image[:, :, :3, :3]),
            F.conv2d(batch, image[:, :, :3, :3]),
            F.conv1d(line, line[:, :, :3]),
            F.conv_transpose1d(line, line.transpose(0, 1)),
            *(F.conv1d(wide, wide[:, :, :taps]) for taps in (1, 3)),
            wide.flip(0),
            line.flip(0),
            F.max_pool2d(image, 2),
            F.interpolate(image, scale_factor=2.0),
            F.interpolate(image, size=(2, 20000)),
            F.embedding(index, table),
            F.embedding(index, table.long()),
            table[index],
            table[0][index],
            torch.where(flags, table[0], table[1]),
            torch.where(flags, index, index),
            *(deep.relu(), deep + deep, deep.softmax(0), torch.cat([deep, deep]), deep.permute(4, 3, 2, 1, 0)),
            *(table.bfloat16(), table.double(), index.abs(), ~flags, ~index, flags | flags, table.erf()),
            *(F.grid_sample(image, grid, padding_mode=mode, align_corners=True) for mode in ("border", "zeros")),
        ]

    floats = [sample(*shape) for shape in ((1, 2, 8, 8), (2, 2, 8, 8), (1, 2, 8), (1, 2, 20000), (4, 4))]
    others = torch.arange(4), torch.ones(4, dtype=torch.bool), sample(2, 2, 2, 2, 2), sample(1, 3, 3, 2)
    taken, _, _ = partition(exir, export(mixture, *floats, *others))
    assert differences(taken) == []
    assert Counter(taken.values())[False] >= 15


def test_rewritten_sampler_lowers(exir):
    logits = sample(1, 5000, dtype=torch.bfloat16)
    rewritten = dispatchguard.rewrite(export(lambda x: x.argmax(-1), logits), target="executorch-metal")
    edge = exir.to_edge(rewritten)
    (argmax,) = (node for node in edge.exported_program().graph.nodes if "argmax" in str(node.target))
    assert argmax.args[0].meta["val"].dtype == torch.float32
    assert torch.equal(edge.exported_program().module()(logits), logits.argmax(-1))
    assert edge.to_executorch().buffer
