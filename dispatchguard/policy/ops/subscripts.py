"""Which dimensions of an op's operands and results belong together, written much as for `torch.einsum`.

In `"self:?mn mat1:mk mat2:kn -> mn"`, a letter names a dimension, and a result can be computed in slices along each
letter that it has. `_` is a dimension that must stay whole, and `~` all that remain. `*` is any number of leading
dimensions. `?` marks an operand that may broadcast, and `0` one that may be a placeholder of shape (0,). `N=b` says
that the argument N repeats the size of b. `%` is a dimension that is cut between groups of channels or heads. Names
that an overload lacks are ignored, and results that are left out are never slices.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from string import ascii_letters, ascii_lowercase, ascii_uppercase

import torch

from dispatchguard._torch.operators import Operator, overloads_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten

Subscripts = str | Callable[[Call], str | None]


def subscripts_of(call: Call) -> str | None:
    found = _lookup(call.op)
    return found(call) if callable(found) else found


def has_subscripts(op: Operator) -> bool:
    return _lookup(op) is not None


def is_elementwise(op: Operator) -> bool:
    return _lookup(op) is _elementwise


@cache
def _lookup(op: Operator) -> Subscripts | None:
    if op.namespace != "aten":
        return None
    name = op.packet if op.packet.endswith("__") else op.packet.removesuffix("_")
    if name in _ELEMENTWISE or _is_pointwise(op, name):
        return _elementwise
    if window := _WINDOWED.fullmatch(name):
        planes = "*" + "_" * int(window["rank"])
        return f"self,grad_output,indices:{planes} random_samples:*_ input_size=* -> {planes} {planes}"
    return next((subscripts for names, subscripts in _TABLE.items() if name in names), None)


def _is_pointwise(op: Operator, name: str) -> bool:
    """Many in-place and out= forms lack the tag that their functional form has."""
    functional = getattr(torch.ops.aten, name.removeprefix("aten."), None)
    forms = [op, *(overloads_of(functional) if functional else ())]
    is_tagged = any("pointwise" in form.tags and form.inputs() == op.inputs() for form in forms)
    return is_tagged and name not in aten("equal rrelu")


def _elementwise(call: Call) -> str:
    return ",".join(argument.name for argument in call.op.tensor_arguments) + ":?* ->" + " *" * call.op.result_count


def _convolution(call: Call) -> str | None:
    image, weight, groups = call["input" if "input" in call.op.arguments else "self"], call["weight"], call["groups"]
    if image.dim() != weight.dim():
        return None
    if groups == 1:
        inner, outer, filters = "i", "o", "io" if call.get("transposed") or "transpose" in call.op.packet else "oi"
    else:
        inner = outer = filters = "%"
    operands = f"input,self:b{inner}~ weight:{filters}~ bias:{outer} grad_output:b{outer}~ groups=% bias_sizes={outer}"
    return f"{operands} -> b{inner}~ {filters}~ {outer}" if "backward" in call.op.packet else f"{operands} -> b{outer}~"


def _attention(call: Call) -> str | None:
    """Beside the output, only the flash kernels return something whose layout is the same on every device."""
    if call["dropout_p"] or call.get("dropout_mask") is not None:
        return None
    query, is_backward = call["query"], "backward" in call.op.packet
    heads = "*" if query.shape[:-2] == call["key"].shape[:-2] else "*%"  # grouped queries share their keys
    rows = heads + ("_" if call["is_causal"] or is_backward else "q")
    operands = f"query,out,grad_out,grad_out_:{rows}_ key,value:{heads}k_ attn_mask,attn_bias:?{rows}k"
    if not is_backward:
        return f"{operands} -> {rows}_ {rows if 'flash' in call.op.packet else ''}"
    statistics = rows + "_" * (call["logsumexp"].dim() - query.dim() + 1)
    return f"{operands} logsumexp:{statistics} philox_seed,philox_offset:~ -> {rows}_ {heads}__ {heads}__"


def _layer_norm(call: Call) -> str:
    rows = "*" + "_" * len(call["normalized_shape"])
    results = [rows] * (1 if "backward" in call.op.packet else call.op.result_count)
    return f"input,grad_out,mean,rstd:{rows} weight,bias:~ -> {' '.join(results)}"


def _batch_norm(call: Call) -> str:
    """In evaluation, the saved statistics are empty on some devices."""
    is_training = call.get("training") or call.get("train")
    images = "_c~" if is_training else "bc~"
    operands = f"input,grad_out:{images} weight,bias,running_mean,running_var:c save_mean,save_invstd:0c"
    return f"{operands} -> {images} {'c c' if is_training or 'backward' in call.op.packet else ''}"


def _all_but_dim(call: Call, mark: str = "_") -> str:
    """A letter for each dimension, and `mark` for those that the op works along. No `dim` means all of them."""
    rank = max(tensor.dim() for argument, tensor in call.tensors if not argument.is_out)
    given = call.get("dims" if "dims" in call.op.arguments else "dim")
    dims = [range(rank)[dim] for dim in ([given] if isinstance(given, int) else given or range(rank))]
    return "".join(mark if dim in dims else ascii_letters[dim] for dim in range(rank))


def _along_dim(call: Call) -> str:
    kept = _all_but_dim(call)
    return f"self,grad_output,output,index,src:{kept} tensors:0{kept} ->" + f" {kept}" * call.op.result_count


def _reduction(call: Call) -> str:
    left = _all_but_dim(call, "_" if call.get("keepdim") else "")
    return f"self:{_all_but_dim(call)} ->" + f" {left}" * call.op.result_count


def _indexed(call: Call) -> str:
    kept = _all_but_dim(call)
    if call.op.packet == "aten.index_select" and call["index"].dim():
        return f"self:{kept} index:Z -> {_all_but_dim(call, 'Z')}"
    return f"self,source:{kept} index,value:~ -> {kept}"


def _advanced_index(call: Call) -> str | None:
    """For integer indices of neighbouring dimensions, whose shape takes those dimensions' place."""
    places = [at for at, index in enumerate(call["indices"]) if index is not None]
    indices = [call["indices"][at] for at in places]
    if places[-1] - places[0] >= len(places) or any(index.element_size() == 1 for index in indices):
        return None
    dims = ascii_lowercase[: call["self"].dim()]
    before, after = dims[: places[0]], dims[places[-1] + 1 :]
    picked = ascii_uppercase[: max(index.dim() for index in indices)]
    whole, part = before + "_" * len(places) + after, before + picked + after
    return f"self:{whole} indices:?{picked} values:?{part} -> {whole if 'put' in call.op.packet else part}"


