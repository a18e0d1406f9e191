"""Whoever starts a thread, it never shares the device's encoder with another."""

import logging
import sys
import threading

import pytest
import torch
from support import run_on_device, sample

from dispatchguard.intercept import threads

# Each runs `work` on two threads at once.
STARTERS = {
    "a multiprocessing pool": "multiprocessing.pool.ThreadPool(2).map(work, range(2))",
    "a pool's callback": """
        pool = multiprocessing.get_context("fork").Pool(1)
        pending = pool.apply_async(int, callback=work)
        work(), pending.wait()
    """,
    "_thread": """
        done = threading.Event()
        _thread.start_new_thread(lambda: work() or done.set(), ())
        work(), done.wait()
    """,
    "native code": """
        libc, handle, met = ctypes.CDLL(None), ctypes.c_ulong(), threading.Event()
        callback = ctypes.CFUNCTYPE(None)(lambda: (x.cumsum(0), met.set(), work()) and None)
        libc.pthread_create(ctypes.byref(handle), None, callback, None)
        met.wait(), work(), libc.pthread_join(handle, None)
    """,
}
SETTLED = """
    import _thread, ctypes, multiprocessing.pool, textwrap, threading, standin_mps
    dispatchguard.enable()
    x = torch.ones(4).to("mps")
    def work(_=None):
        for _ in range(1200):
            x.sin()
    x.cumsum(0), x.cumsum(0), work()
    standin_mps.abort_on_overlap()
"""


@pytest.mark.parametrize("starter", STARTERS)
def test_two_threads_take_turns(stand_in, starter):
    child = run_on_device(f"{SETTLED}\n    exec(textwrap.dedent({STARTERS[starter]!r}))")
    assert child.returncode == 0, child.stderr


# These threads call no op that still has a hook.
UNANNOUNCED = {
    "a name bound earlier": """
        done = _thread.allocate_lock()
        done.acquire(), start(work, (done.release,)), work(), done.acquire()
    """,
    "native code": """
        libc.pthread_create(ctypes.byref(handle), None, callback, None), work(), libc.pthread_join(handle, None)
    """,
}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
@pytest.mark.parametrize("starter", UNANNOUNCED)
def test_a_thread_that_meets_no_hook_takes_turns(stand_in, starter):
    child = run_on_device(f"""
        import _thread, ctypes, textwrap, standin_mps
        start, libc, handle = _thread.start_new_thread, ctypes.CDLL(None), ctypes.c_ulong()
        dispatchguard.enable()
        x = torch.ones(4).to("mps")
        def work(finish=lambda: None):
            try:
                for _ in range(1500):
                    x.tanh()
            finally:
                finish()
        callback = ctypes.CFUNCTYPE(None)(lambda: work())
        starter = compile(textwrap.dedent({UNANNOUNCED[starter]!r}), "starter.py", "exec")
        standin_mps.abort_on_overlap(), work(), work()
        exec(starter)
    """)
    assert (child.returncode, child.stderr) == (0, "")


def test_two_threads_abort_without_the_guard(stand_in):
    code = SETTLED.replace("dispatchguard.enable()", "") + "    " + STARTERS["a multiprocessing pool"]
    assert "two threads are encoding" in run_on_device(code).stderr


def test_a_data_loader_is_no_second_thread():
    child = run_on_device("""
        import threading
        from dispatchguard.intercept import threads
        loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
        print(threading.active_count() > 1, threads.has_others())
    """)
    assert child.stdout == "True False\n", child.stderr


def test_a_tensor_grows_inside_a_hook_beside_a_thread(hooks, device):
    from dispatchguard.intercept.hooks.table import all_tables

    vector = sample(3, device=device)
    with hooks() as guard:
        (thread := threading.Thread(target=int)).start()
        assert any("aten::resize_" in table.hooked_names() for table in all_tables())
        thread.join()
        for size in (100, 100, 0, 200):
            assert vector.resize_(size).shape == (size,)
    assert torch.equal(vector[:3].cpu(), sample(3))
    assert not guard.report.events


def test_no_wait_in_a_backward_pass_lets_go_of_the_gil(stand_in):
    child = run_on_device("""
        plain, in_backward = torch._C._mps_deviceSynchronize, []
        torch._C._mps_deviceSynchronize = lambda: in_backward.append(torch._C._current_graph_task_id() != -1) or plain()
        dispatchguard.enable()
        def gradient(device):
            x = torch.linspace(1, 2, 8).to(device).requires_grad_()
            (x.sin().sum() + torch.special.log_ndtr(x).sum() + x.cpu().cumsum(0).sum().to(device)).backward()
            return x.grad.cpu()
        torch.testing.assert_close(gradient("mps"), gradient("cpu"))
        print(sorted(set(in_backward)))
    """)
    assert child.stdout == ("[False]\n" if torch.__version__ < "2.15" else "[False, True]\n"), child.stderr


def test_a_python_without_the_gil_is_told_once(protect, no_live_tensors, monkeypatch, caplog):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    threads.warn_without_gil.cache_clear()
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            with protect():
                pass
    assert ["threads are not protected" in record.getMessage() for record in caplog.records] == [True]
