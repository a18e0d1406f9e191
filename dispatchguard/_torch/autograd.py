"""What torch knows of the autograd node and the module that an op runs in."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.fx.traceback

from dispatchguard._torch import private

MODULE_CALL = private("nn.Module._call_impl").__code__  # its `self` is the module
BACKWARD_CALL = private("autograd.graph._engine_run_backward").__code__
COMPILER = "torch._dynamo"
COMPILED_CALLS = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "eval_frame.py")  # the file that has them
COMPILED_CHILD = "_orig_mod"  # the module inside the one that torch.compile returns
STACK_FORMATTER = "torch.fx.traceback:format_stack"  # anomaly mode keeps what this returns with each new node
OVERFLOW_CHECK = "aten._amp_foreach_non_finite_check_and_unscale_"  # GradScaler's


def stack_kept_with(node: Any) -> Any:
    return node.metadata.get("traceback_")


def serial_number(node: Any) -> int:
    return node._sequence_nr()
