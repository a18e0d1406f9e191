"""Along each axis, the CPU's result for a narrowed call is a slice of its result for the whole call."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.ops.axes import Axis, axes_of, narrowed
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS

aten = torch.ops.aten


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def call_of(op, *args, **kwargs):
    return Call(operator_of(op), args, kwargs)


def results_of(call):
    call = call.map_tensors(lambda argument, tensor: tensor.detach().clone())
    results = MPS_ONLY_CPU_KERNELS.get(call.op.packet, Call.run)(call)
    return results if isinstance(results, tuple) else (results,)


def assert_slices_agree(call, depth=2):
    whole = results_of(call)
    for axis in axes_of(call):
        start = axis.size // 2
        part = narrowed(call, axis, start, axis.size - start)
        results = results_of(part)
        for position, dim in axis.results.items():
            if whole[position] is not None:
                expected = whole[position].chunk(axis.size, dim)[start:]
                assert len(expected) == axis.size - start
                expected = torch.cat(expected, dim)
                torch.testing.assert_close(results[position], expected, equal_nan=True, msg=f"{call}: {axis}")
        if depth > 1:
            assert_slices_agree(part, depth - 1)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = call_of(op, *args, **kwargs or {})
        copy = axes_of(call) and call.map_tensors(lambda argument, tensor: tensor.detach().clone())
        result = op(*args, **kwargs or {})
        self.calls += [copy] if copy else []
        return result


X, IMAGES, LABELS = rand(4, 5, 6), rand(3, 4, 5, 6), torch.tensor([1, 0, 3, 2])
QKV = rand(2, 4, 5, 8), rand(2, 4, 7, 8), rand(2, 4, 7, 8).flip(0)
MPS_ATTENTION = aten._scaled_dot_product_attention_math_for_mps.default
CALLS = [
    (call_of(aten.add.Tensor, rand(4, 1, 6), rand(5, 1)), [4, 5, 6]),
    (call_of(aten.add.out, X, rand(6), out=rand(4, 5, 6)), [4, 5, 6]),
    (call_of(aten.add.out, X, rand(6), out=rand(0)), [4, 5, 6]),
    (call_of(aten.eq_.Scalar, X, 2), [4, 5, 6]),
    (call_of(aten.copy_.default, X, rand(5, 1)), [4, 5, 6]),
    (call_of(aten.fill_.Tensor, X, rand()), [4, 5, 6]),
    (call_of(aten.where.self, X > 0, rand(6), rand()), [4, 5, 6]),
    (call_of(aten.native_dropout.default, X, 0.5, False), [4, 5, 6]),
    (call_of(aten.addmm.default, rand(5), rand(3, 4), rand(4, 5)), [3, 5]),
    (call_of(aten.baddbmm_.default, rand(2, 3, 5), rand(2, 3, 4), rand(2, 4, 5)), [2, 3, 5]),
    (call_of(aten.linear.default, X, rand(3, 6), rand(3)), [4, 5, 3]),
    (call_of(aten.linear_backward.default, X, rand(4, 5, 3), rand(3, 6), [True] * 3), [4, 5, 6, 3]),
    (call_of(aten.linear_backward.default, X, rand(4, 5, 3), rand(3, 6), [False, True, True]), [3, 6]),
    (call_of(aten._mps_convolution.default, IMAGES, rand(2, 4, 3, 3), rand(2), [0, 0], [1, 1], [1, 1], 1), [3, 2]),
    (call_of(MPS_ATTENTION, *QKV, rand(2, 1, 5, 7) > -1), [2, 4, 5]),
    (call_of(MPS_ATTENTION, *QKV, None, 0.0, True), [2, 4]),
    (call_of(MPS_ATTENTION, QKV[0], QKV[1][:, :2], QKV[2][:, :2], enable_gqa=True), [2, 2, 5]),
    (call_of(aten.native_group_norm.default, IMAGES, rand(4), rand(4), 3, 4, 30, 2, 1e-5), [3, 2]),
    (call_of(aten.index.Tensor, X, [None, LABELS[:3]]), [4, 3, 6]),
    (call_of(aten.index.Tensor, X, [LABELS[:2, None], LABELS[:3]]), [2, 3, 6]),
    (call_of(aten.index_put.default, X, [None, LABELS[:3]], rand(3, 1)), [4, 6]),
    (call_of(aten._fused_rms_norm.default, X, [6], rand(6), 1e-5), [4, 5]),
    (call_of(aten.max.dim_max, X, 1, max=rand(4, 6), max_values=rand(4, 6).long()), [4, 6]),
    (call_of(aten.sum.dim_IntList, X, [0, -1], True), [5]),
    (call_of(aten.cat.default, [X, rand(0), rand(4, 2, 6)], 1), [4, 6]),
    (call_of(aten.index_select.default, X, 1, LABELS[:3]), [4, 3, 6]),
]


@pytest.mark.parametrize(("call", "sizes"), CALLS, ids=lambda value: getattr(value, "op", "") and value.op.name)
def test_calls(call, sizes):
    if call.kwargs.keys() - call.op.arguments.keys():
        pytest.skip("this torch lacks an argument")
    assert [axis.size for axis in axes_of(call)] == sizes
    assert_slices_agree(call)


LAYERS = {
    "convolution": lambda x: F.conv2d(x, rand(2, 4, 3, 3).requires_grad_(), rand(2).requires_grad_()),
    "convolution transposed": lambda x: F.conv_transpose2d(x, rand(4, 2, 3, 3).requires_grad_(), rand(2)),
    "convolution depthwise": lambda x: F.conv2d(x, rand(4, 1, 3, 3).requires_grad_(), rand(4), groups=4),
    "convolution grouped": lambda x: F.conv2d(x, rand(6, 2, 3, 3).requires_grad_(), groups=2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(0), x, rand(5, 5)),
    "layer_norm": lambda x: F.layer_norm(x, (5, 6), rand(5, 6).requires_grad_()),
    "group_norm": lambda x: F.group_norm(x, 2, rand(4).requires_grad_()),
    "batch_norm training": lambda x: F.batch_norm(x, rand(4), rand(4).abs(), rand(4).requires_grad_(), training=True),
    "batch_norm": lambda x: F.batch_norm(x, rand(4), rand(4).abs(), rand(4).requires_grad_()),
    "softmax": lambda x: x.softmax(1),
    "pool": lambda x: F.max_pool2d(x, 2),
    "upsample": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
    "grid_sampler": lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
    "embedding": lambda x: F.embedding(LABELS, x[0, 0]),
    "nll_loss": lambda x: F.nll_loss(x[0, 0, :4], LABELS, reduction="none"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients(name):
    with Recorder() as recorder:
        LAYERS[name](IMAGES.clone().requires_grad_()).square().sum().backward()
    calls = [call for call in recorder.calls if name.split()[0] in call.op.name]
    assert ["backward" in call.op.name for call in calls] == [False, True]
    for call in calls:
        assert_slices_agree(call)


def test_an_operand_that_broadcasts_is_not_cut():
    call = call_of(aten.add.out, rand(4, 1), rand(3), out=rand(4, 3))
    assert axes_of(call) == [
        Axis(4, {("self", 0): 0, ("out", 0): 0}, {0: 0}, label=-2),
        Axis(3, {("other", 0): 0, ("out", 0): 1}, {0: 1}, label=-1),
    ]


def test_a_narrowed_call_leaves_an_out_tensor_of_another_shape_alone():
    call = call_of(aten.neg.out, X, out=(out := rand(0)))
    assert narrowed(call, axes_of(call)[0], 0, 2).run().shape == (2, 5, 6)
    assert out.shape == (0,)


@pytest.mark.parametrize(
    "call",
    [
        call_of(aten.add.Tensor, rand(4, 3), rand(2, 3)),
        call_of(aten.add_.Tensor, rand(1, 3), rand(2, 3)),
        call_of(aten.add.Tensor, X.to_sparse(), X.to_sparse()),
        call_of(aten.bmm.default, rand(2, 3, 4), rand(1, 4, 5)),
        call_of(aten.mm.default, rand(3, 4), rand(5, 6)),
        call_of(aten.equal.default, X, X),
        call_of(aten.sum.default, X),
        call_of(aten.cumsum.default, X, 3),
        call_of(aten.roll.default, X, [1]),
        call_of(aten.cat.default, []),
        call_of(aten.native_dropout.default, X, 0.5, True),
        call_of(MPS_ATTENTION, *QKV, None, 0.5),
        call_of(aten.nonzero.default, X),
        call_of(aten.index.Tensor, X, [X[:, 0, 0] > 0]),
        call_of(aten.index.Tensor, X, [LABELS, None, LABELS]),
    ],
    ids=str,
)
def test_calls_without_axes(call):
    assert axes_of(call) == []


@pytest.mark.slow
def test_opinfo_samples():
    from dispatchguard._torch.opinfo import ENTRIES, tree_leaves

    checked, failures = set(), {}
    for name, entry in ENTRIES.items():
        if torch.float64 not in entry.supported_dtypes("cpu") or "empty" in name or "jiterator" in name:
            continue
        samples = list(entry.sample_inputs("cpu", torch.float64, requires_grad=entry.supports_autograd))
        for sample in samples[:: len(samples) // 24 + 1]:
            with Recorder() as recorder:
                try:
                    outputs = tree_leaves(entry.op(sample.input, *sample.args, **sample.kwargs))
                    sum(out.square().sum().real for out in outputs if getattr(out, "requires_grad", False)).backward()
                except (RuntimeError, AttributeError, TypeError):  # no gradient
                    pass
            for call in recorder.calls:
                if (signature := (call.op, str(call), str(axes_of(call)))) not in checked:
                    checked.add(signature)
                    try:
                        assert_slices_agree(call, depth=1)
                    except (AssertionError, RuntimeError, IndexError) as error:
                        failures[call.op.name] = f"{name}: {error}"
    assert not failures, "\n".join(failures.values())
    assert len({op for op, *_ in checked}) > 250
