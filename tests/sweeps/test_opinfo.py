"""PyTorch's OpInfo samples give the CPU's answer under the guard. Also a script: `python tests/test_opinfo.py -h`."""

import argparse
import os
import sys
from collections import Counter

import pytest
import torch
from opinfo_sweep import Setting, sweep

from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.policy.rules.loading import load
from dispatchguard.probe.workers import VARIANTS, Workers

pytestmark = pytest.mark.slow

# Entries that are known to differ from the CPU, each with its cause.
KNOWN = {
    "nn.functional.scaled_dot_product_attention": "a gradient that should be zero holds other rounding noise",
    "renorm": "in float64, torch's gradient formula asks for a float32 norm on MPS, which raises",
    "nn.functional.multi_margin_loss": "on an empty batch the CPU returns uninitialised memory",
    "nn.functional.multilabel_margin_loss": "on an empty batch the CPU returns uninitialised memory",
}


def lifted_ids(device, interceptor):
    # In this setting the stand-in aborts even in kernels that Metal's return early from.
    if (device, interceptor, os.environ.get("STANDIN_MPS")) == ("mps", "hooks", "abort"):
        return tuple(trust.id for trust in load("mps").pack.trust)
    return ()


def unexplained(tallies):
    return {
        subject: tally.failures[0]
        for subject, tally in tallies.items()
        if tally.failures and not subject.is_sparse and subject.entry not in KNOWN
    }


@pytest.mark.parametrize("interceptor", ["mode", "hooks"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_samples_give_the_cpu_answer(dtype, interceptor):
    setting = Setting(interceptor, ignore=lifted_ids("mps", interceptor), backward=True)
    tallies = sweep(Workers(simulate=True), setting, [dtype])
    assert len(tallies) > 600
    assert unexplained(tallies) == {}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("interceptor", ["mode", "hooks", "none"])
def test_pairs_that_cuda_lacks_need_the_guard_and_no_more(interceptor):
    tallies = sweep(Workers("cuda"), Setting(interceptor), (), only_lacking=True)
    assert len(tallies) > 100
    assert len(unexplained(tallies)) > 100 if interceptor == "none" else unexplained(tallies) == {}


def summary(tallies, most_shown):
    for subject, tally in tallies.items():
        if tally.failures:
            count = len(tally.failures)
            known = f" (known: {KNOWN[subject.entry]})" if subject.entry in KNOWN else ""
            name = f"{subject.entry} {subject.dtype}{' sparse' * subject.is_sparse}"
            yield f"FAIL {name}: {count} of {count + tally.right.total()} samples{known}"
            yield from (f"    {failure}" for failure in tally.failures[:most_shown])
    groups = {}
    for subject, tally in tallies.items():
        groups.setdefault((subject.is_sparse, subject.dtype), []).append(tally)
    for (is_sparse, dtype), group in sorted(groups.items()):
        right = sum(not tally.failures for tally in group)
        bases = sum((tally.right for tally in group), Counter())
        by = ", ".join(f"{count} by {basis}" for basis, count in bases.most_common()) or "none"
        yield f"{dtype}{', sparse samples' * is_sparse}: {right} of {len(group)} entries right (samples right: {by})"
    dense = [tally for subject, tally in tallies.items() if not subject.is_sparse]
    yield f"in all: {sum(not tally.failures for tally in dense)} of {len(dense)} entries right, sparse samples apart"


def main():
    def listed(text):
        return tuple(filter(None, text.split(",")))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mps", help="mps, simulated if there is none, or cuda")
    parser.add_argument("--dtype", type=listed, default=("float32",), help="a,b or all")
    parser.add_argument("--interceptor", choices=["mode", "hooks", "none"], default="mode")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--variants", action="store_true", help="add empty, in-place and non-contiguous variants")
    parser.add_argument("--lacking", action="store_true", help="only what OpInfo says the device lacks")
    parser.add_argument("--rules", type=listed, default=(), help="extra packs: a,b")
    parser.add_argument("--ignore", type=listed, default=(), help="rule ids: a,b")
    parser.add_argument("--ops", type=listed, default=(), help="entries: a,b")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--show", type=int, default=2, help="failures to print for each entry")
    given = parser.parse_args()
    ignore = given.ignore + lifted_ids(given.device, given.interceptor)
    setting = Setting(given.interceptor, given.rules, ignore, given.backward, VARIANTS if given.variants else ())
    dtypes = [] if given.dtype == ("all",) else [dtype_name(parse_dtype(name)) for name in given.dtype]
    workers = Workers(given.device, given.device == "mps", given.workers)
    tallies = sweep(workers, setting, dtypes, given.ops, given.lacking)
    print(*summary(tallies, given.show), sep="\n")
    return bool(unexplained(tallies))


if __name__ == "__main__":
    sys.exit(main())
