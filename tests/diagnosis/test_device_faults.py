"""What `diagnose` says and writes when the device is wrong."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from diagnosing import diagnose as diagnose
from support import sample

from dispatchguard.diagnosis import shrinking


def on_device(*shape, seed=0):
    return sample(*shape, device="mps", seed=seed)


def conv_backward():
    weight = on_device(4, 3, 3, 3).requires_grad_()
    F.conv2d(on_device(2, 3, 8, 8), weight).backward(on_device(2, 4, 6, 6))


FAULTS = {
    "functional": ("gelu", "wrong", lambda: F.gelu(on_device(30, 50))),
    "tail": ("mm", "tail", lambda: on_device(30, 50) @ on_device(50, 20)),
    "strided": ("sin", "wrong if strided", lambda: on_device(30, 50)[:, ::2].sin()),
    "offset": ("cos", "wrong if offset", lambda: on_device(30, 50)[3:].cos()),
    "in place": ("addcmul", "wrong", lambda: on_device(30).addcmul_(on_device(30), on_device(30), value=0.5)),
    "out": ("exp", "wrong", lambda: torch.exp(on_device(30), out=torch.empty(0, device="mps"))),
    "number": ("mul", "wrong", lambda: on_device(30) * 2),
    "list": ("cat", "wrong", lambda: torch.cat([on_device(3, 4), on_device(5, 4)])),
    "several results": ("native_layer_norm", "wrong", lambda: F.layer_norm(on_device(6, 8), [8])),
    "backward": ("convolution_backward", "wrong", conv_backward),
    "random": ("uniform", "wrong", lambda: torch.empty(4096, device="mps").uniform_(1, 2)),
}


def run_program(path):
    """With fewer repeats, which only a fault that comes by chance needs."""
    runpy.run_path(str(path), {"range": lambda _: [0, 1]})


@pytest.mark.parametrize("name", FAULTS)
def test_the_program_fails_where_the_fault_is_and_passes_elsewhere(diagnose, breaks, tmp_path, name):
    op, how, program = FAULTS[name]
    breaks(op, how=how)
    answer = diagnose(program)
    assert answer.startswith("dispatchguard: The device is wrong.") and op in answer.splitlines()[2]
    (written,) = tmp_path.glob("*/reproduce.py")
    assert str(written) in answer and "holds values of your tensors" in answer
    assert "dispatchguard" not in written.read_text()
    with pytest.raises(AssertionError, match="not close"):
        run_program(written)
    breaks(op, how="")
    run_program(written)


def test_operands_are_shrunk_and_nothing_is_overwritten(diagnose, breaks, tmp_path):
    (tmp_path / "dispatchguard-gelu").write_text("mine")
    breaks("gelu")
    results = []
    diagnose(lambda: results.append(F.gelu(on_device(300, 500)).cpu()))
    torch.testing.assert_close(results[0], F.gelu(sample(300, 500)))
    assert (tmp_path / "dispatchguard-gelu").read_text() == "mine"
    saved = torch.load(tmp_path / "dispatchguard-gelu-2" / "operands.pt", weights_only=True)
    assert sum(each.untyped_storage().nbytes() for each in saved["memory"]) <= 16


def test_operands_over_the_limit_are_not_written(diagnose, breaks, tmp_path, monkeypatch):
    monkeypatch.setattr(shrinking, "MAX_BYTES", 1)
    breaks("gelu")
    assert "draws random operands" in diagnose(lambda: F.gelu(on_device(30, 50)))
    (written,) = tmp_path.glob("*/*")
    with pytest.raises(AssertionError, match="not close"):
        run_program(written)


def test_a_folder_that_cannot_be_written_costs_only_the_program(diagnose, breaks, tmp_path):
    tmp_path.rmdir()
    breaks("gelu")
    answer = diagnose(lambda: F.gelu(on_device(30)))
    assert "The device is wrong." in answer and "No program was written" in answer


def test_the_earlier_finding_is_the_verdict(diagnose, breaks):
    breaks("gelu")
    answer = diagnose(lambda: (F.gelu(on_device(30)) - 9).log().cpu())
    assert "The device is wrong." in answer and "Later, NaN began in aten.log" in answer


def test_a_fault_that_a_rule_mends_is_named(diagnose, tmp_path):
    rules = tmp_path / "known.toml"
    rules.write_text('[[rule]]\nid = "known"\nops = ["aten.gelu"]\naction = "cpu"\nreason = "It gives zeros."\n')
    answer = diagnose(lambda: F.gelu(on_device(3)), rules=[rules])
    assert "aten.gelu.default, at test_device_faults.py" in answer and "[known]. It gives zeros." in answer
    assert "stepped in" not in diagnose(lambda: F.gelu(on_device(3)))


def test_a_later_fault_warns_of_its_operands_too(diagnose, breaks):
    breaks("gelu", torch.float32, "wrong")
    answer = diagnose(lambda: (on_device(30).log().cpu(), F.gelu(on_device(30))))
    assert "Later, the device was wrong" in answer and "holds values of your tensors" in answer
