"""Writes short random programs, as lines of Python. Each line is tried on the CPU, so that the next can fit it."""

from __future__ import annotations

import random
import re
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def make(shape, dtype, seed, device):
    values = torch.randint(-6, 7, (*shape, 2), generator=torch.Generator().manual_seed(seed))
    if dtype.is_complex:
        return torch.view_as_complex(values / 2).to(dtype).to(device)
    return (values[..., 0] / 2 if dtype.is_floating_point else values[..., 0].clamp(min=0)).to(dtype).to(device)


def namespace(device: str) -> dict[str, Any]:
    return {"torch": torch, "F": F, "make": make, "device": device}


def tensors_of(names: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in names.items() if isinstance(value, Tensor)}


_DTYPES = "float32 float32 float32 float64 float64 float16 bfloat16 complex64 complex128 int64 int32 uint8 bool".split()
_SIZES = (0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 8)

# {a} is any tensor, and the other fields are chosen to fit it: see the methods of _Line. {r} and {s} are new names.
_VIEWS = """
    {a}.transpose({dim}, {dim2}); {a}[1:]; {a}[..., ::2]; {a}[:0]; {a}.select({dim}, -1); {a}.unsqueeze({dim})
    {a}.expand(2, *{a}.shape); {a}.view(-1); {a}.reshape(-1); {a}.diagonal(); {a}.conj(); {a}.conj().imag; {a}.real
    torch.view_as_real({a}); {a}.view({dtype}); {a}.detach(); {a}.contiguous(); {a}.to({dtype}); {a}.to({dtype})
    {a}.movedim(0, -1); {a}.contiguous(memory_format=torch.channels_last); {a}.unfold({dim}, 2, 2)
"""
# These also run with out=, and in place where torch has that.
_ELEMENTWISE = """
    add({a}, {b}); add({a}, {b}, alpha=2); sub({a}, {b}); mul({a}, {b}); mul({a}, {k}); div({a}, {b}); add({a}, {k})
    div({a}, 2, rounding_mode="floor"); mul({a}, {on_cpu}); lt({a}, {on_cpu}); pow({a}, 2); neg({a}); abs({a})
    exp({a}); sigmoid({a}); tanh({a}); clamp({a}, -1, 2); clamp({a}, {b}, {c}); maximum({a}, {b}); eq({a}, {b})
    lt({a}, {k}); bitwise_and({a}, {b}); bitwise_not({a}); logical_not({a}); lerp({a}, {b}, 0.5); float_power({a}, 2)
    addcmul({a}, {b}, {c}); heaviside({a}, {b}); conj_physical({a})
"""
# Not tril: with a permuted `out`, the CPU's kernel writes out of bounds.
_WITH_OUT = """
    sum({a}, {dim}); sum({a}, {dim}, keepdim=True, dtype={dtype}); mean({a}, {dim}); amax({a}, {dim}); var({a}, {dim})
    argmax({a}, {dim}); all({a}, {dim}); prod({a}, {dim}); cumsum({a}, {dim}); logcumsumexp({a}, {dim})
    cat([{a}, {b}], {dim}); stack([{a}, {b}], {dim}); matmul({a}, {right}); matmul({a}, {a}.mT); pow(2.0, {a})
    addmm({bias}, {a}, {right}, beta={k}); baddbmm({bias}, {a}, {right}, beta={k}); where({mask}, {a}, {b})
    index_select({a}, {dim}, {index}); masked_select({a}, {mask}); nonzero({a}); diff({a}); softmax({a}, {dim})
    linalg.vector_norm({a}, dim={dim}); fft.fft({a}); index_add({a}, {dim}, {index}, {rows})
"""
_OTHERS = """
    {r} = {a}.clone(); {r} = {a}.flip({dim}); {r} = {a}.roll(1, {dim}); {r} = {a}.repeat(2, *[1] * {a}.dim())
    {r} = {a}[{mask}]; {r} = {a}.sum(); {r} = {a}.tril()
    {r} = F.pad({a}, (1, -1)); {r} = torch.zeros_like({a}); {r} = 2.0 ** {a}
    {r} = {a}.new_ones((0, 2)); {r} = {a}.cpu().clone().to(device); {r} = {a}.to("cpu", {dtype}, copy=True).to(device)
    {r} = F.linear({a}, {right}.mT, {bias}); {r} = F.layer_norm({a}, {a}.shape[-1:]); {r} = F.mse_loss({a}, {b})
    {r} = F.batch_norm({a}, {channels}, {channels2}, training=True); {r} = F.conv1d({a}, {kernel}, padding=1)
    {r} = F.scaled_dot_product_attention({a}, {b}, {b}); {r} = {a}.cpu().clone().to(device, non_blocking=True)
    {r}, {s} = {a}.sort(dim={dim}, stable=True); {r}, {s} = {a}.max({dim}); {r}, {s} = torch.var_mean({a}, {dim})
    {r}, {s} = torch.linalg.qr({a}); {r}, {s} = torch.frexp({a}); {r}, {s} = {a}.cummax({dim})
    {r}, {s} = torch._foreach_mul([{a}, {b}], {k}); {r}, {s} = torch._foreach_norm([{a}, {b}])
"""
_WRITES = """
    {a}.copy_({b}); {a}.copy_({b}.cpu().clone()); {a}.fill_({k}); {a}.zero_(); {a}.masked_fill_({mask}, {k})
    {a}[{mask}] = {k}; {a}.cumsum_({dim}); {a}.index_add_({dim}, {index}, {rows}); {a}.index_fill_({dim}, {index}, {k})
    {a}.tril_(); {a}.addmm_({b}, {square}); {a}.baddbmm_({b}, {square}, beta={k}); {a}.transpose_(0, -1)
    {a}.resize_(0); {a}.unsqueeze_(0)
"""
_LIST_WRITES = """
    torch._foreach_add_([{a}, {fresh}], {k}); torch._foreach_mul_([{fresh}, {a}], [{b}, {c}])
    torch._foreach_zero_([{a}, {fresh}]); torch._foreach_copy_([{a}, {fresh}], [{b}, {c}])
"""
_BACKWARD = ["{a}.abs().sum().backward(retain_graph=True)", "{a}.backward({like}, retain_graph=True)"]


