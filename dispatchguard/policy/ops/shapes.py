"""The shape of an op's main result, from metadata alone.

Meta kernels would be slower by up to three orders of magnitude, and some of them import Dynamo.
A function returns None where only the data can tell.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import ceil, prod
from typing import Any

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.ops.call import Call

Shape = Sequence[int]
ShapeFunction = Callable[[Call], Shape | None]


def span(shape: Shape, strides: Sequence[int]) -> int:
    """Elements of storage from the first that a tensor uses to the last."""
    return 0 if 0 in shape else 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def attention_scores(call: Call) -> int:
    """Elements of the score matrix that attention may build: one for each query and key, in each head."""
    return prod(call["query"].shape[:-1]) * call["key"].shape[-2]


def _broadcast(*shapes: Shape) -> list[int]:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return [0 if 0 in column else max(column) for column in columns][::-1]


def _with(shape: Shape, dim: int, size: int) -> list[int]:
    changed = list(shape) or [1]
    changed[dim] = size
    return changed


def _steps(call: Call) -> float:
    return (call["end"] - (call.get("start") or 0)) / (call["step"] if "step" in call.op.arguments else 1)


def _eye(call: Call) -> Shape:
    return call["n"], call["m" if "m" in call.op.arguments else "n"]


def _triangle_indices(call: Call) -> Shape:
    rows, columns, offset = call["row"], call["col"], call["offset"]
    if call.op.packet == "aten.triu_indices":
        rows, columns, offset = columns, rows, -offset

    def corner(side: int) -> int:
        return max(side, 0) * (max(side, 0) + 1) // 2

    reach = rows + offset
    return 2, corner(reach) - corner(reach - rows) - corner(reach - columns) + corner(reach - rows - columns)


def _repeat(call: Call) -> Shape:
    pairs = zip_longest(reversed(call["self"].shape), reversed(call["repeats"]), fillvalue=1)
    return [size * times for size, times in pairs][::-1]


def _cat(call: Call) -> Shape:
    shapes, dim = [shape for tensor in call["tensors"] if (shape := tensor.shape) != (0,)], call["dim"]
    return _with(shapes[0], dim, sum([shape[dim] for shape in shapes])) if shapes else (0,)


def _pad(call: Call) -> Shape:
    shape, pads = list(call["self"].shape), call.args[1] if len(call.args) > 1 else ()
    for at in range(len(pads) // 2):
        shape[-1 - at] += pads[2 * at] + pads[2 * at + 1]
    return shape


def _resampled(call: Call) -> Shape:
    return *call["self"].shape[: -len(call["output_size"])], *call["output_size"]


def _per_dim(values: Sequence[int], count: int) -> Sequence[int]:
    return values if len(values) == count else list(values[:1]) * count


def _windows(sizes: Shape, kernel: Shape, call: Call) -> list[int]:
    strides, paddings, dilations = call["stride"], call["padding"], call["dilation"]
    extras = call["output_padding"] if call.get("transposed") else None
    counts = []
    for dim, size in enumerate(sizes):  # a list of one value stands for every dimension
        stride, padding = strides[dim % len(strides)], 2 * paddings[dim % len(paddings)]
        span = dilations[dim % len(dilations)] * (kernel[dim % len(kernel)] - 1) + 1
        if extras is None:
            counts.append((size + padding - span) // stride + 1)
        else:
            counts.append((size - 1) * stride - padding + span + extras[dim % len(extras)])
    return counts


def _convolution(call: Call) -> Shape:
    image, weight = call["input"].shape, call["weight"].shape
    channels = weight[1] * call["groups"] if call["transposed"] else weight[0]
    return image[0], channels, *_windows(image[2:], weight[2:], call)


def _im2col(call: Call) -> Shape:
    *batch, channels, height, width = call["self"].shape
    kernel = _per_dim(call["kernel_size"], 2)
    return *batch, channels * prod(kernel), prod(_windows((height, width), kernel, call))


def _col2im(call: Call) -> Shape:
    *batch, rows, _ = call["self"].shape
    return *batch, rows // prod(_per_dim(call["kernel_size"], 2)), *call["output_size"]


def _pixel_shuffle(call: Call) -> Shape:
    *batch, channels, height, width = call["self"].shape
    factor = call["upscale_factor"]
    return *batch, channels // factor**2, height * factor, width * factor


def _product(left: str, right: str) -> ShapeFunction:
    return lambda call: (*call[left].shape[:-1], call[right].shape[-1])


def _one_dim(name: str) -> ShapeFunction:
    return lambda call: None if call.get(name) is None else (call[name],)


def _each(names: str, shape: ShapeFunction) -> dict[str, ShapeFunction]:
    return dict.fromkeys(names.split(), shape)


# Sizes come from arguments or from sums, so a result can be empty or too long when no operand is.
_SIZED: dict[str, ShapeFunction] = {
    "arange": lambda call: (ceil(_steps(call)),),
    "range": lambda call: (int(_steps(call)) + 1,),
    "eye": _eye,
    "repeat": _repeat,
    "cat": _cat,
    "im2col": _im2col,
    "col2im": _col2im,
    "pixel_shuffle": _pixel_shuffle,
    **_each("convolution _convolution", _convolution),
    "repeat_interleave": _one_dim("output_size"),
    "histc": _one_dim("bins"),
    "bincount": lambda call: (max(call["minlength"], 1),),  # at least
    "topk": lambda call: _with(call["self"].shape, call["dim"], call["k"]),
    "multinomial": lambda call: _with(call["self"].shape, -1, call["num_samples"]),
    "lu_unpack": lambda call: None if call["unpack_pivots"] else (0,),
    "nonzero_static": lambda call: (call["size"], call["self"].dim()),
    "_pdist_forward": lambda call: (len(call["self"]) * (len(call["self"]) - 1) // 2,),
    "_fft_c2r": lambda call: _with(call["self"].shape, call["dim"][-1], call["last_dim_size"]),
    **_each("unfold_backward slice_backward select_backward", lambda call: call["input_sizes"]),
    "embedding_dense_backward": lambda call: (call["num_weights"], call["grad_output"].shape[-1]),
    **_each("tril_indices triu_indices", _triangle_indices),
    **_each("linspace logspace", _one_dim("steps")),
    **_each("randperm fft_fftfreq", _one_dim("n")),
    **_each("bartlett_window blackman_window hamming_window hann_window kaiser_window", _one_dim("window_length")),
    **_each("zeros ones full rand randn randint normal new_zeros new_ones new_full", lambda call: call.get("size")),
    **_each("constant_pad_nd", _pad),
    **{f"{kind}_pad{rank}d": _pad for kind in ("reflection", "replication") for rank in (1, 2, 3)},
}
# Sizes come from operands, so only the number of elements can grow.
_COMBINED: dict[str, ShapeFunction] = {
    **_each("mm bmm", _product("self", "mat2")),
    "addmm": _product("mat1", "mat2"),
    "baddbmm": _product("batch1", "batch2"),
    "linear": lambda call: (*call["input"].shape[:-1], *call["weight"].shape[:-1]),
    "embedding": lambda call: (*call["indices"].shape, call["weight"].shape[-1]),
    "index_select": lambda call: _with(call["self"].shape, call["dim"], call["index"].numel()),
}


# A gradient is the size of a tensor that exists, and the ops inside it need no hook in front of them.
SIZED_OPS = frozenset(f"aten.{name}" for name in _SIZED if not name.endswith("_backward"))


def _pointwise(call: Call) -> Shape:
    return _broadcast(*(tensor.shape for tensor in call.operands))


def _aten_name(op: Operator) -> str:
    return op.packet.removeprefix("aten.")


def sized_result(op: Operator) -> ShapeFunction | None:
    name = _aten_name(op)
    if name in _SIZED:
        return _SIZED[name]
    if op.namespace != "aten" or op.is_view:
        return None
    if "input_size" in op.arguments and name.endswith("_backward"):
        return lambda call: call["input_size"]
    return _resampled if {"self", "output_size"} <= op.arguments.keys() else None


def shape_function(op: Operator) -> ShapeFunction | None:
    return sized_result(op) or _COMBINED.get(_aten_name(op)) or (_pointwise if "pointwise" in op.tags else None)


def result_shape(call: Call, shape_of: ShapeFunction | None) -> Shape | None:
    """The main result's shape, or None if it is unknown. Bad arguments give None: the op has the better error."""
    try:
        shape: Any = shape_of and shape_of(call)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return None if shape is None or any(size < 0 for size in shape) else shape
