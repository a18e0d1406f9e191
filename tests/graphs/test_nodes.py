"""Graphs hold ops that never reach the dispatcher."""

import pytest
import torch

from dispatchguard._torch.operators import operator_of


@pytest.mark.parametrize(
    ("overload", "arguments"), [(torch.ops.prim.device.default, (torch.ones(1),)), (torch.ops.aten.add.int, (1, 2))]
)
def test_op_that_only_torchscript_knows_can_be_described_and_run(overload, arguments):
    assert operator_of(overload).run_boxed(*arguments) == overload(*arguments)
