"""Whole programs give the CPU's answers with default options, on a stand-in that aborts when threads overlap."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from standin.running import child_on_standin

pytestmark = pytest.mark.slow

NEEDS = {
    "threaded_loader": ["transformers", "accelerate"],
    "checkpointing_with_dropout": ["transformers"],
    "threaded_server": [],
    "float8_model": ["transformers"],
    "openai_whisper": ["whisper"],
    "sparse_embedding": [],
    "graph_network": ["torch_geometric"],
}


def run_program(name, interceptor, folder):
    if missing := [package for package in NEEDS[name] if find_spec(package) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")
    script = Path(__file__).with_name("whole_programs.py")
    # Trusted kernels must survive empty operands, as on a Mac, since no option may be passed.
    return child_on_standin(script, name, interceptor, folder, STANDIN_MPS="abort-unless-elementwise")


@pytest.mark.parametrize("interceptor", ["mode", "hooks"])
@pytest.mark.parametrize("name", NEEDS)
def test_a_program_gives_the_cpu_answer(name, interceptor, tmp_path):
    child = run_program(name, interceptor, tmp_path)
    assert "answers agree" in child.stdout, child.stderr[-4000:]


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("threaded_loader", "two threads are encoding at once"),
        ("checkpointing_with_dropout", "not close"),
        ("threaded_server", "failed assertion"),
        ("float8_model", "does not have support for that dtype"),
        ("graph_network", "NotImplementedError"),
    ],
)
def test_a_program_fails_without_the_guard(name, symptom, tmp_path):
    assert symptom in run_program(name, "none", tmp_path).stderr
