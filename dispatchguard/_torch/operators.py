"""What the dispatcher knows about operators: their schemas, their tags and their kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch

from dispatchguard._torch import private

OpOverload = private("_ops.OpOverload")
all_operator_names = private("_C._dispatch_get_all_op_names")
names_with_kernel = private("_C._dispatch_get_registrations_for_dispatch_key")
is_dispatched = private("_C._dispatch_has_kernel")  # TorchScript adds overloads of its own, such as add.int
_has_kernel = private("_C._dispatch_has_kernel_for_dispatch_key")
_dump = private("_C._dispatch_dump")
# Converting a string on the way in is slower, and imports, which fails at interpreter exit.
_key_named = cache(partial(getattr, torch.DispatchKey))
_find_schema = private("_C._dispatch_find_schema_or_throw")
_call_boxed = private("_C._dispatch_call_boxed")
_takes_numbers = private("_C._should_allow_numbers_as_tensors")
_DisableTorchDispatch = private("_C._DisableTorchDispatch")
_DisableTorchFunction = private("_C.DisableTorchFunction")

IMPLICIT = "CompositeImplicitAutograd"
EXPLICIT = "CompositeExplicitAutograd"
STRUCTURED = "CompositeExplicitAutogradNonFunctional"
_COMPOSITE_KEYS = {key: getattr(torch.DispatchKey, key) for key in (IMPLICIT, EXPLICIT, STRUCTURED)}

# (qualified name, dispatch key) of each hook that stands where torch has no kernel; the table alone would lie.
hooks_without_kernel: set[tuple[str, str]] = set()


def has_kernel(qualified_name: str, dispatch_key: str) -> bool:
    try:
        is_registered = _has_kernel(qualified_name, _key_named(dispatch_key))
    except RuntimeError:
        if is_dispatched(qualified_name):
            raise
        return False  # its library has gone
    return is_registered and (qualified_name, dispatch_key) not in hooks_without_kernel


def is_defined(qualified_name: str) -> bool:
    """A kernel keeps its op's name in the table after the library that defined the op has gone."""
    name, _, overload = qualified_name.partition(".")
    try:
        _find_schema(name, overload)
    except RuntimeError:
        return False
    return True


class Argument(NamedTuple):
    """One argument in an op's schema."""

    name: str
    position: int
    type: str  # as the schema prints it: "Tensor", "Optional[List[int]]", "ScalarType"
    default: Any
    required: bool
    keyword_only: bool
    written: bool
    is_out: bool


def _default_of(argument: Any) -> Any:
    """A schema holds a dtype, a layout or a memory format as its number, where a call has the object."""
    default, kind = argument.default_value, str(argument.real_type)
    if type(default) is not int:
        return default
    if "ScalarType" in kind:
        with _DisableTorchDispatch(), _DisableTorchFunction():
            return torch.ops.aten.empty.memory_format([0], dtype=default, device="meta").dtype
    # The schema parser knows no other constant of these types.
    return torch.contiguous_format if "MemoryFormat" in kind else torch.strided if "Layout" in kind else default