def _templates(text: str) -> list[str]:
    return [template.strip() for template in re.split("[;\n]", text) if template.strip()]


def _overlap(one: Tensor, other: Tensor) -> bool:
    def span(tensor: Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())

    return bool(one.numel() and other.numel()) and (span(one)[0] in span(other) or span(other)[0] in span(one))


class _Line(dict[str, Any]):
    """The fields of one template, each chosen at its first use."""

    def __init__(self, program: _Program, name: str) -> None:
        super().__init__(a=name)
        self.program, self.random, self.tensor = program, program.random, program.names[name]
        self.shape = tuple(self.tensor.shape)

    def __missing__(self, field: str) -> Any:
        self[field] = getattr(self, {"c": "b", "s": "r", "dim2": "dim", "channels2": "channels"}.get(field, field))()
        return self[field]

    def _fitting(self, shape: tuple[int, ...], dtype: object = None) -> str:
        if dtype is None and self.random.random() < 0.8:
            dtype = self.tensor.dtype
        known = tensors_of(self.program.names).items()
        fits = [name for name, tensor in known if tensor.shape == shape and dtype in (None, tensor.dtype)]
        return self.random.choice(fits) if fits and self.random.random() < 0.5 else self.program.new(shape, dtype)

    def r(self) -> str:
        return self.program.new_name()

    def b(self) -> str:
        return self._fitting(self.random.choice([self.shape] * 5 + [self.shape[1:], ()]))

    def like(self) -> str:
        return self.program.new(self.shape, self.tensor.dtype, may_learn=False)

    def fresh(self) -> str:
        return self.program.new(self.shape, self.random.choice([None, self.tensor.dtype]), may_learn=False)

    def right(self) -> str:
        return self._fitting((*self.shape[:-2], *self.shape[-1:], 3))

    def square(self) -> str:
        return self._fitting((*self.shape[:-2], *self.shape[-1:] * 2))

    def bias(self) -> str:
        return self._fitting((3,))

    def channels(self) -> str:
        return self.program.new(self.shape[1:2], self.tensor.dtype, may_learn=False)

    def kernel(self) -> str:
        return self._fitting((2, *self.shape[-2:-1], 3))

    def mask(self) -> str:
        return self._fitting(self.shape, torch.bool)

    def dim(self) -> int:
        return self.random.randrange(-1, max(len(self.shape), 1))

    def index(self) -> str:
        size = self.shape[self["dim"]] if self.shape else 1
        self["count"] = self.random.randint(0, min(size, 3))
        return f"torch.tensor({self.random.sample(range(size), self['count'])}, dtype=torch.int64, device=device)"

    def rows(self) -> str:
        shape = list(self.shape) or [1]
        shape[self["dim"]] = self["count"]
        return self._fitting(tuple(shape))

    def dtype(self) -> str:
        return f"torch.{self.random.choice(_DTYPES)}"

    def k(self) -> object:
        return self.random.choice([0, 0, 1, 2, 2, -1, 0.5, 1.5, True, 1j])

    def on_cpu(self) -> str:
        return f"torch.tensor([1, 2, 3], dtype={self.dtype()})[2]"

    def out(self, template: str) -> str:
        like = self.tensor
        with suppress(Exception):
            like = eval(template.format_map(self), self.program.names)
        if self.random.random() < 0.6:
            return self._fitting(tuple(like.shape), like.dtype if self.random.random() < 0.8 else None)
        return self.program.new((0,), like.dtype, may_learn=False)


