"""For tests that need the stand-in, whichever device the suite itself has."""

import sys

import pytest
from standin import standin_build
from support import run


def on_standin(*arguments, **variables):
    """Runs Python with the stand-in, asserts that it succeeds, and returns its output. Skips where there is none."""
    if reason := standin_build.obstacle():
        pytest.skip(reason)
    child = run(sys.executable, *arguments, **standin_build.variables() | variables)
    assert child.returncode == 0, child.stdout[-8000:] + child.stderr[-4000:]
    return child.stdout
