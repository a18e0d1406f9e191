"""Builds the stand-in, once for each source and torch. As a script, builds it or says why it cannot."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).resolve().with_name("device.cpp")


def _home_of(package: str) -> Path:
    return Path(find_spec(package).origin).parent  # not imported: a script that only starts workers saves seconds


def _compiler() -> str | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def obstacle() -> str | None:
    """Why this machine cannot have the stand-in."""
    if sys.platform != "linux":
        return "the stand-in needs a Linux build of torch"
    if re.search(r"^cuda\b.*= *['\"]", (_home_of("torch") / "version.py").read_text(), re.MULTILINE):
        return "the stand-in needs a CPU build of torch, since autograd refuses to have both MPS and CUDA"
    if not _compiler() and not (_cache() / "device.so").exists():
        return "the stand-in needs a C++20 compiler: install g++, or name one in CXX"
    return None


def variables(empty_jobs: str = "abort-unless-elementwise") -> dict[str, str]:
    """The environment in which `import torch` installs the stand-in. A STANDIN_MPS that is already set holds."""
    path = [str(_SOURCE.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {"STANDIN_MPS": os.environ.get("STANDIN_MPS") or empty_jobs, "PYTHONPATH": os.pathsep.join(path)}


def _cache() -> Path:
    torch = _home_of("torch")
    sources = b"".join(path.read_bytes() for path in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))))
    identity = sources + (torch / "version.py").read_bytes() + bytes(torch)
    return Path.home() / ".cache" / "standin_mps" / hashlib.sha256(identity).hexdigest()[:12]


def _made(name: str, make) -> Path:
    path = _cache() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                make(draft := path.with_suffix(".draft"))
                draft.rename(path)
    return path


def _compile(target: Path) -> None:
    if reason := obstacle():
        raise SystemExit(reason)  # `import torch` would bury any other exception
    torch = _home_of("torch")
    torch = torch if (torch / "include/ATen/ATen.h").exists() else Path(sys.prefix)  # where conda keeps libtorch
    subprocess.run(
        [_compiler(), "-std=c++20", "-O1", "-w", "-shared", "-fPIC", _SOURCE, f"-I{torch}/include",
         f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib", "-o", target],
        check=True,
    )  # fmt: skip


def library() -> Path:
    return _made("device.so", _compile)


def _list_kernels(target: Path) -> None:
    import yaml

    text = (_home_of("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {e["func"].split("(")[0]: e for e in yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))}
    tables = {
        op: {key.strip(): function for keys, function in entry.get("dispatch", {}).items() for key in keys.split(",")}
        for op, entry in entries.items()
    }
    dense = [op for op, e in entries.items() if "MPS" in tables[op] | tables.get(e.get("structured_delegate"), {})]
    sparse = {op: table["SparseMPS"] == table.get("SparseCPU") for op, table in tables.items() if "SparseMPS" in table}
    target.write_text(json.dumps({"dense": dense, "sparse": sparse}))


def kernels() -> dict:
    """By torch's own list: the "dense" ops that MPS has, and the "sparse" ones with whether the CPU shares each."""
    return json.loads(_made("kernels.json", _list_kernels).read_text())


if __name__ == "__main__":
    sys.exit(obstacle() or print(library()))
