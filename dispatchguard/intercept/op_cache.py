"""What has been learnt of each overload. No other module changes it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from dispatchguard._torch.operators import Operator
from dispatchguard.intercept.state import raise_if_from_user
from dispatchguard.policy.decide import Verdict, decide
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.ops.signatures import (
    EXACT,
    SHAPE,
    SIGNATURE,
    Grain,
    KeyFunction,
    key_function,
    shape_holds_all,
)
from dispatchguard.policy.policy import OpRules, Policy

_MAX_KEYS = 1024
_WITHOUT_KERNEL = (Role.MISSING, Role.COMPOSITE_EXPLICIT, Role.COMPOSITE_IMPLICIT)


def key_of(call: Call, grain: Grain) -> Hashable:
    """None for a call that is like no other, such as one on a sparse tensor."""
    try:
        return key_function(call.op, grain)(call.args, call.kwargs)
    except Exception as error:
        raise_if_from_user(error)
        return None


def _store(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_KEYS:
        dict.clear(table)
    if key is not None:
        table[key] = value


class Clearance(NamedTuple):
    """Which calls need as little of the guard as the one that has just been judged."""

    is_exact: bool  # only those with the very same metadata, since a rule could match others
    is_seen: bool = True  # False: its shape awaits a check
    is_out_of_time: Callable[[], bool] | None = None  # when other shapes of its class may pass; None: always

    def meet(self, other: Clearance) -> Clearance:
        """What both allow."""
        is_out_of_time = self.is_out_of_time or other.is_out_of_time
        return Clearance(self.is_exact or other.is_exact, self.is_seen and other.is_seen, is_out_of_time)


class FastPath(dict[Hashable, Any]):
    """By SHAPE, what runs a call that needs nothing of the guard. `by_class` answers for the shapes that it lacks.

    Where that depends on more than the key, the entry is a table of the same, by exact metadata.
    """

    def __init__(self) -> None:
        self._classes: dict[Hashable, tuple[Callable[[], bool] | None, Any]] = {}
        self._signature: KeyFunction | None = None

    def admit(self, call: Call, clearance: Clearance, run: Callable[..., Any]) -> None:
        self._signature = key_function(call.op, SIGNATURE)
        metadata = key_of(call, EXACT) if clearance.is_exact else None
        if clearance.is_seen:
            shape, rest = key_of(call, SHAPE), None if metadata is None or shape_holds_all(call) else metadata
            _store(self, shape, _entry(self.get(shape), rest, run))
        if not (clearance.is_seen and clearance.is_exact):
            signature = key_of(call, SIGNATURE)
            entry = _entry(self._classes.get(signature, (None, None))[1], metadata, run)
            _store(self._classes, signature, (clearance.is_out_of_time, entry))

    def add(self, key: Hashable, run: Callable[..., Any]) -> None:
        _store(self, key, run)

    def by_class(self, shape: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The entry for a new shape of a known class, unless it is to be checked now."""
        if self._signature is None or (known := self._classes.get(self._signature(args, kwargs))) is None:
            return None
        is_out_of_time, entry = known
        if is_out_of_time is None:
            _store(self, shape, entry)
            return entry
        return entry if is_out_of_time() else None

    def clear(self) -> None:
        self._classes.clear()
        super().clear()


def _entry(earlier: Any, metadata: Hashable, run: Callable[..., Any]) -> Any:
    if metadata is None:
        return run
    by_metadata = earlier if type(earlier) is dict else {}
    _store(by_metadata, metadata, run)
    return by_metadata


class OpCache:
    """The verdicts, refusals and fast paths of one overload."""

    def __init__(self, policy: Policy, rules: OpRules) -> None:
        self.rules = rules
        self.refusals: dict[Hashable, Verdict] = {}
        self.mode_path = FastPath()
        self._policy = policy
        self._hook_paths: WeakValueDictionary[int, FastPath] = WeakValueDictionary()
        self._verdicts: dict[Hashable, tuple[Verdict | None]] = {}

    def decide(self, call: Call) -> Verdict | None:
        """For a call on the device. `decide` reads metadata alone, so an earlier verdict is exact."""
        if (known := self._verdicts.get(metadata := key_of(call, EXACT))) is None:
            _store(self._verdicts, metadata, known := (decide(self._policy, self.rules, call),))
        return known[0]

    def add_refusal(self, key: Hashable, verdict: Verdict) -> None:
        _store(self.refusals, key, verdict)
        self.invalidate()

    def lend_to(self, hook_path: FastPath) -> None:
        """Registers a hook's fast path, so that `invalidate` clears it too."""
        self._hook_paths[id(hook_path)] = hook_path

    def invalidate(self) -> None:
        """Empties the fast paths, since a call that was let through may no longer be."""
        for path in (self.mode_path, *self._hook_paths.values()):
            path.clear()


class OpCaches:
    """An OpCache for each overload that a policy has met."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.mode_entries: dict[int, Any] = {}  # what the dispatch mode needs of each overload, by its id
        self.has_seen_device = False
        self.clean_graphs: set[Hashable] = set()  # runs of compiled graphs in which the guard had nothing to do
        self._caches: dict[Operator, OpCache] = {}
        _all_caches.add(self)

    def __getitem__(self, op: Operator) -> OpCache:
        cache, key = self._caches.get(op), self.policy.target.dispatch_key
        if cache is not None and key and cache.rules.role in _WITHOUT_KERNEL and op.has_kernel(key):
            self.forget(op.qualified_name)  # a library has supplied a kernel
            cache = None
        return cache or self._caches.setdefault(op, OpCache(self.policy, self.policy.rules_for(op)))

    def judged_role(self, op: Operator) -> Role:
        """Of an op that has just been judged, so the dispatcher need not be asked again."""
        return (self._caches.get(op) or self[op]).rules.role

    def for_device_call(self, op: Operator) -> OpCache:
        self.has_seen_device = True
        return self[op]

    def invalidate(self) -> None:
        self.clean_graphs.clear()
        for cache in list(self._caches.values()):
            cache.invalidate()

    def forget(self, qualified_name: str) -> None:
        """A kernel of this op has come or gone."""
        for op in [op for op in list(self._caches) if op.qualified_name == qualified_name]:
            self.mode_entries.pop(id(op.overload), None)
            if cache := self._caches.pop(op, None):
                cache.invalidate()


_all_caches: WeakSet[OpCaches] = WeakSet()
on_invalidation: list[Callable[[], None]] = []  # an op that has lost its hook has no fast path to empty


def invalidate_all() -> None:
    """Empties every guard's fast paths. A composite or a graph that was let through may have a new fault inside it."""
    for caches in list(_all_caches):
        caches.invalidate()
    for listener in on_invalidation:
        listener()
