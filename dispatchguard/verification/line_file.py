"""A file of lines that many processes append to, and that stays below a size limit.

A folder that cannot be written is done without.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dispatchguard._util import write_atomically

MAX_BYTES = 4 << 20
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)


def read_lines(path: Path) -> list[bytes]:
    """The newest that fit the limit."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - 2 * MAX_BYTES, 0))
                return file.read(2 * MAX_BYTES).splitlines()
    return []


def append_line(path: Path, line: bytes, still_holding: Callable[[list[bytes]], list[bytes]] = list) -> None:
    """A full file is cut to the newest half of those lines that still hold."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # One write to a file in append mode is never mixed with another process's.
        with open(os.open(path, _APPEND, 0o644), "wb", buffering=0) as file:
            file.write(b"\n" + line + b"\n")  # the first ends a line that a crash has torn
            is_full = os.fstat(file.fileno()).st_size > MAX_BYTES
        if is_full:
            kept = b"\n".join(still_holding([*filter(None, read_lines(path))]))[-MAX_BYTES // 2 :]
            write_atomically(path, kept.decode(errors="replace") + "\n")
