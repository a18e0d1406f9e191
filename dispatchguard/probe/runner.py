"""A whole probe: hands out the work and gathers what comes back, so that it can be stopped at any point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.policy.ops.names import keys_of, op_key
from dispatchguard.policy.policy import Policy
from dispatchguard.probe import recheck_rules
from dispatchguard.probe.pool import Crash, Done, Pool
from dispatchguard.probe.prober import EntryTask, Missing, Unexplained
from dispatchguard.probe.workers import Workers, entries_named
from dispatchguard.verification.observations import HEALTHY, CallFeatures, Observation, Observations

DTYPES = "float32 float16 bfloat16 float64 complex64 complex128 complex32 int64 int32 int16 int8 uint8 bool".split()


class ProbeRun:
    """Hands OpInfo entries to worker processes and gathers their findings, which survive a worker's crash."""

    def __init__(
        self,
        policy: Policy,
        workers: Workers,
        dtypes: Sequence[str] = (),
        ops: Sequence[str] = (),
        most_samples: int | None = None,
    ) -> None:
        """With no `dtypes`, all that the device can compute in; with no `ops`, all of OpInfo."""
        gaps = set(map(dtype_name, policy.gaps))
        if lacking := sorted(gaps.intersection(dtypes)):
            raise GuardError(f"{workers.device} cannot compute in {lacking[0]}, so there is nothing to probe in it")
        self.evidence = Observations()
        self.faults = 0
        self.missing: set[str] = set()  # ops without a kernel, which the guard routes with no rule
        self.unexplained: dict[str, str] = {}  # by entry
        self.shipped: dict[str, str] = {}  # each shipped rule's state, by id
        self.done = self.total = 0
        self._policy, self._workers, self._ops = policy, workers, ops
        self._dtypes = list(dict.fromkeys(dtypes)) or [name for name in DTYPES if name not in gaps]
        self._most_samples = most_samples
        self._crashing_calls: set[CallFeatures] = set()

    def run(self) -> Iterator[str]:
        """Yields the name of each piece of work as it ends."""
        device = self._workers.device
        with self._workers.pool() as pool:
            listings = entries_named(pool, device, self._ops)
            pairs = [(each.name, dtype) for dtype in self._dtypes for each in listings if dtype in each.dtypes]
            if not pairs:
                raise GuardError(f"OpInfo has no samples of these ops in {', '.join(self._dtypes)}")
            pool.tasks.extend(EntryTask(device, *pair, self._crashing_calls, self._most_samples) for pair in pairs)
            self.total = len(pairs)
            for task, message in pool.results():
                if self._ends_entry(pool, task, message):
                    self.done += 1
                    yield f"{task.entry} {task.dtype}"
            yield from self._try_shipped_rules(pool)

    def _ends_entry(self, pool: Pool, task: EntryTask, message: Any) -> bool:
        if isinstance(message, Observation):
            self._add(message)
        elif isinstance(message, Missing):
            self.missing.add(message.op)
        elif isinstance(message, Unexplained):
            self.unexplained.setdefault(task.entry, f"{task.dtype}: {message.detail}")
        elif isinstance(message, Crash):
            if (checkpoint := message.announced) is None or (checkpoint.is_on_device and checkpoint.features is None):
                self.unexplained.setdefault(task.entry, f"{task.dtype}: {message.how}. {message.said}")
            if checkpoint is None:
                return True
            if checkpoint.features is not None:
                self._crashing_calls.add(checkpoint.features.coarse())
                self._add(Observation(checkpoint.features.coarse(), message.how, message.said, checkpoint.example))
            # With the culprit on the CPU, the same sample can reach the ops behind it.
            pool.tasks.appendleft(replace(task, start=checkpoint.case + (checkpoint.features is None)))
        return isinstance(message, Done)

    def _add(self, observation: Observation) -> None:
        self.faults += self.evidence.add(observation) and observation.kind != HEALTHY

    def _try_shipped_rules(self, pool: Pool) -> Iterator[str]:
        met = {key for seen in self.evidence for key in keys_of(seen.features.op.replace(".", "::", 1))}
        rules = [rule for rule in self._policy.rules if not self._ops or not met.isdisjoint(map(op_key, rule.ops))]
        pool.tasks.extend(recheck_rules.RuleTask(self._workers.device, rule) for rule in rules)
        for task, message in pool.results():
            if isinstance(message, Crash):
                message = (
                    recheck_rules.REPRODUCES
                    if message.announced == recheck_rules.ON_DEVICE
                    else recheck_rules.NO_ANSWER
                )
            if isinstance(message, str):
                self.shipped[task.rule.id] = message
                yield task.rule.id
