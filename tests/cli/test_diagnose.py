"""`dispatchguard diagnose`, as a command."""

import sys

import pytest
from standin.running import child_on_standin
from support import run, run_command

ENDINGS = {"pass": 0, "raise ValueError('mine')": 1, "sys.exit(7)": 7, "signal.raise_signal(signal.SIGINT)": -2}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_answer_comes_last_however_the_program_ends(tmp_path, ending):
    code = f"import signal, sys, torch\nprint(torch.tensor(float(sys.argv[1]), device='mps').log().item())\n{ending}\n"
    (tmp_path / "app.py").write_text(code)
    how = ["-m", "app"] if ending == "pass" else ["app.py"]
    child = run_command("diagnose", "--simulate", *how, "-1", cwd=tmp_path)
    assert (child.returncode, child.stdout) == (ENDINGS[ending], "nan\n")
    _, answer = child.stderr.split("dispatchguard: It is the program's own arithmetic.")
    assert "line:    app.py:2 " in answer and "Traceback" not in answer


LATE_FAULT = """
import torch, standin_mps
x = torch.linspace(-2, 2, 64)
for step in range(1, 7):
    if step == 5:
        standin_mps.break_op("gelu", torch.float32, "tail")
    y = torch.nn.functional.gelu(x.to("mps")).cpu()
print(torch.allclose(y, torch.nn.functional.gelu(x)))
"""


def test_later_runs_know_the_fault(tmp_path):
    (app := tmp_path / "app.py").write_text(LATE_FAULT)
    assert child_on_standin(app, DISPATCHGUARD="1").stdout == "False\n"
    child = child_on_standin("-m", "dispatchguard", "diagnose", app, cwd=tmp_path)
    assert child.stdout == "True\n"
    assert "number 5 at this place" in child.stderr and "later runs with DISPATCHGUARD=1 will know" in child.stderr
    assert child_on_standin(app, DISPATCHGUARD="1").stdout == "True\n"


def test_a_program_that_leaves_the_device_alone_is_not_called_healthy(tmp_path):
    (app := tmp_path / "app.py").write_text("import torch; torch.ones(2).log()")
    assert "No op ran on the device" in run_command("diagnose", "--simulate", app).stderr


def test_the_answer_outlasts_a_program_that_silences_stderr(tmp_path):
    (app := tmp_path / "app.py").write_text("import io, sys; sys.stderr = io.StringIO()")
    assert "Nothing was found" in run_command("diagnose", "--simulate", app).stderr


def test_run_takes_verify_all_and_mixed(tmp_path):
    code = "from dispatchguard import settings; print(settings.resolve().verify, settings.resolve().mixed)"
    (app := tmp_path / "app.py").write_text(code)
    child = run(sys.executable, "-m", "dispatchguard", "run", "--simulate", "--verify-all", "--mixed", "move", app)
    assert child.stdout == "all move\n"


TRAINING = """
import torch
from torch import nn

class Distance(nn.Module):
    def forward(self, a, b):
        return (a - b).square().sum(-1).sqrt()

class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.distance = nn.Linear(4, 4), Distance()

    def forward(self, a, b):
        return self.distance(self.embed(a), self.embed(b)).mean()

model = Siamese().to("mps")
for step in range(1, 53):
    a, b = torch.randn(2, 8, 4).to("mps")
    loss = model(a, a if step == 50 else b)
    loss.backward()
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.01 * each.grad
    model.zero_grad()
print(loss.item())
"""


def test_training_that_turns_to_nan_in_a_backward_op_at_step_50(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    child = run_command("diagnose", "--simulate", "train.py", cwd=tmp_path)
    assert child.stdout == "nan\n"
    for expected in ("own arithmetic", "distance (Distance) of Siamese", "train.py:7 ", "number 50 ", "SqrtBackward"):
        assert expected in child.stderr
