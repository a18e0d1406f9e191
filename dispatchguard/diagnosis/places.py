"""Where in the program an op runs: the module, the user's line and, for a backward op, those of the forward pass."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dispatchguard._torch import autograd
from dispatchguard._torch.dispatch import current_autograd_node, is_in_backward
from dispatchguard._torch.patching import Patch
from dispatchguard.policy.ops.call import Call
from dispatchguard.report.events import Location
from dispatchguard.report.location import users_line

_OURS = "dispatchguard."  # generated functions have no module, and are ours too
_MAX_COUNTED = 1 << 16  # in one module; only generated code has so many places


class Place(NamedTuple):
    """One call of an op. It holds text alone, and so keeps nothing of the program alive."""

    op: str
    call: str  # with dtypes and shapes
    number: int  # how often the program has come this way, this time included
    line: Location
    library: str  # the line of an installed package under the user's
    module: str | None  # its path in `model`; None outside any module
    kind: str  # the module's class
    model: str  # the class of the outermost module that holds it
    node: str  # of the backward pass; `line` and `module` are then the forward pass's


class _Site(list[str]):
    """Torch keeps this with an autograd node, as the lines of the stack that made it."""

    def __init__(self, line: Location, library: str, modules: list[weakref.ref[nn.Module]]) -> None:
        super().__init__([f'  File "{line[0]}", line {line[1]}\n'])
        self.line, self.library, self.modules = line, library, modules  # innermost first


def _frames() -> Iterator[FrameType]:
    """Innermost first. Those around a backward pass have nothing to do with its ops."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not autograd.BACKWARD_CALL:
        yield frame
        frame = frame.f_back


def _forward_site() -> _Site | None:
    node = current_autograd_node()
    site = None if node is None else autograd.stack_kept_with(node)
    return site if isinstance(site, _Site) else None


def innermost_module() -> nn.Module | None:
    return next((frame.f_locals["self"] for frame in _frames() if frame.f_code is autograd.MODULE_CALL), None)


class Locator:
    """Reads the Python stack, and so leaves the program's modules as they are: a hook would switch off fast paths."""

    def __init__(self) -> None:
        self.has_met_compiler = False
        self._patch = Patch(autograd.STACK_FORMATTER, lambda *_: self._site())
        self._counts: WeakIdKeyDictionary = WeakIdKeyDictionary()  # by module, and by this object outside any
        self._other_methods: weakref.WeakSet[CodeType] = weakref.WeakSet()

    def switch(self, on: bool) -> None:
        self._patch.switch(on)
        torch.set_anomaly_enabled(on, not on)

    def count(self, call: Call) -> int:
        """Counts one more call at this place. The ops of one autograd node count as one."""
        if not torch.is_anomaly_enabled():  # Lightning switches it off for each run
            torch.set_anomaly_enabled(True, False)
        module, offset = None, None
        for frame in _frames():
            code = frame.f_code
            if offset is None and not str(frame.f_globals.get("__name__", _OURS)).startswith(_OURS):
                offset = frame.f_lasti
            if module is None and code is autograd.MODULE_CALL:
                module = frame.f_locals["self"]
            self.has_met_compiler |= code.co_filename == autograd.COMPILED_CALLS and "compile" in code.co_name
        key: Hashable
        if module is None and (site := _forward_site()):
            node = current_autograd_node()
            module = site.modules[0]() if site.modules else None
            key, visit = (call.op, site.line, site.library, node.name()), autograd.serial_number(node)
        else:
            key, visit = (call.op, users_line(), offset), None
        counts = self._counts.setdefault(self if module is None else module, {})
        count, last_visit = counts.get(key, (0, None))
        count += visit is None or visit != last_visit
        if count > 1 or len(counts) < _MAX_COUNTED:
            counts[key] = count, visit
        return count

    def place(self, call: Call, count: int) -> Place:
        node, site = "", self._site()
        if is_in_backward() and innermost_module() is None:  # else a checkpoint is running its forward pass again
            node, site = getattr(current_autograd_node(), "name", lambda: "the engine")(), _forward_site() or site
        modules = [module for reference in site.modules if (module := reference()) is not None]
        return Place(call.op.name, str(call), count, site.line, site.library, *_path(modules), node)

    def _site(self) -> _Site:
        modules = [weakref.ref(module) for frame in _frames() if (module := self._module_of(frame)) is not None]
        outer = _forward_site()  # a checkpoint's modules run again without their parents
        return _Site(*users_line(), modules + (outer.modules if outer else []))

    def _module_of(self, frame: FrameType) -> Any:
        """Any method counts, such as `vae.decode`, so that a path begins at the model."""
        code = frame.f_code
        if not code.co_argcount or code.co_varnames[0] != "self" or code in self._other_methods:
            return None
        if issubclass(type(owner := frame.f_locals.get("self")), nn.Module):
            return owner
        self._other_methods.add(code)
        return None


def _path(modules: list[nn.Module]) -> tuple[str | None, str, str]:
    for model in reversed(modules):
        for path, module in model.named_modules():
            if module is modules[0] and not path.startswith(autograd.COMPILED_CHILD):
                return path, type(module).__name__, type(model).__name__
    return None, "", ""
