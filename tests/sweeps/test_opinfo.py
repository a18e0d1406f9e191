"""PyTorch's OpInfo samples give the CPU's answer under the guard. Also a script, which uses the stand-in."""

import argparse
import sys
from collections import Counter

import forced_rules
import harness
import pytest
import torch
from opinfo_sweep import Setting, sweep

from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.probe.workers import VARIANTS, Workers

# Entries that are known to differ from the CPU, each with its cause.
KNOWN = {
    "nn.functional.scaled_dot_product_attention": "a gradient that should be zero holds other rounding noise",
    "nn.functional.multi_margin_loss": "on an empty batch the CPU returns uninitialised memory",
    "nn.functional.multilabel_margin_loss": "on an empty batch the CPU returns uninitialised memory",
}


def unexplained(tallies):
    return {
        subject: [*tally.failures, *tally.alarms][0]
        for subject, tally in tallies.items()
        if tally.alarms or (tally.failures and not subject.is_sparse and subject.entry not in KNOWN)
    }


def test_thresholds_are_found_shrunk_and_restored():
    def sizes():
        return [getattr(module, name) for module, name in harness.thresholds() if name == "CHUNK_BYTES"]

    with harness.small_thresholds():
        assert set(sizes()) == {256}
    assert min(sizes()) > 256


def test_a_few_entries_past_the_size_thresholds():
    entries = "--ops", "addmm,cat,nn.functional.batch_norm", "--dtype", "float32,float64", "--most", 4, "--workers", 1
    output = harness.run_script(__file__, *entries, "--backward", "--small-thresholds", "--force", "chunk")
    assert "in all: 8 of 8 entries right" in output


@pytest.mark.slow
@pytest.mark.parametrize("interceptor", harness.INTERCEPTORS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", ["below the thresholds", "above"])
def test_samples_give_the_cpu_answer(sizes, dtype, interceptor):
    setting = Setting(interceptor, backward=True)
    if sizes == "above":
        setting = setting._replace(rules=forced_rules.paths_of("chunk"), small_thresholds=True, most=12)
    tallies = sweep(Workers(simulate=True), setting, [dtype])
    assert len(tallies) > 600
    assert unexplained(tallies) == {}


@pytest.mark.slow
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
        yield from (f"ALARM {subject.entry} {subject.dtype}: {alarm}" for alarm in tally.alarms[:most_shown])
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
    listed = harness.listed
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mps", help="mps or cuda")
    parser.add_argument("--simulator", action="store_true", help="in place of the stand-in")
    parser.add_argument("--dtype", type=listed, default=("float32",), help="a,b or all")
    parser.add_argument("--interceptor", choices=["mode", "hooks", "none"], default="mode")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--variants", action="store_true", help="add empty, in-place and non-contiguous variants")
    parser.add_argument("--lacking", action="store_true", help="only what OpInfo says the device lacks")
    parser.add_argument("--rules", type=listed, default=(), help="extra packs: a,b")
    parser.add_argument("--ignore", type=listed, default=(), help="rule ids: a,b")
    parser.add_argument("--ops", type=listed, default=(), help="entries: a,b")
    parser.add_argument("--most", type=int, help="samples of each entry")
    parser.add_argument("--calls", type=int, default=2, help="of each sample")
    parser.add_argument("--small-thresholds", action="store_true", help="so that samples are above the guard's sizes")
    parser.add_argument("--force", choices=forced_rules.PACKS, default="none", help="rules to force on")
    parser.add_argument("--no-checks", action="store_true", help="verify=False")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--show", type=int, default=2, help="failures to print for each entry")
    given = parser.parse_args()
    if given.device == "mps" and not given.simulator:
        harness.use_standin(required=False)
    setting = Setting(
        given.interceptor,
        given.rules + forced_rules.paths_of(given.force),
        given.ignore,
        given.backward,
        VARIANTS if given.variants else (),
        max(given.calls, 1),
        given.most,
        given.small_thresholds,
        not given.no_checks,
    )
    dtypes = [] if given.dtype == ("all",) else [dtype_name(parse_dtype(name)) for name in given.dtype]
    workers = Workers(given.device, given.device == "mps", given.workers)
    tallies = sweep(workers, setting, dtypes, given.ops, given.lacking)
    print(*summary(tallies, given.show), sep="\n")
    return bool(unexplained(tallies))


if __name__ == "__main__":
    sys.exit(main())