def _constant_pad(call: Call) -> str:
    planes = "*" + "_" * (len(call["pad"]) // 2)
    return f"self:{planes} -> {planes}"


def _unless_reduced(subscripts: str) -> Subscripts:
    return lambda call: None if call["reduction"] else subscripts


_ELEMENTWISE = aten(
    "_to_copy fill zero zeros_like ones_like full_like floor_divide rsub complex polar hardswish __lshift__ "
    "__ilshift__ __irshift__ _prelu_kernel _prelu_kernel_backward elu_backward hardshrink_backward mish_backward "
    "hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward softplus_backward "
    "softshrink_backward __rshift__"
)
_WINDOWED = re.compile(
    r"aten\._?((adaptive_|fractional_)?(avg|max)_(un)?pool|upsample_[a-z_]+|(reflection|replication)_pad)"
    r"(?P<rank>\d)d(_aa|_with_indices)?(_backward)?"
)
_TABLE: dict[frozenset[str], Subscripts] = {
    aten("copy"): "self:* src:?* -> *",
    aten("native_dropout"): lambda call: "input:* -> * *" if call["train"] is False or not call["p"] else None,
    aten("log_sigmoid_forward"): "self:* -> *",
    aten("log_sigmoid_backward"): "grad_output,self:* buffer:0* -> *",
    aten("mm _int_mm"): "self:mk mat2:kn -> mn",
    aten("addmm"): "self:?mn mat1:mk mat2:kn -> mn",
    aten("bmm"): "self:bmk mat2:bkn -> bmn",
    aten("baddbmm"): "self:?bmn batch1:bmk batch2:bkn -> bmn",
    aten("addbmm"): "self:?mn batch1:bmk batch2:bkn -> mn",
    aten("mv"): "self:mk vec:k -> m",
    aten("addmv"): "self:?m mat:mk vec:k -> m",
    aten("addr"): "self:?mn vec1:m vec2:n -> mn",
    aten("linear"): "input:*k weight:nk bias:?*n -> *n",
    aten("linear_backward"): "self:*k grad_output:*n weight:nk -> *k nk n",
    aten(
        "convolution _convolution convolution_backward _mps_convolution _mps_convolution_transpose "
        "mps_convolution_backward mps_convolution_transpose_backward"
    ): _convolution,
    aten(
        "_scaled_dot_product_attention_math_for_mps _scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention "
        "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention "
        "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention "
        "_scaled_dot_product_cudnn_attention_backward"
    ): _attention,
    aten("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"): _layer_norm,
    aten("native_group_norm"): "input:b%~ weight,bias:% N=b C,group=% -> b%~ b% b%",
    aten("native_group_norm_backward"): "grad_out,input,mean,rstd:b%~ weight:% N=b C,group=% -> b%~ % %",
    aten(
        "native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_no_training"
    ): _batch_norm,
    aten(
        "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod cummax "
        "cummin logcumsumexp _logcumsumexp sort topk gather scatter scatter_add scatter_reduce cat flip roll glu "
        "glu_backward _fft_c2c _fft_r2c _fft_c2r"
    ): _along_dim,
    aten(
        "sum nansum mean prod amax amin aminmax max min argmax argmin all any var std var_mean std_mean logsumexp norm "
        "linalg_vector_norm median nanmedian kthvalue mode count_nonzero"
    ): _reduction,
    aten("index_select index_add index_copy index_fill"): _indexed,
    aten("index index_put _index_put_impl"): _advanced_index,
    aten("searchsorted"): "sorted_sequence,sorter:_ self:* -> *",
    aten("bucketize"): "self:* boundaries:_ -> *",
    aten("im2col"): "self:b___ -> b__",
    aten("col2im"): "self:b__ -> b___",
    aten("tril triu"): "self:*__ -> *__",
    aten("pixel_shuffle pixel_unshuffle"): "self:*___ -> *___",
    aten("constant_pad_nd"): _constant_pad,
    aten("embedding"): "weight:_d indices:* -> *d",
    aten("embedding_dense_backward"): "grad_output:*d indices:* -> _d",
    aten("grid_sampler_2d grid_sampler_3d"): "input:bc~ grid:bh~ -> bch~",
    aten("grid_sampler_2d_backward grid_sampler_3d_backward"): "grad_output:bch~ input:bc~ grid:bh~ -> bc~ bh~",
    aten("mse_loss smooth_l1_loss huber_loss"): _unless_reduced("self,target:?* -> *"),
    aten("binary_cross_entropy binary_cross_entropy_backward"): _unless_reduced(
        "self,target:* grad_output,weight:?* -> *"
    ),
    aten("nll_loss_forward"): _unless_reduced("self:b_ target:b weight:~ -> b"),
    aten("nll_loss2d_forward"): _unless_reduced("self:b_hw target:bhw weight:~ -> bhw"),
    aten("nll_loss_backward"): "grad_output:?b self:b_ target:b weight,total_weight:~ -> b_",
    aten("nll_loss2d_backward"): "grad_output:?bhw self:b_hw target:bhw weight,total_weight:~ -> b_hw",
}
