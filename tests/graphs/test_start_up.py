"""How the compile pass is joined, seen from a fresh process."""

import pytest
from support import run_on_device


def test_patches_come_with_dynamo_and_go_with_the_guard():
    result = run_on_device("""
        import sys, wrapt
        with dispatchguard.guard():
            heavy = {"torch._dynamo", "torch._inductor", "dispatchguard.graphs.compile.graph_pass"}
            assert not heavy & sys.modules.keys()
            x = torch.ones(2, 9, device="mps")
            from torch._dynamo.backends import common
            assert isinstance(common.aot_module_simplified, wrapt.FunctionWrapper)
        assert not isinstance(common.aot_module_simplified, wrapt.FunctionWrapper)
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_variable_guards_compiled_code():
    result = run_on_device(
        """
        from torch._dynamo.testing import AotEagerAndRecordGraphs
        backend = AotEagerAndRecordGraphs()
        print(torch.compile(lambda x: x.double() + 2**-40, backend=backend)(torch.ones((), device="mps")).item())
        assert "dispatchguard.eager" in backend.fw_graphs[0].code
        """,
        DISPATCHGUARD=1,
    )
    assert result.returncode == 0 and float(result.stdout) == 1 + 2**-40, result.stderr
