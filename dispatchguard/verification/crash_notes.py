"""A file for each process that says which call it is in the middle of, for the next process to find.

The process holds a POSIX lock on it, which ends with the process and which a forked child does not inherit. While a
call is noted, `faulthandler` writes to the same file, which tells an abort from a kill.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dispatchguard._util import fork_safe_lock

_WATCHED, _CRASHED = b"watched", b"Fatal Python error"
_MAX_BYTES = 1 << 20
_STALE_SECONDS = 60  # a new file is empty and unlocked for a moment

_lock = fork_safe_lock()
_own_paths: set[Path] = set()  # never opened again: closing any descriptor of a file drops the process's lock on it


class Death(NamedTuple):
    note: bytes
    was_crash: bool | None  # None: the program had faulthandler for itself, as under pytest


def _lock_file(descriptor: int, is_owner: bool) -> None:
    import fcntl  # POSIX only

    fcntl.lockf(descriptor, fcntl.LOCK_EX if is_owner else fcntl.LOCK_SH | fcntl.LOCK_NB)


class CrashNotes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: int | None = None
        self._pid = 0
        self._open: dict[object, bytes] = {}  # the calls under way, outermost first
        self._is_watching = False

    @contextmanager
    def deaths(self) -> Iterator[list[Death]]:
        """Of processes that ended inside a call. Their files go when the context ends."""
        found = []
        with ExitStack() as stack:
            paths: list[Path] = []
            with suppress(OSError):
                paths = [path for path in self._folder.glob("*.note") if path.is_file() and path not in _own_paths]
            for path in paths:
                with suppress(OSError, ImportError):  # such as a lock that a running process holds
                    file = stack.enter_context(path.open("rb"))
                    _lock_file(file.fileno(), is_owner=False)
                    note, _, rest = file.read(_MAX_BYTES).partition(b"\n")
                    if note:
                        found.append(Death(note, _CRASHED in rest if rest.startswith(_WATCHED) else None))
                    if note or time.time() - path.stat().st_mtime > _STALE_SECONDS:
                        stack.callback(_remove, path, os.getpid())
            yield found

    @contextmanager
    def noting(self, note: bytes) -> Iterator[None]:
        token = object()
        try:
            self._update(token, note)
            yield
        finally:
            self._update(token, None)

    def _update(self, token: object, note: bytes | None) -> None:
        with _lock, suppress(OSError, ImportError):
            if self._pid != os.getpid():
                self._create()
            if self._file is None:
                return
            self._open = {key: text for key, text in (self._open | {token: note}).items() if text is not None}
            if self._open and not faulthandler.is_enabled():
                faulthandler.enable(self._file, all_threads=False)
                self._is_watching = True
            elif not self._open and self._is_watching:
                faulthandler.disable()
                self._is_watching = False
            os.ftruncate(self._file, 0)
            if self._open:
                os.write(self._file, b"%s\n%s\n" % ([*self._open.values()][-1], _WATCHED * self._is_watching))

    def _create(self) -> None:
        self._pid, self._file, self._open = os.getpid(), None, {}
        self._folder.mkdir(parents=True, exist_ok=True)
        _own_paths.add(path := self._folder / f"{uuid.uuid4().hex}.note")
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
        atexit.register(_remove, path, self._pid)
        _lock_file(file, is_owner=True)
        self._file = file


def _remove(path: Path, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(OSError):
            path.unlink()
