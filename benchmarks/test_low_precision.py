"""float8 decoding and the float8 and int8 products on the device, beside a CPU fallback, at a large model's sizes."""

from functools import partial

import pytest
import torch

import dispatchguard

FLOAT8 = torch.float8_e4m3fn
# Rows, inputs and outputs of a feed-forward layer of Llama 3 8B. Smaller where the device is the CPU in disguise.
INPUTS, OUTPUTS = (4096, 14336) if torch.cuda.is_available() else (256, 512)
RULES = {
    "decode": ('ops = ["aten._to_copy.default"]\ndtypes = ["float8_e4m3fn"]', "upcast"),
    "_scaled_mm": ('ops = ["aten._scaled_mm"]', "decompose"),
    "_int_mm": ('ops = ["aten._int_mm"]', "decompose"),
}


def _bytes(device, *shape):
    """Read as float8_e4m3fn, these are below 2 in size and never NaN."""
    return (torch.randint(256, shape, dtype=torch.uint8) & 0xBF).to(device)


def _work(name, rows, device):
    left, weight = _bytes(device, rows, INPUTS), _bytes(device, OUTPUTS, INPUTS)
    if name == "decode":
        return lambda: weight.view(FLOAT8).to(torch.bfloat16)
    if name == "_int_mm":
        return partial(torch._int_mm, left.view(torch.int8), weight.view(torch.int8).T)
    scale = torch.tensor(0.5, device=device)
    return lambda: torch._scaled_mm(left.view(FLOAT8), weight.view(FLOAT8).T, scale, scale, out_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "rows"), [("decode", 0), ("_scaled_mm", 1), ("_scaled_mm", 4), ("_int_mm", 32), ("_int_mm", 1024)]
)
def test_on_the_device_beside_a_fallback(race, figure, device, tmp_path, name, rows):
    def guard(action):
        path = tmp_path / f"{action}.toml"
        path.write_text(f'[[rule]]\nid = "{action}"\nreason = "Timed."\naction = "{action}"\n{RULES[name][0]}\n')
        return dispatchguard.guard(device=device, rules=[path], verify=False)

    work, fallback, remedy = _work(name, rows, device), guard("cpu"), guard(RULES[name][1])
    with fallback:
        expected = work().cpu()
    with remedy:
        torch.testing.assert_close(work().cpu(), expected, **({"rtol": 0.02, "atol": 0.02} if "scaled" in name else {}))
    assert {event.action for event in remedy.report.events} - {"store"} == {RULES[name][1]}

    row = f"{name}, {rows} rows" if rows else name
    times = race({"cpu": (lambda: fallback, work), "device": (lambda: remedy, work)}, rounds=1, tries=2, warm_ups=0)
    if device == "cuda":  # elsewhere the device is the CPU
        figure("low precision", row, "times faster", times["cpu"] / times["device"])
        torch.cuda.reset_peak_memory_stats()
        with remedy:
            result = work()
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()  # the result is in both
        figure("low precision", row, "peak extra MB", extra / 1e6)
        assert result.is_cuda and extra < 512e6
