"""The fixture that the tests of `diagnose` share."""

import pytest

import dispatchguard
from dispatchguard.diagnosis.answer import answer
from dispatchguard.diagnosis.watch import Watch


@pytest.fixture
def diagnose(hooks, tmp_path):
    """Runs a function as `dispatchguard diagnose` runs a program, and returns the answer."""

    def run(program, **options):
        watch = Watch(tmp_path)
        watch.start()
        try:
            with hooks(**options):
                program()
        finally:
            watch.stop()
            dispatchguard.disable()
        return answer(watch)

    return run
