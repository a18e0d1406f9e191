import sys
from pathlib import Path

from standin import standin_build
from standin.running import on_standin
from support import run


def test_the_bare_standin():
    on_standin("-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("standin_cases.py"))


def test_without_a_compiler_there_is_a_reason(tmp_path):
    child = run(sys.executable, standin_build.__file__, CXX="no-such-compiler", HOME=tmp_path)
    assert child.returncode == 1
    assert "the stand-in needs" in child.stderr
