"""Which ops the installed torch implements for MPS, by the operator list that every build of it ships."""

from __future__ import annotations

import re
from pathlib import Path

import torchgen  # type: ignore[import-untyped]

from dispatchguard._torch import simulator as private

NATIVE_FUNCTIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"

_MPS_KERNEL = re.compile(r"^ +(?:\w+ *, *)*MPS(?: *, *\w+)* *:", re.MULTILINE)
_DELEGATE = re.compile(r"^ +structured_delegate: *([\w.]+)", re.MULTILINE)


def ops_with_mps_kernels() -> list[str]:
    """Names such as "add.Tensor". The file is scanned, since parsing it takes longer than the rest of `install`."""
    blocks = NATIVE_FUNCTIONS.read_text(encoding="utf-8").split("\n- func:")[1:]
    entries = {block.partition("(")[0].strip(): block for block in blocks}
    direct = {name for name, block in entries.items() if "MPS" in block and _MPS_KERNEL.search(block)}
    direct.update(private.aten_ops_registered_for("MPS"))  # a few are registered by hand, in every build
    return [name for name, block in entries.items() if direct.intersection([name, *_DELEGATE.findall(block)])]
