"""Judges a call for every size that its symbols can take, adding no guard to the program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dispatchguard._torch.fx import GuardOnDataDependentSymNode, override_size_guards, shape_environment
from dispatchguard.policy.decide import Verdict
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.schema import Entry

UNDECIDED = Verdict(Entry(id="undecided", reason="Whether the target can run this depends on a symbolic size."), "cpu")
_MAX_TRIALS = 64

Answers = dict[Any, bool]  # by condition, in the order of asking


class Judgement(NamedTuple):
    verdict: Verdict
    condition: str = ""  # the verdict holds for such sizes only


@contextmanager
def assuming(values: Any, given: Answers) -> Iterator[Answers]:
    """Yields what was asked about sizes and had to be assumed: as `given`, or else as in the example inputs."""
    asked: Answers = {}
    if (environment := shape_environment(values)) is None:
        yield asked
        return
    with override_size_guards(
        environment, lambda condition, hint: asked.setdefault(condition, given.get(condition, hint))
    ):
        yield asked


def for_any_size(judge: Callable[[Call], Verdict | None], call: Call, values: Any) -> Judgement | None:
    """The first verdict along any way that the open comparisons can fall. `values` hold the call's symbols."""
    pending: list[Answers] = [{}]
    found: tuple[Verdict, Answers] | None = None
    clear: list[Answers] = []
    for _ in range(_MAX_TRIALS):
        if not pending or (found and clear):
            break
        given = pending.pop()
        try:
            with assuming(values, given) as asked:
                verdict = judge(call)
        except GuardOnDataDependentSymNode as error:
            return Judgement(UNDECIDED, str(error.cond))
        if verdict is None:
            clear.append(asked)
        found = found or (verdict and (verdict, asked))
        answers = list(asked.items())
        pending += [
            dict(answers[:at]) | {key: not value} for at, (key, value) in enumerate(answers) if key not in given
        ]
    if found is None:
        return Judgement(UNDECIDED, "one of many conditions holds") if pending else None
    verdict, asked = found
    if not clear and not pending:
        return Judgement(verdict)
    # Name only what sets this outcome apart from a clear one.
    telling = [key if value else ~key for key, value in asked.items() if not clear or clear[0].get(key) != value]
    return Judgement(verdict, " and ".join(map(str, telling)))
