"""What PyTorch's own CI expects of each OpInfo entry on a Mac, and how to run an entry on the simulator."""

from __future__ import annotations

import ast
import itertools
import re
import warnings
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.testing._internal import common_dtype
from torch.testing._internal.common_device_type import onlyCUDA

from dispatchguard._torch.opinfo import ENTRIES, tree_map

INSTALLED = Path(torch.__file__).parents[1]
SAMPLES = 60  # of each entry and dtype

_NAMESPACE = vars(common_dtype) | {"torch": torch, "MACOS_VERSION": 15.6}
_SKIPPED = ("SKIPLIST", "EMPTY_OPS_SKIPLIST")
_DIFFERING = ("UNDEFINED_XFAILLIST", "ON_MPS_XFAILLIST")  # by ties, randomness or rounding
# An entry's own definition can put it on a list, by a marker for the tests that compare MPS with the CPU.
_MARKERS = {
    "UNIMPLEMENTED_XFAILLIST": re.compile(r"DecorateInfo\(unittest.expectedFailure, 'TestConsistency'\)"),
    "SKIPLIST": re.compile(r"DecorateInfo\(unittest.skip\([^()]*\), 'TestConsistency'\)"),
}


class Record(NamedTuple):
    lists: dict[str, dict[str, list[torch.dtype] | None]]  # those of common_mps.py; None stands for every dtype
    dtypes_on_mps: dict[tuple[str, str | None], set[torch.dtype]]  # by name and variant; None stands for every variant
    names: set[str]  # of the release's entries

    def verdict(self, entry: Any, dtype: torch.dtype) -> Literal["fails", "differs", "passes", "untested"]:
        def listed(name: str, dtype: torch.dtype = dtype) -> bool:
            dtypes = self.lists.get(name, {}).get(entry.name + entry.variant_test_name, [])
            return dtypes is None or dtype in dtypes

        if entry.name not in self.names or any(map(listed, _SKIPPED)) or onlyCUDA in entry.decorators:
            return "untested"
        supported = self.dtypes_on_mps.get((entry.name, entry.variant_test_name))
        supported = supported or self.dtypes_on_mps.get((entry.name, None))
        if listed("UNIMPLEMENTED_XFAILLIST") or (supported and dtype not in supported):
            return "fails"
        allows = "SUPPORTED_COMPLEX_OPS" in self.lists
        if dtype.is_complex and (not listed("SUPPORTED_COMPLEX_OPS") if allows else listed("UNSUPPORTED_COMPLEX_OPS")):
            # An entry is left off the complex list as well if its results differ, as those of `resize_` do.
            return "differs" if any(listed(name, torch.float32) for name in _DIFFERING) else "fails"
        return "differs" if any(map(listed, _DIFFERING)) else "passes"


def read(root: Traversable) -> Record:
    """`root` holds the folder `torch`: a wheel, or site-packages. Only a Mac defines the lists, so they are parsed."""
    folder = root / "torch/testing/_internal"
    record = Record({}, {}, set())
    nodes = ast.walk(ast.parse((folder / "common_mps.py").read_text("utf-8")))
    for node in next(n for n in nodes if getattr(n, "name", "") == "mps_ops_modifier" and len(n.body) > 1).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            value = _evaluate(node.value)
            name = (node.targets[0] if isinstance(node, ast.Assign) else node.target).id
            record.lists[name] = value if isinstance(value, dict) else dict.fromkeys(value)
    for file in (folder / "common_methods_invocations.py", *(folder / "opinfo/definitions").iterdir()):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))) if file.name.endswith(".py") else ():
            if not isinstance(node, ast.Call):
                continue
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            name = getattr(node.args[0] if node.args else keywords.get("name"), "value", None)
            if not isinstance(name, str):
                continue
            record.names.add(name)
            variant = getattr(keywords.get("variant_test_name", ast.Constant("")), "value", None)
            for list_name, marker in _MARKERS.items():
                if "skips" in keywords and marker.search(ast.unparse(keywords["skips"])):
                    record.lists[list_name][name + (variant or "")] = None
            if "dtypesIfMPS" in keywords:
                record.dtypes_on_mps[name, variant] = set(_evaluate(keywords["dtypesIfMPS"]))
    return record


def _evaluate(node: Any) -> Any:
    return eval(ast.unparse(node), dict(_NAMESPACE))


def pairs(dtypes: list[torch.dtype]) -> Iterator[tuple[Any, torch.dtype]]:
    """Each entry with each of the dtypes that the CPU has for it."""
    for entry in ENTRIES.values():
        yield from ((entry, dtype) for dtype in dtypes if dtype in entry.supported_dtypes("cpu"))


def errors(entry: Any, dtype: torch.dtype) -> Iterator[Exception]:
    """Makes and runs the entry's samples on `mps`, as upstream does, and yields each error that the CPU has not."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    try:
        for sample in itertools.islice(entry.sample_inputs("mps:0", dtype, set_seed=False), SAMPLES):
            call = (sample.input, sample.args, sample.kwargs)
            if (error := _error_of(entry, *call)) and not _error_of(entry, *tree_map(_on_cpu, call)):
                yield error
    except Exception as error:
        yield error


def _error_of(entry: Any, first: Any, args: Any, kwargs: Any) -> Exception | None:
    try:
        entry.op(first, *args, **kwargs)
    except Exception as error:
        return error
    return None


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("mps") else value
