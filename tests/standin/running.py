"""For tests that need the stand-in, whichever device the suite itself has."""

import sys

import pytest
from standin import standin_build
from support import run


def child_on_standin(*arguments, **variables):
    """Runs Python with the stand-in. Skips the test where there is none."""
    if reason := standin_build.obstacle():
        pytest.skip(reason)
    return run(sys.executable, *arguments, **standin_build.variables() | variables)


def on_standin(*arguments, **variables):
    """The output of a child that must succeed."""
    child = child_on_standin(*arguments, **variables)
    assert child.returncode == 0, child.stdout[-8000:] + child.stderr[-4000:]
    return child.stdout
