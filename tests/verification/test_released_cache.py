"""A cache that commit eb2a78f wrote: `cumsum` is healthy there, `cumprod` is wrong, and a run died inside `tanh`."""

import shutil
from pathlib import Path

import pytest
import torch
from support import assert_like_cpu, counts

import dispatchguard
from dispatchguard.cli import main
from dispatchguard.verification import findings

(RELEASED,) = (Path(__file__).parent / "released_cache").glob("mps-*")


def compute(device):
    x = torch.arange(1.0, 5.0).to(device)
    return x.cumsum(0), x.cumprod(0), x.tanh()


@pytest.mark.parametrize("is_in_todays_folder", [False, True])
def test_it_stops_nothing_is_not_trusted_and_can_be_cleared(
    protect, device, breaks, own_cache, next_run, caplog, is_in_todays_folder
):
    todays = findings.folder_for(dispatchguard.guard().engine().policy.target)
    folder = shutil.copytree(RELEASED, todays if is_in_todays_folder else own_cache / RELEASED.name, dirs_exist_ok=True)
    assert sorted(path.suffix for path in folder.rglob("*.*")) == [".jsonl", ".note"]
    next_run()
    breaks("cumsum")
    assert not compute(device)[0].cpu().any()

    with protect() as guard:
        assert_like_cpu(compute, device)
    assert counts(guard) == {"cumsum": 1}
    assert "the last run" not in caplog.text

    assert main(["cache", "--clear"]) == 0
    assert list(own_cache.iterdir()) == []
