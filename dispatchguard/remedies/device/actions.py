"""The remedies that keep a call on the device, by the action that names them.

Each takes the call and the pack entry that matched, and returns the op's result, or NotImplemented where it cannot
serve that call. Each uses ordinary ops alone, so that it can be traced into a graph as well as run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.chunk import chunk
from dispatchguard.remedies.device.contiguous import contiguous
from dispatchguard.remedies.device.decompose import decompose
from dispatchguard.remedies.device.reinterpret import reinterpret
from dispatchguard.remedies.device.upcast import upcast

ON_DEVICE: dict[str, Callable[[Call, Entry], Any]] = {
    "upcast": upcast,
    "reinterpret": reinterpret,
    "contiguous": contiguous,
    "chunk": chunk,
    "decompose": decompose,
}
