"""Runs `dispatchguard diagnose` inside a sweep's worker, which has imported torch already."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from contextlib import redirect_stderr
from unittest import mock

from dispatchguard import cli


def diagnose(folder: str, *arguments: str) -> Callable[[], str]:
    """Runs the command in that folder, with a cache of its own. The result gives what it would print at exit."""
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.environ["DISPATCHGUARD_CACHE"] = os.path.join(folder, "cache")
    with mock.patch("dispatchguard.cli.diagnose.atexit") as at_exit, redirect_stderr(said := io.StringIO()):
        assert cli.main(["diagnose", *arguments]) == 0, said.getvalue()
    print_answer, *given = at_exit.register.call_args.args

    def answer() -> str:
        with mock.patch("sys.__stderr__", text := io.StringIO()):
            print_answer(*given)
        return text.getvalue().strip()

    return answer
