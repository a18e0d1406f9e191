"""The simulator beside the CPU that it computes on."""

import pytest
import torch
from racing import repeated
from workloads import WORKLOADS

from dispatchguard import simulator


def large_product(device):
    matrix = torch.ones(1024, 1024, device=device)
    return repeated(lambda: matrix @ matrix, 2)


WORK = {name: WORKLOADS[name] for name in ("op: add", "Llama decoding", "ResNet training")}
WORK["mm, 1024 x 1024"] = large_product


@pytest.mark.parametrize("name", WORK)
def test_beside_the_cpu(race, figure, device, name):
    if not simulator.is_installed():
        pytest.skip("this machine has a device of its own")
    times = race({place: WORK[name](place) for place in ("cpu", device)}, rounds=5)
    figure("simulator", name, "time / plain CPU", times[device] / times["cpu"])
