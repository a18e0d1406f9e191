"""Worker processes that may abort or hang without ending the run."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from dispatchguard.errors import GuardError

_NOTE_BYTES = 1 << 14
_START_SECONDS = 600.0
_POLL_SECONDS = 0.5
_MAX_QUOTED = 200


class Crash(NamedTuple):
    """A worker died or hung in the middle of a task."""

    how: str  # "aborts" or "hangs"
    announced: Any  # the last thing that the worker said it would do
    said: str


class Done(NamedTuple):
    """The task has ended."""


class _Failure(NamedTuple):
    message: str


class Channel:
    """A worker's end of the line."""

    def __init__(self, pipe: Connection, slot: Any, heartbeat: Any) -> None:
        self.send = pipe.send
        self._slot, self._heartbeat = slot, heartbeat

    def announce(self, checkpoint: Any) -> None:
        """Says what comes next. It goes to shared memory, which is cheap and outlives the process."""
        if len(text := pickle.dumps(checkpoint)) > _NOTE_BYTES:
            text = pickle.dumps(None)
        ctypes.memmove(self._slot, text, len(text))
        self._heartbeat.value += 1


Task = Callable[[Channel], object]


def _serve(start: Callable[[], object], pipe: Connection, slot: Any, heartbeat: Any, log: str) -> None:
    import resource

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    channel = Channel(pipe, slot, heartbeat)
    try:
        start()
        while True:
            task = pipe.recv()
            os.truncate(log, 0)
            channel.announce(None)
            task(channel)
            pipe.send(Done())
    except EOFError:
        pass
    except Exception as error:
        pipe.send(_Failure(str(error) if isinstance(error, GuardError) else traceback.format_exc()))
    os._exit(0)


class _Worker:
    def __init__(self, context: Any, start: Callable[[], object], log: Path) -> None:
        self.pipe, theirs = context.Pipe()
        self._slot, self._heartbeat = context.RawArray("c", _NOTE_BYTES), context.RawValue("q")
        self._log = log
        log.write_bytes(b"")
        self.process = context.Process(target=_serve, args=(start, theirs, self._slot, self._heartbeat, str(log)))
        self.process.daemon = True
        self.process.start()
        theirs.close()
        self.task: Task | None = None
        self._last_beat = 0, time.monotonic()

    def give(self, task: Task) -> None:
        self.task, self._last_beat = task, (self._heartbeat.value, time.monotonic())
        self.pipe.send(task)

    def is_stuck(self, timeout: float) -> bool:
        if (heartbeat := self._heartbeat.value) != self._last_beat[0]:
            self._last_beat = heartbeat, time.monotonic()
        return time.monotonic() - self._last_beat[1] > (timeout if heartbeat else _START_SECONDS)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def post_mortem(self, how: str) -> Crash:
        self.stop()
        lines = self._log.read_text(errors="replace").strip().splitlines()
        said = lines[-1].strip()[:_MAX_QUOTED] if lines else ""
        if not self._heartbeat.value:
            raise GuardError(f"a worker process could not start (exit status {self.process.exitcode}). {said}")
        return Crash(how, pickle.loads(self._slot.raw), said if how == "aborts" else "")


class Pool:
    """Runs tasks in worker processes, and replaces a worker that dies, since the device may abort any of them.

    `start` runs once in each worker. Add to `tasks` at any time, also while `results` is being read.
    """

    def __init__(self, start: Callable[[], object], size: int, timeout: float, may_fork: bool) -> None:
        self.tasks: deque[Task] = deque()
        self._start, self._size, self._timeout = start, size, timeout
        # Replacing a worker takes seconds without fork. Neither Metal nor CUDA survives one.
        forks = may_fork and sys.platform == "linux"
        self._context = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            self._context.set_forkserver_preload(
                ["torch", "dispatchguard.guards", "dispatchguard.probe.samples", "dispatchguard.probe.runner"]
            )
        self._workers: dict[int, _Worker] = {}
        self._logs = tempfile.TemporaryDirectory(prefix="dispatchguard-")

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.stop()
        self._logs.cleanup()

    def results(self) -> Iterator[tuple[Any, Any]]:
        """Each task with each thing that it sends, and then with Done or a Crash."""
        while busy := self._hand_out():
            ready = wait([worker.pipe for worker in busy.values()], _POLL_SECONDS)
            for seat, worker in busy.items():
                task = worker.task
                if worker.pipe in ready:
                    yield task, self._receive(seat)
                elif worker.is_stuck(self._timeout):
                    yield task, self._workers.pop(seat).post_mortem("hangs")

    def _hand_out(self) -> dict[int, _Worker]:
        for seat in range(self._size):
            if self.tasks and seat not in self._workers:
                self._workers[seat] = _Worker(self._context, self._start, Path(self._logs.name, f"{seat}.log"))
            if self.tasks and self._workers[seat].task is None:
                self._workers[seat].give(self.tasks.popleft())
        return {seat: worker for seat, worker in self._workers.items() if worker.task is not None}

    def _receive(self, seat: int) -> Any:
        try:
            message = self._workers[seat].pipe.recv()
        except (EOFError, OSError):
            return self._workers.pop(seat).post_mortem("aborts")
        if isinstance(message, _Failure):
            raise GuardError(message.message)
        if isinstance(message, Done):
            self._workers[seat].task = None
        return message
