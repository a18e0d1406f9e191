"""An on-device remedy gives the CPU's values, strides, aliasing and errors, or declines and leaves all as it was."""

import pytest
import torch
from support import sample
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.names import aten as named
from dispatchguard.policy.rules.schema import Entry, Rule
from dispatchguard.remedies.device.actions import ON_DEVICE
from dispatchguard.remedies.device.recipes import Recipes

aten = torch.ops.aten


def call_of(op, *args, **kwargs):
    return Call(operator_of(op), args, kwargs)


def rule(action, **parameters):
    return Rule(id="test", reason="A test.", ops=["any"], action=action, parameters=parameters)


def copied(call):
    """With the same strides and the same sharing of storage."""
    storages = {}

    def copy(argument, tensor):
        key = tensor.untyped_storage().data_ptr()
        if key not in storages or not key:
            storages[key] = tensor.untyped_storage().clone()
        fresh = torch.empty(0, dtype=tensor.dtype)
        fresh.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        return fresh.conj() if tensor.is_conj() else fresh

    return call.map_tensors(copy)


def outcome(call, run):
    """The results, then the operands as the call left them. Or the type of its error."""
    call = copied(call)
    try:
        result = run(call)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return type(error)
    return result if result is NotImplemented else [*tensors_in(result), *(tensor for _, tensor in call.tensors)]


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def is_served_like_the_cpu(action, call, tolerance=None, **parameters):
    actual = outcome(call, lambda call: ON_DEVICE[action](call, rule(action, **parameters)))
    if actual is NotImplemented:
        return False
    expected = outcome(call, Call.run)
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
    else:
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)
        assert list(map(strides, actual)) == list(map(strides, expected))
    return True


def channels_last(*shape):
    return sample(*shape).contiguous(memory_format=torch.channels_last)


TURNED, IMAGES, ROWS = sample(4, 5, 6).permute(2, 0, 1), channels_last(3, 4, 6, 5), torch.tensor([3, 0, 0, 2])
GEOMETRY = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
NORM = sample(4), sample(4, seed=1), sample(4, seed=2), sample(4).abs()
SERVED = {
    "contiguous chunk": [
        call_of(aten.mul.Tensor, TURNED, sample(2)[1]),
        call_of(aten.add.Tensor, sample(5).expand(6, 4, 5), TURNED),
        call_of(aten.add.Tensor, sample(4, 5).half().expand(6, 4, 5), TURNED),
        call_of(aten.div.Tensor, (TURNED[0] > 0).expand(6, 4, 5), TURNED > 0),
        call_of(aten.add.out, TURNED, TURNED, out=sample(0)),
        call_of(aten.add.out, TURNED, TURNED, out=sample(6, 4, 10)[..., ::2]),
        call_of(aten.add_.Tensor, TURNED, sample(5)),
        call_of(aten.mul_.Tensor, TURNED, TURNED),
        call_of(aten.exp.default, torch.complex(TURNED, TURNED).contiguous().conj()),
        call_of(aten.masked_fill.Scalar, TURNED, TURNED > 0, 1),
        call_of(aten._to_copy.default, TURNED[::2], dtype=torch.float64),
        call_of(aten.clone.default, TURNED, memory_format=torch.contiguous_format),
        call_of(aten.sort.default, TURNED, 1),
        call_of(aten.max.dim_max, TURNED, 1, max=sample(0), max_values=sample(0).long()),
        call_of(aten._softmax.default, TURNED, 1, False),
        call_of(aten.cat.default, [IMAGES, IMAGES], 1),
        call_of(aten.roll.default, IMAGES, [1], [2]),
        call_of(aten.roll.default, IMAGES, [6], [2]),
        call_of(aten.native_batch_norm.default, sample(2, 3, 4, 1).permute(0, 2, 3, 1), *NORM, True, 0.1, 1e-5),
        call_of(aten.embedding.default, sample(30, 9).T, ROWS),
        call_of(aten.max_pool2d_with_indices.default, IMAGES, [2, 2]),
        call_of(aten.upsample_nearest2d_backward.default, IMAGES, [6, 5], [3, 4, 3, 3]),
        call_of(aten.convolution.default, IMAGES, sample(2, 4, 1, 1), None, [1], [0], [1], False, [0], 1),
    ],
    "decompose": [
        call_of(aten.abs.default, (TURNED * 9).int()),
        call_of(aten.clamp.Tensor, sample(5), TURNED, sample(6, 4, 5)),
        call_of(aten.sort.default, TURNED, 0),
        call_of(aten.convolution.default, IMAGES, sample(2, 4, 3, 3), None, *GEOMETRY),
    ],
    "upcast": [
        call_of(aten.add.Tensor, sample(5).half().expand(6, 4, 5), TURNED.half()),
        call_of(aten.add.Tensor, sample(1, 2, 1).half(), sample(1, 1, 3).half().movedim(-1, 0)),
        call_of(aten.clamp.Tensor, ROWS[0].byte(), ROWS[3].int(), ROWS > 0),
    ],
    "reinterpret": [call_of(aten.flip.default, TURNED, [0])],
}


