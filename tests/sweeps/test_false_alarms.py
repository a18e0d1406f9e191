"""false_alarms.py is meant for a CUDA GPU. This keeps it working, on the stand-in."""

import false_alarms
import harness
import pytest

pytestmark = pytest.mark.slow


def test_opinfo_raises_no_alarm():
    output = harness.run_script(false_alarms.__file__, "opinfo", "--device", "mps", "--ops", "addmm,softmax")
    assert output.startswith("0 alarms in ")


def test_a_model_is_checked_once():
    pytest.importorskip("transformers")
    options = "--device", "mps", "--tiny", "--models", "gpt2", "--tasks", "train"
    row = harness.run_script(false_alarms.__file__, "models", *options).splitlines()[-1]
    _, _, alarms, checks, _, _, *repeated = row.strip("| ").split(" | ")
    assert (alarms, repeated) == ("0", ["0"] * 4)
    assert int(checks) > 0
