"""The names under which a call is remembered. They are the same in every process, and hold no tensor's values."""

from __future__ import annotations

import hashlib
import sys
import uuid
from functools import cached_property
from typing import Any

from torch import Tensor

from dispatchguard.intercept.op_cache import key_of
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.signatures import MODES, SHAPE, SIGNATURE
from dispatchguard.verification.observations import CallFeatures, example_of, features_of

_THIS_PROCESS = uuid.uuid4().hex
_MOST_TENSORS = 16  # in an example
_FAMILY_TYPES = ("bool", "str", "ScalarType")


def digest(value: object) -> str:
    text = repr(value)
    return hashlib.sha256((repr(_ordered(value)) if "frozenset" in text else text).encode()).hexdigest()[:16]


def _ordered(value: Any) -> Any:
    """Sorts sets, which print in another order in each process."""
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return tuple(map(_ordered, value)) if type(value) is tuple else value


class Keys:
    """A call's shape, its class of shapes, and its family: the op with its dtypes and flags, at any size."""

    def __init__(self, call: Call, is_pure: bool = True) -> None:
        self.op = call.op.qualified_name
        self._call = call
        # A finding about a library's op ends with that library's version.
        library = sys.modules.get(namespace := call.op.namespace)
        version = "" if namespace in ("aten", "dispatchguard") else getattr(library, "__version__", _THIS_PROCESS)
        self.is_lasting = version is not _THIS_PROCESS
        self._salt = self.op, str(version), is_pure

    @cached_property
    def shape(self) -> str:
        return digest((self._salt, "shape", key_of(self._call, SHAPE)))

    @cached_property
    def signature(self) -> str:
        return digest((self._salt, "signature", key_of(self._call, SIGNATURE)))

    @cached_property
    def family(self) -> str:
        parts: list[Any] = []
        for name, argument in self._call.op.arguments.items():
            value = self._call[name]
            if "Tensor" in argument.type:
                parts.append(sorted({str(tensor.dtype) for tensor in tensors_in(value)}))
            elif name in MODES or (argument.type.removeprefix("Optional[").startswith(_FAMILY_TYPES)):
                parts.append(None if name in ("keepdim", "non_blocking", "pin_memory") else value)
        return digest((self._salt, "family", parts))

    @cached_property
    def layouts(self) -> str:
        """The family, with which of its operands are contiguous."""
        return digest((self.family, sorted({(each.name, t.is_contiguous()) for each, t in self._call.tensors})))

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The most elements of any operand, and the largest integer argument."""
        values = [self._call[name] for name in self._call.op.arguments if name != "dim"]
        members = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
        return (
            max((each.numel() for each in members if isinstance(each, Tensor)), default=0),
            max((abs(each) for each in members if type(each) is int), default=0),
        )

    @cached_property
    def features(self) -> CallFeatures:
        return features_of(self._call)

    @cached_property
    def example(self) -> dict[str, Any] | None:
        return example_of(self._call) if len(self._call.tensors) < _MOST_TENSORS else None
