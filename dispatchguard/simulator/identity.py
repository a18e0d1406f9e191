"""What `platform` says of the machine, for the libraries that ask it before they use `mps`."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import wrapt

from dispatchguard.simulator.mac import Mac

_MPS = re.compile(r"(?<![a-z])mps(?![a-z])", re.IGNORECASE)
_KNOW_BETTER = ("torch", "dispatchguard", "platform")


def patch(mac: Mac) -> None:
    """Only code that names `mps` is told of a Mac. Other code picks compilers and shared libraries by the answer."""
    macos = "{}.{}".format(*mac.macos)
    answers = {
        "system": "Darwin",
        "machine": "arm64",
        "mac_ver": (macos, ("", "", ""), "arm64"),
        "platform": f"macOS-{macos}-arm64-arm-64bit",
    }
    for name, answer in answers.items():
        wrapt.wrap_function_wrapper(platform, name, partial(_answer_device_code, answer))
    wrapt.wrap_function_wrapper(platform, "processor", lambda *_: "arm")  # Linux leaves it vague, so no build reads it


def _answer_device_code(answer: object, original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    caller = sys._getframe(1)
    while (package := str(caller.f_globals.get("__name__")).partition(".")[0]) == "wrapt" and caller.f_back:
        caller = caller.f_back
    return answer if package not in _KNOW_BETTER and _names_mps(caller.f_code) else original(*args, **kwargs)


@lru_cache(maxsize=256)
def _names_mps(code: CodeType) -> bool:
    words = (word for word in code.co_consts if isinstance(word, str) and " " not in word)  # no docstring, no message
    return any(map(_MPS.search, (code.co_name, *code.co_names, *words)))
