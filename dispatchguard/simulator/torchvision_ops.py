"""The kernels that torchvision's macOS wheels have and its Linux wheels lack, read from 0.25.0 and 0.29.1."""

from __future__ import annotations

from typing import Any

import torch

from dispatchguard._torch import simulator as private

# `_deform_conv2d_backward` and `box_iou_rotated` have no Metal kernel.
FORWARD = ("nms", "deform_conv2d", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
BACKWARD = ("_roi_align_backward", "_roi_pool_backward", "_ps_roi_align_backward", "_ps_roi_pool_backward")


def compute(op: private.Op, *args: Any) -> Any:
    """The shaders take float16 too, which some of the CPU's kernels do not."""
    if args[0].dtype is not torch.float16:
        return op(*args)
    result = op(*(_converted(value, torch.float16, torch.float32) for value in args))
    return _converted(result, torch.float32, torch.float16)


def _converted(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    if isinstance(value, tuple):
        return tuple(_converted(item, old, new) for item in value)
    return value.to(new) if isinstance(value, torch.Tensor) and value.dtype is old else value
