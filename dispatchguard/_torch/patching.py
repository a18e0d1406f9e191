"""Every patch that the guard makes, apart from its kernel hooks. The simulator lists its own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import wrapt

from dispatchguard._torch import missing_name
from dispatchguard._torch.registration import Registration, overriding_quietly

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Callable[..., Any], Any, Args, Kwargs], Any]

# Functions are written `module:attribute`, and kernels `namespace::op`.
PATCHES = {
    # While hooks are in:
    "torch.library:Library.impl": "A hook must step aside for a new kernel, and then cover it.",
    "torch._C:_dispatch_get_computed_kernel_for_dispatch_key": "get_kernel must give the kernel, and not its hook.",
    "torch._ops:_Ops.load_library": "The library's ops need hooks.",
    "torch._ops:_OpNamespace.__getattr__": "An extension module registers its ops unseen; this is their first use.",
    "torch._C:_from_dlpack": "It puts a first tensor on the device without any op.",
    "torch._C:_set_default_dtype": "Under a float64 default, a trusted op on integers yields float64.",
    "torch._C:_set_default_tensor_type": "It sets the default dtype too.",
    "threading:Thread.start": "Trusted ops need their hooks back before a second thread can call them.",
    "_thread:start_new_thread": "It starts a thread too.",
    "torch._C:_mps_deviceSynchronize": "It commits the command buffer without the GIL or the stream's queue.",
    "torch._C:_accelerator_synchronizeDevice": "It does the same.",
    # While a float64 or float8 tensor is on the device:
    "torch._tensor_str:_tensor_str": "It picks the format of an mps tensor from a float32 copy.",
    # While a guard is active, once torch.compile has been imported:
    "torch._dynamo.guards:CheckFunctionManager.__init__": "Compiled code must be reused under the same rules only.",
    "torch._dynamo.backends.common:aot_module_simplified": "Each graph is guarded before it is compiled.",
    # Under `dispatchguard diagnose`:
    "torch.fx.traceback:format_stack": "Each autograd node keeps its result, which must name the module.",
    # From the first guard on, since a backward pass can outlast its block:
    "torch.mps:_initialized": "Without it, torch.utils.checkpoint does not restore the device's random state.",
    "torch.mps:device": "torch.utils.checkpoint enters it around that state.",
    "aten::convolution": "Under a mode or a remedy, torch.jit.trace loses it and the other ops in `_torch/tracer.py`.",
    "aten::ctc_loss.Tensor": "Under any dispatch mode it stops accepting its lengths on the CPU.",
    "aten::linalg_svd": "Up to torch 2.13, its MPS kernel has a gradient only while autograd is on inside it.",
}


class _Place(NamedTuple):
    owner: Any
    attribute: str


def _listed(name: str) -> str:
    if name not in PATCHES:
        raise KeyError(f"{name} is not in PATCHES")
    return name


def _place(name: str) -> _Place:
    module, _, path = _listed(name).partition(":")
    *owners, attribute = path.split(".")
    try:
        return _Place(reduce(getattr, owners, sys.modules[module]), attribute)
    except (AttributeError, KeyError):
        raise missing_name(name.replace(":", ".")) from None


class Patch:
    """Wraps a function while it is switched on."""

    def __init__(self, name: str, wrapper: Wrapper) -> None:
        self._place = _place(name)
        if self._place.attribute not in vars(self._place.owner):
            raise missing_name(name.replace(":", "."))
        self._wrapper = wrapper
        self._installed: Any = None
        self._is_on = False

    def switch(self, on: bool) -> None:
        """A switch that is interrupted is made whole by the next."""
        owner, name = self._place
        self._is_on, present = on, vars(owner)[name]
        if self._installed is not None and present is self._installed.__wrapped__:
            self._installed = None
        if on and self._installed is None:
            self._installed = wrapt.FunctionWrapper(present, self._wrapper, enabled=lambda: self._is_on)
            setattr(owner, name, self._installed)
        elif not on and present is self._installed:
            # Under someone else's later patch, this one stays in place, switched off.
            setattr(owner, name, self._installed.__wrapped__)
            self._installed = None


def supply(name: str, value: Any) -> None:
    """Adds an attribute, unless this torch release has it."""
    owner, attribute = _place(name)
    vars(owner).setdefault(attribute, value)


def override_kernel(name: str, dispatch_key: str, kernel: Callable[..., Any]) -> Registration:
    """`kernel` takes the key set first. It stays while the registration is held."""
    with overriding_quietly():
        return Registration(_listed(name), dispatch_key, kernel, with_keyset=True).install()
