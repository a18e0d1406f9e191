"""A file for each process that says which call it is in the middle of, for the next process to find.

The process holds a POSIX lock on it, which ends with the process and which a forked child does not inherit. Unless the
program has `faulthandler` for itself, that writes to the same file, which tells an abort from a kill.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dispatchguard._util import fork_safe_lock

_WATCHED = b"watched"
_MAX_BYTES = 1 << 20
_STALE_SECONDS = 60  # a new file is empty and unlocked for a moment

_lock = fork_safe_lock()
_own_paths: set[Path] = set()  # never opened again: closing any descriptor of a file drops the process's lock on it


class Death(NamedTuple):
    """What a process was doing when it ended."""

    record: bytes
    was_crash: bool | None  # None: the program had faulthandler for itself, as under pytest


def _lock_file(descriptor: int, is_owner: bool) -> None:
    import fcntl  # POSIX only

    fcntl.lockf(descriptor, fcntl.LOCK_EX if is_owner else fcntl.LOCK_SH | fcntl.LOCK_NB)


class _Watched:
    """The file, as `faulthandler` is given it. It is dropped when the program points `faulthandler` elsewhere."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor


_watched: weakref.WeakSet[_Watched] = weakref.WeakSet()  # it has one member while `faulthandler` is ours


class CrashRecords:
    """Writes which call this process is in, and reads what dead processes wrote. An abort runs no Python."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: int | None = None
        self._pid = 0
        self._open: dict[object, bytes] = {}  # the calls under way, outermost first
        self._always = b""
        self._watch: weakref.ref[_Watched] | None = None

    @contextmanager
    def deaths(self) -> Iterator[list[Death]]:
        """Yields the records of processes that ended inside a call. Their files go when the context ends."""
        found = []
        with ExitStack() as stack:
            paths: list[Path] = []
            with suppress(OSError):
                paths = [path for path in self._folder.glob("*.note") if path.is_file() and path not in _own_paths]
            for path in paths:
                with suppress(OSError, ImportError):  # such as a lock that a running process holds
                    file = stack.enter_context(path.open("rb"))
                    _lock_file(file.fileno(), is_owner=False)
                    record, watch, traceback = (*file.read(_MAX_BYTES).split(b"\n", 2), b"", b"")[:3]
                    if record:
                        found.append(Death(record, bool(traceback) if traceback or watch else None))
                    if record or time.time() - path.stat().st_mtime > _STALE_SECONDS:
                        stack.callback(_remove, path, os.getpid())
            yield found

    @contextmanager
    def recording(self, record: bytes) -> Iterator[None]:
        token = object()
        try:
            self._update(token, record)
            yield
        finally:
            self._update(token, None)

    def record_always(self, record: bytes) -> None:
        """Sets what is recorded while no call is, until the process exits in good order."""
        self._always = record
        self._update(None, None)

    def _update(self, token: object, record: bytes | None) -> None:
        with _lock, suppress(OSError, ImportError):
            if self._pid != os.getpid():
                self._create()
            if self._file is None or not self._closing.alive:
                return
            self._open = {key: text for key, text in (self._open | {token: record}).items() if text is not None}
            if not self._is_watching() and (_watched or not faulthandler.is_enabled()):
                self._start_watching(self._file)
            self._write()

    def _is_watching(self) -> bool:
        return self._watch is not None and self._watch() is not None

    def _start_watching(self, descriptor: int) -> None:
        def on_loss(_: object) -> None:
            if (records := owner()) is not None:
                records._write()

        owner = weakref.ref(self)
        _watched.add(watched := _Watched(descriptor))
        self._watch = weakref.ref(watched, on_loss)
        faulthandler.enable(watched, all_threads=False)

    def _write(self) -> None:
        if self._file is not None and self._pid == os.getpid() and self._closing.alive:
            with suppress(OSError):
                os.ftruncate(self._file, 0)
                if record := [self._always, *self._open.values()][-1]:
                    os.write(self._file, b"%s\n%s\n" % (record, _WATCHED * self._is_watching()))

    def _create(self) -> None:
        self._pid, self._file, self._open, self._watch = os.getpid(), None, {}, None
        self._folder.mkdir(parents=True, exist_ok=True)
        _own_paths.add(path := self._folder / f"{uuid.uuid4().hex}.note")
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
        self._closing = weakref.finalize(self, _close, path, file, self._pid)  # at exit too
        _lock_file(file, is_owner=True)
        self._file = file
        # On arm64 a trap instruction, as in libdispatch's own checks, raises this, which `enable` does not watch.
        faulthandler.register(signal.SIGTRAP, file, all_threads=False, chain=True)
        _trapped[:] = [file]


_trapped: list[int] = []  # the descriptor that SIGTRAP is written to


def _close(path: Path, descriptor: int, pid: int) -> None:
    if os.getpid() != pid:
        return
    if any(each.fileno() == descriptor for each in _watched):
        faulthandler.disable()
    if descriptor in _trapped:
        faulthandler.unregister(signal.SIGTRAP)
    _remove(path, pid)
    _own_paths.discard(path)
    with suppress(OSError):
        os.close(descriptor)


def _remove(path: Path, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(OSError):
            path.unlink()
