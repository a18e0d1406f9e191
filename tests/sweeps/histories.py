"""Random histories of a machine: its faults, and the steps of each process that shares its cache. All plain data.

("work", name, length, values, times)          ("interrupt", work, nth call inside the package)
("guard", options, steps)                      ("enable", options), ("disable",)
("threads", kind, [steps of each thread])      ("exit",), which runs what is registered with atexit
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

Step = tuple[Any, ...]

# Each work with the kernel that a fault is planted in.
KERNELS = {
    "cumsum": "cumsum",
    "product": "mm",
    "power": "pow",
    "add_": "add",
    "lerp_": "lerp",
    "softmax": "_softmax",
    "convolution": "convolution_backward",
    "linear": "linear",
    "float64": None,
    "empty": None,
}
_DAMAGES = "wrong", "tail", "scaled", "raise", "complain"
_CONDITIONS = "", "", " if size 33"
CHOICES = {}, {"verify": True}, {"verify": "all"}, {"verify": False}, {"ignore": ["verify"]}, {"strict": True}
_OTHER_CHOICES = {}, {}, {}, {"float64": "error"}, {"mixed": "move"}
THREADS = "Thread", "ThreadPoolExecutor", "ThreadPool"


class History(NamedTuple):
    faults: list[tuple[str, str]]  # as break_op takes them, for float32
    processes: list[list[Step]]


class _Author:
    def __init__(self, seed: int) -> None:
        self._draw = draw = random.Random(seed)
        self._favourite = draw.choice([name for name, kernel in KERNELS.items() if kernel])
        fault = KERNELS[self._favourite], draw.choice(_DAMAGES) + draw.choice(_CONDITIONS)
        processes = [self._steps(draw.randint(2, 6), 0) for _ in range(draw.randint(1, 3))]
        self.history = History([fault] * (seed % 2), [[*each, *[("exit",)] * draw.randrange(2)] for each in processes])

    def _work(self, may_be_long: bool = False) -> Step:
        draw = self._draw
        name = self._favourite if draw.random() < 0.6 else draw.choice(list(KERNELS))
        times = draw.choice([1, 1, 1, 4, 1500]) if may_be_long and name != "convolution" else 1
        return "work", name, draw.choice([8, 32, 33]), draw.choice(["usual", "usual", "zeros"]), times

    def _options(self) -> dict[str, Any]:
        return self._draw.choice([{}, {}, *CHOICES]) | self._draw.choice(_OTHER_CHOICES)

    def _steps(self, count: int, depth: int, in_thread: bool = False) -> list[Step]:
        kinds = ["work"] * (2 + 2 * depth) + ["guard"] * (2 - depth)
        kinds += [] if in_thread else ["enable", "enable", "disable", "interrupt", "threads"]
        return [self._step(self._draw.choice(kinds), depth, in_thread) for _ in range(count)]

    def _step(self, kind: str, depth: int, in_thread: bool) -> Step:
        draw = self._draw
        if kind == "guard":
            return kind, self._options(), self._steps(draw.randint(1, 3), depth + 1, in_thread)
        if kind == "threads":
            return kind, draw.choice(THREADS), [self._steps(3, 1, True) for _ in range(draw.randint(1, 3))]
        if kind == "interrupt":
            return kind, self._work(), round(2 ** draw.uniform(0, 12))
        return {"work": self._work(not in_thread), "enable": (kind, self._options()), "disable": (kind,)}[kind]


def random_history(seed: int) -> History:
    """With an even seed the device is healthy."""
    return _Author(seed).history


def ordered_pairs() -> Iterator[History]:
    """Each way to start a guard, followed by each other one: in the same process, and in the next."""

    def under(how: str, options: dict[str, Any], values: str) -> list[Step]:
        works = [("work", "power", 8, "usual", 1), ("work", "cumsum", 8, values, 4), ("work", "add_", 8, values, 1)]
        return [(how, options, works)] if how == "guard" else [(how, options), *works, ("disable",)]

    ways = list(itertools.product(("guard", "enable"), CHOICES))
    faults = [("pow", "wrong"), ("cumsum", "wrong"), ("add", "scaled")]
    for first, second, values in itertools.product(ways, ways, ("usual", "zeros")):
        if checks(second[1]):
            earlier, later = under(*first, values), under(*second, "usual")
            yield from (History(faults, [earlier + later]), History(faults, [earlier, later]))


def checks(options: dict[str, Any]) -> bool:
    return options.get("verify") is not False and "ignore" not in options


def simpler(steps: list[Any]) -> Iterator[list[Any]]:
    """The list with one thing left out, at any depth."""
    for at, step in enumerate(steps):
        yield steps[:at] + steps[at + 1 :]
        if isinstance(step, list):
            yield from ([*steps[:at], each, *steps[at + 1 :]] for each in simpler(step))
        elif step[0] in ("guard", "threads"):
            yield from ([*steps[:at], (*step[:2], each), *steps[at + 1 :]] for each in simpler(step[2]))
