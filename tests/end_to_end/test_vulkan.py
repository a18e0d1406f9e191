"""The guard on torchvulkan, a young GPU backend for which it has no pack. Mesa's software driver will do."""

import importlib.util
import json
import sys
import textwrap
from pathlib import Path

import pytest
from support import run, run_command, run_python

pytestmark = pytest.mark.slow

# The backend takes the dispatch key that the simulator has, so it lives in child processes.
NO_OTHER_DEVICE = {"STANDIN_MPS": ""}
START = {"mode": "guard = dispatchguard.guard('vulkan').__enter__()", "hooks": "guard = dispatchguard.enable('vulkan')"}


def on_vulkan(*parts):
    """What the code prints, read as JSON."""
    code = "\n".join(["import json, torch, torchvulkan, dispatchguard", *map(textwrap.dedent, parts)])
    child = run_python(code, **NO_OTHER_DEVICE)
    assert child.returncode == 0, child.stderr[-4000:]
    return json.loads(child.stdout)


@pytest.fixture(scope="module", autouse=True)
def backend():
    if importlib.util.find_spec("torchvulkan") is None:
        pytest.skip("needs torchvulkan")
    if not on_vulkan("print(int(torchvulkan.is_available()))"):
        pytest.skip("needs a Vulkan driver, such as Debian's mesa-vulkan-drivers")


ASINH = """
    for _ in range(3):
        torch.linspace(-2, 2, 8).half().to("vulkan").asinh()
    print(json.dumps(torch.full((8,), 300.0).half().to("vulkan").asinh()[0].item()))
"""


@pytest.mark.parametrize("interceptor", START)
def test_asinh_of_300_after_healthy_calls(interceptor):
    if on_vulkan(ASINH) != float("inf"):
        pytest.skip("this release or driver does not have the fault")
    assert [on_vulkan(START[interceptor], ASINH) for _ in range(2)] == [pytest.approx(6.4, abs=0.005)] * 2


def test_only_what_the_backend_lacks_counts_as_missing():
    code = """
        from dispatchguard._torch.operators import all_operator_names, find_operator, is_defined
        from dispatchguard.policy.ops.roles import Role, role_of

        ops = [find_operator(name) for name in all_operator_names() if name.startswith("aten::") and is_defined(name)]
        served = {op.packet.rstrip("_") for op in ops if op.has_kernel("PrivateUse1")}
        missing = [op for op in ops if role_of(op, "PrivateUse1") is Role.MISSING]
        structured = [op.name for op in missing if op.is_structured and op.packet.rstrip("_") in served]
        print(json.dumps([len(missing), structured]))
    """
    count, served_in_another_form = on_vulkan(code)
    assert count > 0
    assert served_in_another_form == []


@pytest.mark.parametrize("interceptor", START)
def test_a_model_trains_as_on_the_cpu_with_no_intervention(interceptor):
    code = """
        def losses(device):
            torch.manual_seed(0)
            layers = torch.nn.Conv2d(2, 4, 3), torch.nn.LogSigmoid(), torch.nn.Flatten(), torch.nn.Linear(64, 3)
            model, x = torch.nn.Sequential(*layers).to(device), torch.randn(2, 2, 6, 6).to(device)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                loss = model(torch.cat([x, x.tril()])).log_softmax(1)[:, 0].mean().neg()
                optimizer.zero_grad(), loss.backward(), optimizer.step()
                yield loss.item()
        print(json.dumps([list(losses("vulkan")), list(losses("cpu")), [event.op for event in guard.report.events]]))
    """
    actual, expected, interventions = on_vulkan(START[interceptor], code)
    assert (actual, interventions) == (pytest.approx(expected, rel=1e-3), [])


def test_doctor():
    child = run_command("doctor", "--import", "torchvulkan", "--device", "vulkan", **NO_OTHER_DEVICE)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "torchvulkan" in child.stdout
    assert "packs: none" in child.stdout


def test_opinfo_raises_no_false_alarm(tmp_path):
    script = Path(__file__).parents[1] / "sweeps" / "on_vulkan.py"
    entries = "add,cat,sort,softmax,cumsum,index_add,tril,nn.functional.conv2d,nn.functional.layer_norm,asinh"
    options = "--ops", entries, "--dtypes=float32,float16", "--most=3", "--workers=1", "--seconds=540"
    run(sys.executable, script, "alarms", "--parts=opinfo", *options, "--out", tmp_path, **NO_OTHER_DEVICE)
    records = [json.loads(line) for line in (tmp_path / "alarms.jsonl").read_text().splitlines()]
    entries = [record for record in records if "end" not in record]
    assert len(entries) == 20
    assert all(record["checks"] for record in entries)
    assert {record["subject"] for record in entries if record["alarms"]} <= {"asinh float16"}
    assert not [event for record in entries for event in record["events"] if event["rule"] == "missing-kernel"]
