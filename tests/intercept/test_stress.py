"""Many threads, many calls, forks and interruptions leave no damage."""

import gc
import itertools
import sys

import pytest
import torch
from support import counts, run_on_device, sample

import dispatchguard
from dispatchguard.intercept.state import NO_WORK, thread


def test_eight_threads_entering_leaving_enabling_and_disabling():
    child = run_on_device("""
        import logging, sys
        from concurrent.futures import ThreadPoolExecutor
        logging.disable()
        sys.setswitchinterval(1e-5)
        host = torch.eye(3) * 2

        def work(number):
            matrix = host.to("mps")
            for step in range(12):
                if number < 2:
                    dispatchguard.enable() if (step + number) % 2 else dispatchguard.disable()
                with dispatchguard.guard() as guard:
                    for _ in range(5):
                        assert torch.special.log_ndtr(matrix).tolist() == torch.special.log_ndtr(host).tolist()
                    if number == 7:
                        assert (matrix.double() + 2**-40).sum().item() == (host.double() + 2**-40).sum().item()
                assert guard.report.events[0].count == 5
                assert torch._C._len_torch_dispatch_stack() == 0
                for _ in range(20):
                    assert (matrix @ matrix).sum().item() == 12

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
        dispatchguard.disable()
    """)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("calls", [3_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(protect, device, rule_file, calls):
    nothing, vector = torch.empty(0, dtype=torch.int32, device=device), sample(2, device=device)

    def work(rounds):
        for number in range(rounds):
            ~nothing, vector.sin(), vector * (number + 0.5), vector.sum()
        gc.collect()
        return sys.getallocatedblocks()

    with protect(rules=[rule_file('ops = ["sin"]', 'action = "cpu"')]) as guard:
        before = work(1100)
        assert work(calls // 4) - before < 500  # a leak would take a block a round
    assert counts(guard) == {"bitwise_not": 1100 + calls // 4, "sin": 1100 + calls // 4}


def test_entering_guards_leaves_nothing_behind(device):
    def work():
        for _ in range(600):
            with dispatchguard.guard():
                torch.ones(0, device=device).sum()
        gc.collect()
        return sys.getallocatedblocks()

    before = work()
    assert work() - before < 400


def test_ctrl_c_at_any_line_of_a_fallback(protect, device, rule_file):
    def survives(stop_at, *tensors):
        lines = iter(range(stop_at, 0, -1))

        def interrupt(frame, event, _):
            if "remedies" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines, 0) == 1:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            torch.native_batch_norm(batch, None, None, *tensors, True, 0.5, 1e-5)
        except KeyboardInterrupt:
            return False
        finally:
            sys.settrace(None)
        return True

    batch, written = sample(4, 2, device=device), set()
    with protect(rules=[rule_file('ops = ["native_batch_norm"]', 'action = "cpu"')]):
        depth = torch._C._len_torch_dispatch_stack()
        for stop_at in itertools.count(1):
            statistics = torch.ones(2, 2, device=device)
            if survives(stop_at, *statistics):
                break
            written.add(statistics.cpu().ne(1).sum().item())
            assert (torch._C._len_torch_dispatch_stack(), thread.own_work()) == (depth, NO_WORK)
    assert written == {0, 4}


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal does not survive a fork")
def test_a_fork_while_another_thread_holds_the_guards_locks():
    child = run_on_device("""
        import os, signal, threading
        stop = threading.Event()
        dispatchguard.enable()  # a fork during another thread's import hangs in Python's own lock

        def churn():
            while not stop.wait(0.001):
                dispatchguard.enable()

        churner = threading.Thread(target=churn, daemon=True)
        churner.start()
        for _ in range(5):
            if (pid := os.fork()) == 0:
                signal.alarm(30)
                dispatchguard.enable()
                os._exit(int(torch.ones(0, device="mps").sum()))
            assert os.waitpid(pid, 0)[1] == 0
        stop.set(), churner.join()
    """)
    assert child.returncode == 0, child.stderr