@pytest.mark.parametrize(
    ("action", "call"),
    [(action, call) for actions, calls in SERVED.items() for action in actions.split() for call in calls],
    ids=lambda value: value if isinstance(value, str) else value.op.name,
)
def test_values_and_strides(action, call):
    assert is_served_like_the_cpu(action, call, max_elements=100 if "conv" in call.op.name else 40)


@pytest.mark.parametrize("wanted", [[True, True, True], [False, True, False]])
def test_gradients_of_parameters_are_summed_over_chunks(wanted):
    _, mean, rstd = aten.native_layer_norm(TURNED, [5], sample(5), sample(5), 1e-5)
    for call in (
        call_of(aten.native_layer_norm_backward.default, -TURNED, TURNED, [5], mean, rstd, *sample(2, 5), wanted),
        call_of(aten.convolution_backward.default, -IMAGES, IMAGES, sample(4, 4, 3, 3), [4], *GEOMETRY, wanted),
    ):
        assert is_served_like_the_cpu("chunk", call, 1e-4, max_elements=150 if "conv" in call.op.name else 10)


def test_running_statistics_are_updated_once():
    call = call_of(aten.native_batch_norm.default, IMAGES, *NORM, True, 0.1, 1e-5)
    assert is_served_like_the_cpu("chunk", call, max_elements=100)


def test_one_large_image_is_cut_across():
    call = call_of(aten.convolution.default, sample(1, 2, 40, 40), sample(2, 2, 3, 3), None, *GEOMETRY)
    assert is_served_like_the_cpu("chunk", call, 1e-4, max_elements=1000)


class Jobs(TorchDispatchMode):
    """The bytes of storage behind each operand and result of one op."""

    def __init__(self, op):
        super().__init__()
        self.op, self.sizes = op, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is self.op:
            self.sizes += [tensor.untyped_storage().nbytes() for tensor in tensors_in((args, result))]
        return result


@pytest.mark.parametrize("bound", ["elements", "bytes"])
def test_no_chunk_passes_the_limits(monkeypatch, bound):
    if bound == "bytes":
        monkeypatch.setattr("dispatchguard.remedies.device.slicing.CHUNK_BYTES", 80)
    entry = rule("chunk", **({"max_elements": 20} if bound == "elements" else {}))
    with Jobs(aten.add.Tensor) as jobs:
        ON_DEVICE["chunk"](call_of(aten.add.Tensor, sample(3, 1, 30), sample(7, 1)), entry)
    assert max(jobs.sizes) == 80


LINE, HALF = sample(60), sample(6, 6).half()
MISTAKES = [
    call_of(aten.add_.Tensor, LINE[1:], LINE[:-1]),
    call_of(aten.add_.Tensor, LINE.expand(2, 60), sample(2, 60)),
    call_of(aten.add_.Tensor, sample(1, 60), sample(2, 60)),
    call_of(aten.add.out, LINE, LINE, out=sample(0).long()),
    call_of(aten.cat.out, [LINE], out=LINE),
    call_of(aten.copy_.default, LINE[1:], LINE[:-1]),
    call_of(aten.mm.default, HALF, HALF.float()),
    call_of(aten.mm.out, HALF, HALF, out=sample(0)),
    call_of(aten.lerp.Scalar, HALF, HALF.float(), 0.5),
    call_of(aten.abs.out, ROWS, out=sample(0).double()),
    call_of(aten.reflection_pad3d.default, sample(2, 2, 2, 3, 3, 3), [1] * 6),
    call_of(aten.convolution.default, IMAGES, sample(2, 4, 9, 9), None, *GEOMETRY),
    call_of(aten.convolution.default, IMAGES, sample(6, 4, 1, 1), sample(7), *GEOMETRY),
]
EMPTY = [
    call_of(aten.copy_.default, sample(0, 4), sample(0, 4)),
    call_of(aten.cat.default, [sample(0, 4), sample(0, 4)]),
    call_of(aten.mm.default, sample(3, 0), sample(0, 50)),
    call_of(aten.mul.Tensor, sample(0, 50), sample(50)),
    call_of(aten.convolution.default, IMAGES[:0], sample(2, 4, 3, 3), None, *GEOMETRY),
    call_of(aten.linear.default, sample(2, 0), sample(3, 0), sample(3)),
]


@pytest.mark.parametrize("call", MISTAKES + EMPTY, ids=lambda call: call.op.name)
def test_mistakes_and_empty_input(call):
    assert isinstance(outcome(call, Call.run), type) == (call in MISTAKES)
    for action in ON_DEVICE.keys() - {"reinterpret"}:
        is_served_like_the_cpu(action, call, max_elements=24, max_extent=2)


