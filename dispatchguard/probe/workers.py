"""How a worker starts, and which entries it is given."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from dispatchguard._util import first_line
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.policy.ops.names import did_you_mean, op_key
from dispatchguard.probe.pool import Channel, Crash, Done, Pool

VARIANTS = ("strided", "transposed", "offset", "empty", "in-place")


class Workers(NamedTuple):
    """The settings with which each worker process starts."""

    device: str = "mps"
    simulate: bool = False  # use the simulator where there is no mps device
    processes: int = 2
    timeout: float = 60.0  # seconds that one step may take before it counts as a hang

    def pool(self) -> Pool:
        if missing := [name for name in ("expecttest", "numpy") if find_spec(name) is None]:
            raise GuardError(f"OpInfo needs {' and '.join(missing)}: install dispatchguard with its probe extra")
        return Pool(partial(_start, self.simulate), self.processes, self.timeout, may_fork=self.device == "mps")


def _start(simulate: bool) -> None:
    import dispatchguard.probe.samples

    dispatchguard.disable()  # a guard from the environment would hide what the device does
    for name in [name for name in os.environ if name.startswith("DISPATCHGUARD")]:
        del os.environ[name]
    torch.set_num_threads(1)
    if simulate:
        from dispatchguard import simulator

        simulator.install_if_needed()


def wait_for_device(device: str) -> None:
    """Ends the process if the device is beyond use, as CUDA is after a failed assertion in a kernel."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        print(first_line(error), flush=True)
        os._exit(1)


class Listing(NamedTuple):
    name: str
    aliases: frozenset[str]  # what `--ops` may call it
    dtypes: frozenset[str]  # those that the CPU has
    lacking: frozenset[str]  # those of them that OpInfo says the device lacks


def _list_entries(device: str, channel: Channel) -> None:
    from dispatchguard._torch.opinfo import ENTRIES

    listings = []
    for name, entry in ENTRIES.items():
        aliases = {
            name,
            entry.name,
            entry.name.rpartition(".")[2],
            entry.name.replace(".", "_"),
            entry.aten_name or name,
        }
        cpu, own = (frozenset(map(dtype_name, entry.supported_dtypes(each))) for each in ("cpu", device))
        listings.append(Listing(name, frozenset(map(str.lower, aliases)), cpu, cpu - own))
    channel.send(listings)


def entries_named(pool: Pool, device: str, names: Sequence[str]) -> list[Listing]:
    """Every entry if there are no names. A worker is asked, so that this process need not import OpInfo."""
    pool.tasks.append(partial(_list_entries, device))
    (listings,) = [message for _, message in pool.results() if not isinstance(message, Done)]
    if isinstance(listings, Crash):
        raise GuardError(f"a worker process died while it listed OpInfo's entries. {listings.said}")
    return list(dict.fromkeys(found for name in names for found in _called(name, listings))) if names else listings


def _called(name: str, listings: list[Listing]) -> list[Listing]:
    key = op_key(name)
    word = key.split(".")[1] if key.startswith("aten.") else key
    forward = word.removesuffix("_backward").strip("_")
    exact = [listing for listing in listings if f"{listing.name.lower()}.".startswith(f"{word}.")]
    if found := exact or [listing for listing in listings if {word, forward} & listing.aliases]:
        return found
    known = {alias for listing in listings for alias in listing.aliases}
    raise GuardError(f"OpInfo has no samples for {name!r}{did_you_mean(word, known)}")
