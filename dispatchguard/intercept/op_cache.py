"""What has been learnt of each overload. No other module changes it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from dispatchguard._torch.operators import Operator
from dispatchguard.intercept.state import raise_if_from_user
from dispatchguard.policy.decide import Verdict, decide
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.ops.signatures import EXACT, Grain, key_function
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
        table.clear()
    if key is not None:
        table[key] = value


class FastPath(dict[Hashable, Any]):
    """By signature, what runs a call that needs nothing of the guard.

    Where that depends on more than the signature, the entry is a table of the same, by exact metadata.
    """

    def add(self, signature: Hashable, run: Callable[..., Any]) -> None:
        _store(self, signature, run)

    def add_exact(self, signature: Hashable, metadata: Hashable, run: Callable[..., Any]) -> None:
        if type(by_metadata := self.get(signature)) is not dict:
            _store(self, signature, by_metadata := {})
        _store(by_metadata, metadata, run)


class OpCache:
    def __init__(self, policy: Policy, rules: OpRules) -> None:
        self.rules = rules
        self.refusals: dict[Hashable, Verdict] = {}
        self.mode_path = FastPath()
        self._policy = policy
        self._hook_path = FastPath()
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
        """A hook is about to rely on what this cache knows."""
        self._hook_path = hook_path

    def invalidate(self) -> None:
        """A call that was let through may no longer be."""
        self.mode_path.clear()
        self._hook_path.clear()


class OpCaches:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.mode_entries: dict[int, Any] = {}  # what the dispatch mode needs of each overload, by its id
        self.has_seen_device = False
        self.unclear_calls = 0  # how many calls have needed more than a look at their metadata
        self._caches: dict[Operator, OpCache] = {}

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

    def note_unclear_call(self) -> None:
        self.unclear_calls += 1

    def forget(self, qualified_name: str) -> None:
        """A kernel of this op has come or gone."""
        for op in [op for op in list(self._caches) if op.qualified_name == qualified_name]:
            self.mode_entries.pop(id(op.overload), None)
            if cache := self._caches.pop(op, None):
                cache.invalidate()