@pytest.mark.parametrize(
    ("action", "call"),
    [
        ("contiguous", call_of(aten.add_.Tensor, sample(3), sample(3))),
        ("contiguous", call_of(aten.t_.default, sample(3, 4).T)),
        ("upcast", call_of(aten.add_.Tensor, sample(3), sample(3))),
        ("upcast", call_of(aten.clone.default, HALF)),
        ("chunk", call_of(aten.add_.Tensor, sample(3), sample(3))),
        ("chunk", call_of(aten.copy_.default, sample(3), sample(3, seed=1))),
        ("chunk", call_of(aten.addmm_.default, sample(3, 3), sample(3, 3), sample(3, 3))),
        ("chunk", call_of(aten.convolution.default, IMAGES, sample(2, 4, 3, 3), None, *GEOMETRY)),
        ("chunk", call_of(aten.nonzero.default, HALF)),
    ],
)
def test_a_remedy_that_is_only_tried_declines_to_change_nothing(action, call):
    before = [tensor.clone() for tensor in call.operands]
    assert ON_DEVICE[action](call, Entry(id="trial", reason="A trial.")) is NotImplemented
    torch.testing.assert_close(call.operands, before)


def test_a_call_that_cannot_be_made_small_enough_is_left_unwritten():
    call = call_of(aten.cumsum_.default, rows := sample(3, 50), 1)
    assert ON_DEVICE["chunk"](call, rule("chunk", max_elements=40)) is NotImplemented
    assert torch.equal(rows, sample(3, 50))


def test_a_second_recipe_for_an_op_is_refused():
    recipes = Recipes()
    recipes.register(named("abs neg"))(print)
    with pytest.raises(ValueError, match=r"aten\.neg already"):
        recipes.register(named("neg"))(print)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = call_of(op, *args, **kwargs or {})
        is_plain = all(tensor.layout is torch.strided and not tensor.is_neg() for _, tensor in call.tensors)
        is_repeatable = "nondeterministic_seeded" not in call.op.tags and "empty" not in call.op.packet
        if call.operands and is_plain and is_repeatable and not call.op.is_view:
            self.calls.append(copied(call))
        return op(*args, **kwargs or {})


def reordered(argument, tensor):
    order = [0, *range(2, tensor.dim()), 1] if tensor.dim() > 3 else list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])


NOT_COMPARABLE = named(
    # The CPU's kernel refuses or misreads operands in another order.
    "native_group_norm native_group_norm_backward nll_loss2d_backward _pdist_forward _pdist_backward "
    "adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward "
    "max_pool3d_with_indices max_pool3d_with_indices_backward _linalg_check_errors "
    "_scaled_dot_product_flash_attention_for_cpu_backward "
    # A result is workspace.
    "_linalg_det _linalg_slogdet _ctc_loss "
    # The result has the strides that the kernel gives for contiguous operands.
    "_fft_r2c _fft_c2c _fft_c2r _cdist_backward rot90 index"
)


@pytest.mark.slow
def test_opinfo_samples():
    from dispatchguard._torch.opinfo import ENTRIES, tree_leaves

    seen, served, failures = set(), set(), {}
    for name, entry in ENTRIES.items():
        if torch.float64 not in entry.supported_dtypes("cpu") or "jiterator" in name or "sparse" in name:
            continue
        samples = list(entry.sample_inputs("cpu", torch.float64, requires_grad=entry.supports_autograd))
        with Calls() as recorder:
            for each in samples[:: len(samples) // 12 + 1]:
                try:
                    outputs = tree_leaves(entry.op(each.input, *each.args, **each.kwargs))
                    sum(out.sum().real for out in outputs if getattr(out, "requires_grad", False)).backward()
                except (RuntimeError, AttributeError, TypeError):  # no gradient
                    pass
        for call in recorder.calls:
            # Only oneDNN, which has no float64, follows channels_last_3d.
            is_conv3d = "convolution" in call.op.name and call["weight"].dim() == 5
            if str(call) in seen or call.op.packet in NOT_COMPARABLE or is_conv3d:
                continue
            seen.add(str(call))
            first = call.tensors[0][0]
            half = max(tensor.numel() for tensor in call.operands) // 2 + 1
            only_first = call.map_tensors(lambda each, tensor: reordered(each, tensor) if each == first else tensor)  # noqa: B023
            for variant in call.map_tensors(reordered), only_first:
                for action in "contiguous", "chunk", "decompose":
                    try:
                        if is_served_like_the_cpu(action, variant, max_elements=half):
                            served.add((action, call.op))
                    except AssertionError as error:
                        failures[call.op.name, action] = f"{action} {call}: {' '.join(str(error).split())[:110]}"
    assert not failures, "\n".join(failures.values())
    assert sum(action == "chunk" for action, _ in served) > 250
