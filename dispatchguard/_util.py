"""Small helpers that every layer uses. This must import nothing heavy."""

from __future__ import annotations

import errno
import os
import threading
from pathlib import Path
from typing import Any

from dispatchguard.errors import GuardError


def fork_safe_lock() -> threading.RLock:
    """A fork waits for this lock, so that the child never inherits it from a thread that the child does not have.

    A fork takes these locks newest first, and so must any code that holds several.
    """
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def clear_if_full(cache: dict[Any, Any] | set[Any], most: int) -> None:
    """Bounds a cache before an entry is added. Emptying it whole leaves a hit nothing to keep track of."""
    if len(cache) >= most:
        cache.clear()


_HARMLESS = "\N{NO-BREAK SPACE}\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def printable(text: str) -> str:
    """The text, with whatever a terminal would act on spelt out."""
    return "".join(
        char if char.isprintable() or char in _HARMLESS else char.encode("unicode_escape").decode() for char in text
    )


def first_line(error: BaseException, longest: int = 200) -> str:
    return str(error).strip().partition("\n")[0][:longest]


def user_path(text: str | os.PathLike[str], what: str) -> Path:
    """The absolute path that a user means. It need not exist. If no file could have it, the GuardError names `what`."""
    given = os.fspath(text)
    try:
        path = Path(given).expanduser().absolute()  # absolute, since the program may change directory
    except (RuntimeError, ValueError):
        home = Path(given).parts[0]
        problem = f"no home folder is known for {home!r}" + (
            f"; did you mean {'~/' + given[1:]!r}?" if home != "~" else ""
        )
    except OSError:
        problem = "the current folder no longer exists"
    else:
        try:
            path.stat()
            return path
        except ValueError:
            problem = "it holds a character that no path can"
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENAMETOOLONG):
                return path
            problem = os.strerror(error.errno).lower()
    raise GuardError(f"{what}: cannot use the path {given!r}: {problem}")


def read_at_most(path: Path, limit: int) -> bytes | None:
    """The file's bytes, or None if it has more, as a device such as /dev/zero does. Raises OSError."""
    content = bytearray()
    with path.open("rb") as file:
        while len(content) <= limit and (piece := file.read(1 << 20)):
            content += piece
    return None if len(content) > limit else bytes(content)


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, and a full disk loses nothing that was there."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # such as /dev/stderr, which must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
