"""A JSON report that is up to date after each intervention, and so outlives SIGTERM, SIGKILL and an abort in Metal.

A signal handler could not do that without changing how the program ends. Python runs one only between bytecodes, so a
program that is blocked in C would no longer die, and libraries act on what `signal.getsignal` tells them.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from dispatchguard._util import write_atomically
from dispatchguard.report.events import Event
from dispatchguard.report.report import FORMAT

_HEAD = b'{"version": %d, "events": [' % FORMAT
# Of fixed width, so that one small write brings an event up to date.
_AMOUNTS = b'{"count": %20d, "bytes_moved": %20d, "seconds": %20.9f, '


class LiveFile:
    """Each method may raise OSError, which leaves the file as it was."""

    def __init__(self, path: Path) -> None:
        self._offsets: dict[int, int] = {}  # of the amounts, by the event's id
        self._end_of_events = len(_HEAD)
        self._tail = b"\n]}\n"
        write_atomically(path, (_HEAD + self._tail).decode())
        self._descriptor = os.open(path, os.O_WRONLY)

    def update(self, event: Event) -> None:
        amounts = _AMOUNTS % (event.count, event.bytes_moved, event.seconds)
        if (offset := self._offsets.get(id(event))) is not None:
            os.pwrite(self._descriptor, amounts, offset)
            return
        rest = {key: value for key, value in event.to_dict().items() if key not in ("count", "bytes_moved", "seconds")}
        separator = b",\n" if self._offsets else b"\n"
        offset = self._end_of_events + len(separator)
        self._append(separator + amounts + json.dumps(rest).encode()[1:], self._tail)
        self._offsets[id(event)] = offset

    def set_notes(self, notes: Iterable[str]) -> None:
        """Notes are only ever added, so the file never shrinks."""
        self._append(b"", b'\n], "notes": %s}\n' % json.dumps(list(notes)).encode())

    def close(self) -> None:
        os.close(self._descriptor)

    def _append(self, text: bytes, tail: bytes) -> None:
        # Blanks first: where the disk fills up part of the way, the file is still JSON.
        blanks = b" " * (len(text) + len(tail) - len(self._tail))
        if os.pwrite(self._descriptor, blanks, self._end_of_events + len(self._tail)) < len(blanks):
            raise OSError("the disk is full")
        os.pwrite(self._descriptor, text + tail, self._end_of_events)
        self._end_of_events, self._tail = self._end_of_events + len(text), tail
