"""Checks a pack against the operators that torch has loaded, so that no rule is dead by mistake."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from dispatchguard._torch.dispatch import QuietMode
from dispatchguard._torch.operators import IMPLICIT, Operator, operator_of
from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import EVERY_OP, Catalogue, did_you_mean, op_key, parse_dtype
from dispatchguard.policy.ops.roles import DATA_MOVERS
from dispatchguard.policy.ops.shapes import shape_function
from dispatchguard.policy.rules.conditions import TEST_KEYS, argument_named, compile_rule, compile_test, keys_given
from dispatchguard.policy.rules.loading import LoadedPack
from dispatchguard.policy.rules.schema import Entry, Expected, Limit, Rule, Test


@contextmanager
def _blame(loaded: LoadedPack, entry: Entry, key: str) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        raise RuleError(f"{loaded.origin}: rule {entry.id!r}: key {key!r}: {error}") from None


def check_pack(loaded: LoadedPack, whole_composites: Collection[str] | None) -> set[str]:
    """Raises RuleError at the first mistake, and returns the namespaces that are not loaded yet.

    `whole_composites` are the composite ops that the device runs undecomposed; None means all of them.
    """
    catalogue, unloaded = Catalogue(), set()
    uses = Counter(entry.id.lower() for entry in loaded.pack.entries())
    for entry in loaded.pack.entries():
        with _blame(loaded, entry, "id"):
            if uses[entry.id.lower()] > 1:
                raise RuleError("another entry has the same id")
        for key in ("torch", "macos"):
            with _blame(loaded, entry, key):
                _check_range(getattr(entry, key))
        with _blame(loaded, entry, "dtypes"):
            for name in getattr(entry, "dtypes", ()):
                parse_dtype(name)
        with _blame(loaded, entry, "max_dimension"):
            if isinstance(entry, Limit) and entry.max_dimension is entry.max_elements is entry.max_rank is None:
                raise RuleError("a limit needs max_dimension, max_elements or max_rank")
        for name in getattr(entry, "ops", ()):
            if name == EVERY_OP:
                continue
            with _blame(loaded, entry, "ops"):
                if namespace := _unloaded_namespace(name, catalogue):
                    unloaded.add(namespace)
                    continue
                overloads = catalogue.find(name)
                if isinstance(entry, Rule):
                    overloads = _that_can_fire(name, overloads, whole_composites)
            if isinstance(entry, Rule):
                _check_conditions(loaded, entry, name, overloads)
    return unloaded


def _check_range(allowed: str) -> None:
    try:
        SpecifierSet(allowed)
    except InvalidSpecifier:
        raise RuleError(f"{allowed!r} is no version range; write one such as '>=2.10,<2.14' or '==2.13.*'") from None


def _unloaded_namespace(name: str, catalogue: Catalogue) -> str | None:
    namespace, _, rest = op_key(name).partition(".")
    if namespace in catalogue.namespaces:
        return None
    # A misspelt or forgotten `aten` would otherwise pass for a library that is yet to be imported.
    for meant in (f"aten.{namespace}.{rest}", f"aten.{rest}" if did_you_mean(namespace, ["aten"], 0.7) else None):
        if meant is not None and meant in set(catalogue):
            raise RuleError(f"unknown op {name!r}; did you mean {meant!r}?")
    if namespace in ("nn", "linalg", "fft", "special", "tensor", "f"):
        raise RuleError(f"{name!r} is a Python function; rules name operators, such as 'aten.linalg_eig'")
    return namespace


def _that_can_fire(name: str, overloads: list[Operator], whole: Collection[str] | None) -> list[Operator]:
    if whole is None:
        return overloads
    live = [op for op in overloads if not op.has_kernel(IMPLICIT) or op.packet in whole]
    if not live:
        inner = ", ".join(sorted({inner for op in overloads if not op.written for inner in inner_ops(op)}))
        raise RuleError(
            f"{name} only decomposes into other ops, so a rule on it could never fire; "
            f"name the ops inside it{f', such as {inner}' if inner else ''}"
        )
    if all(op.is_view for op in live):
        raise RuleError(f"{name} is a view, which dispatches no job; name the op that reads it")
    return live


def inner_ops(op: Operator) -> set[str]:
    """What a composite calls, found by trying it on small CPU tensors."""
    seen: set[str] = set()

    class Recorder(QuietMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not func.is_view and "view" not in str(func):
                seen.add(str(func.overloadpacket))
            call = Call(operator_of(func), args, kwargs or {})
            if "generator" in call.op.arguments:
                return call.replace(generator=torch.Generator("cpu")).run()
            if "nondeterministic_seeded" in call.op.tags:
                raise NotImplementedError  # it would draw from the program's own generator
            return call.run()

    for rank in range(1, 6):
        tensor = torch.ones((2,) * rank, device="cpu")
        guesses = {"Tensor": tensor, "List[Tensor]": [tensor], "int": 0, "List[int]": [2], "bool": False, "float": 0.5}
        needed = {name: guesses.get(argument.type) for name, argument in op.arguments.items() if argument.required}
        with suppress(Exception), torch.inference_mode(False), Recorder():
            op.run(**needed)
    return seen


def _check_conditions(loaded: LoadedPack, rule: Rule, name: str, overloads: list[Operator]) -> None:
    with _blame(loaded, rule, "action"):
        if rule.action == "reinterpret" and overloads[0].namespace == "aten" and overloads[0].packet not in DATA_MOVERS:
            raise RuleError(f"{name} computes on values, so an integer view would give wrong results; use 'upcast'")
    for written, expected in rule.when.items():
        with _blame(loaded, rule, f"when.{written}"):
            types = {op.arguments[actual].type for op in overloads if (actual := argument_named(op, written))}
            if not types:
                known = {argument for op in overloads for argument in op.arguments}
                hint = did_you_mean(written, known) or f"; it has {', '.join(sorted(known))}"
                raise RuleError(f"{name} has no argument {written!r}{hint}")
            if not any(_fits(expected, schema_type) for schema_type in types):
                raise RuleError(f"this can never hold of an argument of type {' or '.join(sorted(types))}")
            compile_test(expected, of_dtype=all("ScalarType" in schema_type for schema_type in types))
    with _blame(loaded, rule, "operand"):
        if rule.operand is not None:
            compile_test(rule.operand)
    with _blame(loaded, rule, "result"):
        if rule.result is not None and not any(map(shape_function, overloads)):
            raise RuleError(f"the result shape of {name} is not known in advance; use `operand` or `when`")
    with _blame(loaded, rule, "predicate" if rule.predicate else "result" if rule.result else "when"):
        if not any(compile_rule(rule, op) for op in overloads):
            raise RuleError(f"no single overload of {name} has all of {', '.join(rule.when)}")


def _fits(expected: Expected, schema_type: str) -> bool:
    if isinstance(expected, Test):
        return "Tensor" in schema_type or not any(TEST_KEYS[key].rules_out for key in keys_given(expected))
    if isinstance(expected, list):
        return "List" in schema_type
    if isinstance(expected, str):
        return any(word in schema_type for word in ("str", "ScalarType", "MemoryFormat", "Layout", "Device"))
    return any(word in schema_type for word in ("bool", "int", "float", "number", "complex"))
