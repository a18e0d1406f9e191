"""The packs that hold for one target, indexed by operator."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.names import EVERY_OP, Catalogue, aten, did_you_mean, keys_of, op_key, parse_dtype, plain
from dispatchguard.policy.ops.roles import USUAL_PLACEHOLDERS, Role, role_of
from dispatchguard.policy.ops.shapes import ShapeFunction, shape_function
from dispatchguard.policy.rules.conditions import compile_rule
from dispatchguard.policy.rules.loading import LoadedPack, load, shipped_names
from dispatchguard.policy.rules.predicates import Predicate
from dispatchguard.policy.rules.schema import DtypeGap, Entry, Kernels, Refusal, Rule
from dispatchguard.policy.target import NEWEST_TORCH, Target
from dispatchguard.settings import Source

EMPTY = Entry(id="empty", reason="An operand or the result has no elements, and Metal can abort on an empty job.")
MISSING = Entry(id="missing-kernel", reason="This torch release has no kernel for the op on this device.")
UNLISTED = Entry(id=MISSING.id, reason="The target has no kernel for this op.")
CPU_GENERATOR = Entry(id="cpu-generator", reason="The generator is the CPU's, so the numbers are drawn there.")
DEVICE_ERROR = Entry(id="device-error", reason="The device raised an error for a call that the CPU accepts.")
MISMATCH = Entry(id="verify", reason="The device's answer differed from the CPU's:")
ABORTED = Entry(id="aborted", reason="An earlier run ended inside this kind of call:")
BUILT_IN = (EMPTY, MISSING, CPU_GENERATOR, DEVICE_ERROR, MISMATCH, ABORTED)

# A traced graph calls the op inside `convolution`, which takes the same arguments and some flags, so it gets its rules.
_IN_TRACED_GRAPHS = dict.fromkeys(aten("convolution convolution.default"), aten("_convolution.default"))

E = TypeVar("E", bound=Entry)


class OpRules(NamedTuple):
    """All that a policy knows about one overload."""

    op: Operator
    role: Role
    rules: tuple[tuple[Rule, Predicate], ...]
    shape_of: ShapeFunction | None


class Policy:
    """The rules, limits and missing dtypes that hold for one target, looked up by op.

    Version and chip ranges and `ignore` are applied once, here, so that judging a call reads only its op's rules.
    """

    def __init__(self, target: Target, packs: tuple[LoadedPack, ...], ignore: frozenset[str]) -> None:
        self.target = target
        self.packs = packs
        self.ignore = ignore
        self._check_ignored_ids()
        self._unchecked = {loaded: self._check(loaded) for loaded in packs if not loaded.shipped}

        out_of_scope = "eager" if target.compiled else "compiled"
        self.rules = self._active(rule for p in packs for rule in p.pack.rule if rule.scope != out_of_scope)
        self.limits = self._active(limit for p in packs for limit in p.pack.limit)
        self.refusals = self._active(refusal for p in packs for refusal in p.pack.refusal)
        offered = [(trust, p.shipped) for p in packs for trust in self._active(p.pack.trust)]
        self.trusts = [trust for trust, is_shipped in offered if target.has_earned(trust, is_shipped)]
        self.caveat = _why_less_trusted(target) if len(self.trusts) < len(offered) else None
        self.gaps: dict[torch.dtype, DtypeGap] = {}
        for gap in self._active(gap for p in packs for gap in p.pack.dtype_gap):
            for name in gap.dtypes:
                self.gaps.setdefault(parse_dtype(name), gap)
        self.kernels: dict[str, Kernels] = {}
        if target.compiled and target.dispatch_key is None:
            for kernels in (kernels for p in packs for kernels in p.pack.kernels if target.is_covered_by(kernels)):
                self.kernels = dict.fromkeys(map(op_key, kernels.ops), kernels) | self.kernels
        self.placeholders = {name for p in packs for name in p.pack.placeholders}
        if target.name not in shipped_names():
            self.placeholders |= USUAL_PLACEHOLDERS
        self.skips_empty_operands = {op_key(name) for p in packs for name in p.pack.skips_empty_operands}
        self.never_retried = [text for p in packs for text in p.pack.never_retried]
        self._pure_keys = {op_key(name) for p in packs for name in p.pack.pure}
        self.guards_empty = EMPTY.id not in ignore
        self.guards_missing = MISSING.id not in ignore

        self._rules_by_key: dict[str, list[int]] = {}
        for position, rule in enumerate(self.rules):
            for key in map(op_key, rule.ops):
                for each in key, *_IN_TRACED_GRAPHS.get(key, ()):
                    self._rules_by_key.setdefault(each, []).append(position)
        self.named_keys = self._rules_by_key.keys()
        self.trusted_keys = {op_key(name) for trust in self.trusts for name in trust.ops}
        self._op_rules: dict[Operator, OpRules] = {}

    def _active(self, entries: Iterable[E]) -> list[E]:
        return [entry for entry in entries if entry.id.lower() not in self.ignore and self.target.is_covered_by(entry)]

    def _ids(self) -> set[str]:
        entries = (entry for loaded in self.packs for entry in loaded.pack.entries())
        return {entry.id.lower() for entry in (*BUILT_IN, *entries)}

    def _check_ignored_ids(self) -> None:
        for unknown in sorted(self.ignore - self._ids()):
            raise RuleError(f"cannot ignore {unknown!r}: no rule has that id{did_you_mean(unknown, self._ids())}")

    def check_allowed(self, names: Iterable[str]) -> None:
        """Each must be a rule id or an op. An op of another library may not be loaded yet."""
        for name in names:
            if plain(name) in self._ids() or not op_key(name).startswith("aten."):
                continue
            if not hasattr(torch.ops.aten, op_key(name).split(".")[1]):
                hint = did_you_mean(plain(name), self._ids(), 0.8) or did_you_mean(op_key(name), Catalogue())
                raise RuleError(f"cannot allow {name!r}: no rule or op has that name{hint}")

    def _check(self, loaded: LoadedPack) -> set[str]:
        from dispatchguard.policy.rules.validation import (
            check_pack,  # only users' files need it; tests check shipped ones
        )

        exported = self.target.compiled and self.target.dispatch_key is None
        whole = {op_key(name) for each in self.packs for name in each.pack.composites_with_kernels}
        return check_pack(loaded, None if exported else whole)

    def rules_for(self, op: Operator) -> OpRules:
        role = role_of(op, self.target.dispatch_key)  # asked afresh, since libraries add kernels at any time
        known = self._op_rules.get(op)
        if known is None or known.role is not role:
            self._check_namespace(op.namespace.lower())
            keys = [*keys_of(op.qualified_name)]
            if role is Role.KERNEL and self.trusted_keys.isdisjoint(keys):
                keys.append(op_key(EVERY_OP))
            compiled = ((rule, compile_rule(rule, op)) for rule in self.rules_naming(*keys))
            rules = tuple((rule, matches) for rule, matches in compiled if matches is not None)
            known = self._op_rules[op] = OpRules(op, role, rules, shape_function(op))
        return known

    def rules_naming(self, *keys: str) -> list[Rule]:
        return [self.rules[at] for at in sorted({at for key in keys for at in self._rules_by_key.get(key, ())})]

    def _check_namespace(self, namespace: str) -> None:
        for loaded, unloaded in self._unchecked.items():
            if namespace in unloaded:
                self._unchecked[loaded] = self._check(loaded)

    def is_pure(self, op: Operator) -> bool:
        """Whether the op may be run twice, and means the same on the CPU: ATen's, and those that a pack lists."""
        return op.namespace == "aten" or not self._pure_keys.isdisjoint(keys_of(op.qualified_name))

    def kernels_for(self, op: Operator) -> Kernels | None:
        packet, overload = keys_of(op.qualified_name)
        return self.kernels.get(overload) or self.kernels.get(packet)

    def refusal_for(self, message: str) -> Refusal | None:
        return next((refusal for refusal in self.refusals if any(text in message for text in refusal.messages)), None)


def _why_less_trusted(target: Target) -> str:
    if target.has_unknown_torch:
        return (
            f"torch {target.torch} is newer than {NEWEST_TORCH}, the last release that dispatchguard knows, so no op "
            "is trusted and guarding costs more. Upgrade dispatchguard."
        )
    return f"torch {target.torch} may predate its release's new kernels, so those are not trusted."


def policy_for(target: Target, rules: Iterable[Source] = (), ignore: Iterable[str] = ()) -> Policy:
    """The target's own pack, if it has one, with `rules` tried before it."""
    own = [target.name] if target.name in shipped_names() else []
    packs = tuple(dict.fromkeys(load(source) for source in (*rules, *own)))
    return _cached_policy(target, packs, frozenset(name.strip().lower() for name in ignore))


_cached_policy = lru_cache(maxsize=32)(Policy)
