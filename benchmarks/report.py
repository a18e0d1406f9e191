"""Runs the benchmarks on this machine and regenerates docs/performance.md: `python benchmarks/report.py`.

Each kind of device keeps its latest figures in benchmarks/results, so the page also shows those of other machines.
Further arguments go to pytest; `--render` skips the run. On Linux without a GPU it measures the stand-in and the
simulator. With a CUDA GPU it measures what needs one, in under three minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

HERE = Path(__file__).parent
RESULTS, DOCS = HERE / "results", HERE.parent / "docs"
sys.path.append(str(HERE.parent / "tests" / "standin"))
CHARTED = ("guard()", "enable(), 2.13", "enable(), 2.16")
VARIABLES = {
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",  # the peer for CPU fallbacks; torch reads it once, as it loads
    # glibc then keeps freed buffers, as a GPU's allocator does. Else page faults decide a race, and at random.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


# These build and compile their models side by side, and take turns to be timed.
ON_A_GPU = (
    "full_size and GPT",
    "full_size and Llama",
    "full_size and ResNet",
    "compiled_model and inference",
    "compiled_model and training",
    "compiled_model and prompt and tokens",
    "compiled_model and CUDA",
    "on_device_beside_a_fallback",
    "low_precision",
)


def run_pytest(arguments, variables):
    """Its status, and what it measured."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "run.json"
        command = [sys.executable, "-m", "pytest", "-q", HERE, f"--benchmark-json={output}", *arguments]
        status = subprocess.run(command, env=os.environ | VARIABLES | variables).returncode
        return status, json.loads(output.read_text() or "null") if output.exists() else None


def measure(arguments):
    import standin_build
    import torch

    if torch.cuda.is_available() and not arguments:
        with tempfile.NamedTemporaryFile() as turns, ThreadPoolExecutor(len(ON_A_GPU)) as pool:
            jobs = [pool.submit(run_pytest, ["-k", words], {"BENCHMARK_TURNS": turns.name}) for words in ON_A_GPU]
            for job in as_completed(jobs):
                save(filter(None, job.result()[1:]), keeps_others=True)  # time on a GPU may be cut short
            runs = [job.result() for job in jobs]
    elif standin_build.obstacle():
        runs = [run_pytest(arguments, {})]
    else:
        runs = [run_pytest(arguments or ["-k", "not diagnose"], standin_build.variables())]
        runs += [] if arguments else [run_pytest(["-k", "test_simulated or simulator_alone"], {"STANDIN_MPS": ""})]
    save([run for _, run in runs if run], keeps_others=bool(arguments))
    return max(status for status, _ in runs)


def save(runs, keeps_others):
    """`keeps_others`: only some of the benchmarks ran. Else a table that was measured is replaced whole."""
    by_device = {}
    for run in runs:
        figures = [row for each in run["benchmarks"] for row in each["extra_info"].get("figures", ())]
        by_device.setdefault(tuple(run["machine_info"]["dispatchguard"]), []).extend(figures)
    RESULTS.mkdir(exist_ok=True)
    for (device, hardware), figures in by_device.items():
        path = RESULTS / f"{device.replace(', Python ', '-')}.json"
        tables = json.loads(path.read_text())["tables"] if path.exists() else {}
        tables |= {} if keeps_others else {table: {} for table, *_ in figures}
        for table, row, column, value in figures:
            tables.setdefault(table, {}).setdefault(row, {})[column] = float(f"{value:.3g}")
        path.write_text(json.dumps({"device": device, "hardware": hardware, "tables": tables}, indent=1) + "\n")


def _number(value):
    return "" if value is None else f"{value:.0f}" if abs(value) >= 10 else f"{round(value, 2) + 0:.2f}"


def markdown_table(results, table):
    rows = [
        (device, row, cells) for device, each in results.items() for row, cells in each["tables"].get(table, {}).items()
    ]
    columns = list(dict.fromkeys(column for _, _, cells in rows for column in cells))
    lines = [["device", "work", *columns], ["---"] * 2 + ["---:"] * len(columns)]
    lines += [[device, row, *(_number(cells.get(column)) for column in columns)] for device, row, cells in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_chart(results):
    from matplotlib import pyplot

    measured = {device: each["tables"]["overhead"] for device, each in results.items() if "overhead" in each["tables"]}
    figure, panels = pyplot.subplots(1, len(measured), figsize=(10, 4.5), sharex=True, sharey=True, squeeze=False)
    rows = dict.fromkeys(row for table in measured.values() for row in table)
    models = [row for row in rows if not row.startswith("op:") and "CPU" not in row]
    for panel, (device, table) in zip(panels[0], measured.items(), strict=True):
        for at, column in enumerate(CHARTED):
            places = [number + (at - 1) * 0.27 for number in range(len(models))]
            panel.barh(places, [table.get(row, {}).get(column, 0) for row in models], height=0.27, label=column)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=device, yticks=range(len(models)), yticklabels=models, ylim=(len(models) - 0.4, -0.6))
    figure.supxlabel("time added, where an empty dispatch mode adds 1")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="upper center", ncols=len(CHARTED), frameon=False)
    figure.tight_layout(rect=(0, 0, 1, 0.94))
    figure.savefig(DOCS / "overhead.png", dpi=100)


def render():
    saved = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"), reverse=True)]
    results = {each["device"]: each for each in saved}
    tables = {table: markdown_table(results, table) for each in results.values() for table in each["tables"]}
    hardware = "\n".join(f"| {device} | {each['hardware']} |" for device, each in results.items())
    try:
        page = (HERE / "page.md").read_text().format_map(tables | {"hardware": hardware})
    except KeyError as table:
        sys.exit(f"The page was not rewritten: no machine has measured the table {table}.")
    (DOCS / "performance.md").write_text(page)
    draw_chart(results)


if __name__ == "__main__":
    failed = "--render" not in sys.argv and measure(sys.argv[1:])
    render()
    sys.exit(failed)