class _Program:
    def __init__(self, seed: int) -> None:
        self.random, self.names, self.lines = random.Random(seed), namespace("cpu"), []
        self._count, self._learns = 0, self.random.random() < 0.35
        self._usual_dtype = f"torch.{self.random.choice(_DTYPES)}"

    def new_name(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def _runs(self, line: str) -> bool:
        try:
            exec(line, self.names)
        except Exception:
            return False
        return True

    def new(self, shape: tuple[int, ...], dtype: object = None, may_learn: bool = True) -> str:
        dtype = dtype or self.random.choice([self._usual_dtype, f"torch.{self.random.choice(_DTYPES)}"])
        layouts = [(shape, "")] * 3 + [((2, *shape), "[1]"), ((*shape, 2), "[..., 0]")]
        if len(shape) > 1:
            layouts.append(((*shape[1:], shape[0]), ".movedim(-1, 0)"))
        whole, view = self.random.choice(layouts)
        learns = may_learn and self._learns and re.search("float|complex", str(dtype)) and self.random.random() < 0.7
        name = self.new_name()
        line = f"{name} = make({whole}, {dtype}, {self.random.randrange(100)}, device){view}"
        self.lines.append(line + ".detach().requires_grad_()" * bool(learns))
        exec(self.lines[-1], self.names)
        return name

    def _template(self, fields: _Line) -> tuple[str, str | None, bool]:
        """Also the name that it writes, and whether that may be an operand too."""
        pick, kind = self.random.choice, self.random.random()
        if fields.tensor.grad_fn is not None and self.random.random() < 0.3:
            return pick(_BACKWARD), None, False
        if kind < 0.2:
            return f"{{r}} = {pick(_templates(_VIEWS))}", None, False
        if kind < 0.35:
            return pick(_templates(_OTHERS)), None, False
        if kind < 0.5:
            return pick(_templates(_WRITES) + _templates(_LIST_WRITES)), fields["a"], False
        is_elementwise = kind < 0.75
        call, form = pick(_templates(_ELEMENTWISE if is_elementwise else _WITH_OUT)), self.random.random()
        if form < 0.35 and is_elementwise and hasattr(Tensor, (op := call.partition("(")[0]) + "_"):
            return "{r} = " + re.sub(rf"{op}\({{a}}(, )?", f"{{a}}.{op}_(", call), fields["a"], True
        if form > 0.65:
            out = fields.out(f"torch.{call}")
            return f"{{r}} = torch.{call[:-1]}, out={out})", out, is_elementwise
        return f"{{r}} = torch.{call}", None, False

    def _is_undefined(self, line: str, written: str, may_be_operand: bool) -> bool:
        """Torch leaves open what a write gives when it overlaps an operand, or itself."""
        target, others = self.names[written], [name for name in re.findall(r"\bt\d+\b", line) if name in self.names]
        others.remove(written)
        tensors = [self.names[name] for name in others if not (may_be_operand and self.names[name] is target)]
        is_expanded = any(size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True))
        return is_expanded or any(tensor is target or _overlap(target, tensor) for tensor in tensors)

    def add_line(self) -> None:
        known = list(tensors_of(self.names))
        if not known or self.random.random() < 0.1:
            known = [self.new(tuple(self.random.choices(_SIZES, k=self.random.choice([0, 1, 2, 2, 2, 3, 3, 4, 5]))))]
        fields = _Line(self, self.random.choice(known + known[-2:] * 3))
        template, written, may_be_operand = self._template(fields)
        line = template.format_map(fields)
        if written and self._is_undefined(line, written, may_be_operand):
            return
        # What becomes of an `out` when the op fails is open too, so there it has no name.
        unnamed = line.partition(" = ")[2].replace(f"out={written})", f"out={written}.clone())")
        if "out=" in line and not self._runs(unnamed):
            self.lines += [unnamed] * (self.random.random() < 0.3)
            return
        # A write that fails may have changed its target, so the line stays and later ones still fit.
        if self._runs(line) or written or self.random.random() < 0.2:
            self.lines.append(line)
            if not written and self.random.random() < 0.25:  # the same kind of call again, on other values
                again = _Line(self, fields.like() if self.random.random() < 0.7 else fields["a"])
                again.update({field: value for field, value in fields.items() if field not in ("a", "r", "s")})
                self.lines.append(template.format_map(again))
                self._runs(self.lines[-1])


def program_for(seed: int) -> list[str]:
    program = _Program(seed)
    for _ in range(program.random.randint(3, 10)):
        program.add_line()
    return program.lines