class Operator:
    """One overload, with its schema read once."""

    def __init__(self, overload: Any) -> None:
        schema = overload._schema
        self.overload = overload
        self.run = overload._op
        self.name = str(overload)
        self.qualified_name: str = overload.name()
        self.packet, _, self.overload_name = self.name.rpartition(".")
        self.namespace: str = overload.namespace
        self.tags = frozenset(tag.name for tag in overload.tags)
        self.is_view: bool = overload.is_view
        self.result_count = len(schema.returns)
        self.takes_numbers: bool = _takes_numbers(self.packet.rpartition(".")[2]) and self.namespace == "aten"
        # Skips overload resolution and torch function handling, but takes no number in place of a tensor.
        self.run_boxed = partial(_call_boxed, overload._handle) if is_dispatched(self.qualified_name) else self.run
        self.arguments = {
            argument.name: Argument(
                name=argument.name,
                position=position,
                type=str(argument.real_type).replace("SymInt", "int"),
                default=_default_of(argument),
                required=not argument.has_default_value(),
                keyword_only=argument.kwarg_only,
                written=argument.is_write,
                is_out=argument.is_write and argument.kwarg_only,
            )
            for position, argument in enumerate(schema.arguments)
        }
        self.tensor_arguments = tuple(argument for argument in self.arguments.values() if "Tensor" in argument.type)
        self.written = tuple(argument for argument in self.tensor_arguments if argument.written)
        self.takes_device = "device" in self.arguments and "Device" in self.arguments["device"].type
        self.writes_lists = any("List" in argument.type for argument in self.written)

    def __repr__(self) -> str:
        return self.name

    def has_kernel(self, dispatch_key: str) -> bool:
        return has_kernel(self.qualified_name, dispatch_key)

    @cached_property
    def is_structured(self) -> bool:
        """Whether torchgen builds every form of the op from one shape function and one `out=` kernel."""
        return self.has_kernel(STRUCTURED) and "RegisterMeta" in _dump(self.qualified_name)

    @cached_property
    def out_form(self) -> Operator | None:
        """The `out=` overload that computes the same as this functional or in-place one."""
        name = self.packet.rpartition(".")[2].removesuffix("_")
        packet = getattr(getattr(torch.ops, self.namespace), name, None)
        forms = (each for each in (overloads_of(packet) if packet else ()) if each.written and each.written[0].is_out)
        return next((each for each in forms if each is not self and each.inputs() == self.inputs()), None)

    def composite_kernel(self, implicit: bool) -> Callable[..., Any]:
        """The kernel that calls other ops, whatever the backend has of its own."""
        key = IMPLICIT if implicit else EXPLICIT if self.has_kernel(EXPLICIT) else STRUCTURED
        return partial(self.overload._op_dk, _COMPOSITE_KEYS[key])

    def kernel_for_cpu(self) -> Callable[..., Any] | None:
        """What dense CPU tensors would reach below the dispatch modes. A mode still sees the ops inside it."""
        key = next(filter(self.has_kernel, ("CPU", EXPLICIT, STRUCTURED, IMPLICIT)), None)
        return partial(self.overload._op_dk, _key_named(key)) if key else None

    def siblings(self) -> list[Operator]:
        """Every overload of this op that the dispatcher knows, this one included."""
        return overloads_of(self.overload.overloadpacket)

    def inputs(self) -> dict[str, str]:
        """The type of each argument but the `out=` ones: what the forms of one computation have in common."""
        return {name: argument.type for name, argument in self.arguments.items() if not argument.is_out}


_operators: dict[int, Operator] = {}


def operator_of(overload: Any) -> Operator:
    # Keyed by identity: hashing an overload runs Python code. The entry keeps the overload, and so its id, alive.
    if (known := _operators.get(id(overload))) is None:
        known = _operators[id(overload)] = Operator(overload)
    return known


def find_operator(name: str) -> Operator:
    """The overload called `aten::sum.dim_IntList`, `aten.sum.dim_IntList` or, for the default one, `aten.sum`."""
    namespace, packet, *overload = name.replace("::", ".").split(".")
    return operator_of(getattr(getattr(getattr(torch.ops, namespace), packet), overload[0] if overload else "default"))


def overloads_of(packet: Any) -> list[Operator]:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [operator_of(overload) for overload in overloads if is_dispatched(overload.name())]


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """Torch's own definition of the op in terms of others."""
    return private("_decomp.decomposition_table").get(op.overload)


def wrapped_number(number: complex) -> torch.Tensor:
    """The 0-dim tensor that torch itself makes of a Python number, which takes no part in type promotion."""
    return wrapped_nonzero(number) if number else wrapped_nonzero(number, repr(number))  # 0.0 equals -0.0 as a key


@lru_cache(maxsize=1024, typed=True)
def wrapped_nonzero(number: Any, sign: object = None) -> torch.Tensor:
    # Python cannot set the wrapped flag, but the argument parser sets it on a number given as `out`, and returns that.
    if torch.is_inference_mode_enabled():  # what is cached must serve outside it too
        with torch.inference_mode(False):
            return wrapped_nonzero.__wrapped__(number)
    with _DisableTorchDispatch(), _DisableTorchFunction():
        return torch.mul(number, number, out=number).fill_(number)
