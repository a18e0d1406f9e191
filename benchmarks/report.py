"""Runs the benchmarks on this machine and regenerates docs/performance.md: `python benchmarks/report.py`.

Each kind of device keeps its latest figures in benchmarks/results, so the page also shows those of other machines.
Further arguments go to pytest; `--render` skips the run.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
RESULTS, DOCS = HERE / "results", HERE.parent / "docs"
CHARTED = ("guard()", "enable(), 2.13", "enable(), 2.16")
VARIABLES = {
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",  # the peer for CPU fallbacks; torch reads it once, as it loads
    # glibc then keeps freed buffers, as a GPU's allocator does. Else page faults decide a race, and at random.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def measure(arguments):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "run.json"
        command = [sys.executable, "-m", "pytest", "-q", HERE, f"--benchmark-json={output}", *arguments]
        status = subprocess.run(command, env=os.environ | VARIABLES).returncode
        run = json.loads(output.read_text())
    device, hardware = run["machine_info"]["dispatchguard"]
    path = RESULTS / f"{device}.json"
    # A run of some of the benchmarks keeps the other figures.
    tables = json.loads(path.read_text())["tables"] if arguments and path.exists() else {}
    for benchmark in run["benchmarks"]:
        for table, row, column, value in benchmark["extra_info"].get("figures", ()):
            tables.setdefault(table, {}).setdefault(row, {})[column] = float(f"{value:.3g}")
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware, "tables": tables}, indent=1) + "\n")
    return status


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
    results = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"), reverse=True)}
    tables = {table: markdown_table(results, table) for each in results.values() for table in each["tables"]}
    hardware = "\n".join(f"| {device} | {each['hardware']} |" for device, each in results.items())
    (DOCS / "performance.md").write_text(
        (HERE / "page.md").read_text().format_map(defaultdict(lambda: "Not measured.", tables, hardware=hardware))
    )
    draw_chart(results)


if __name__ == "__main__":
    failed = "--render" not in sys.argv and measure(sys.argv[1:])
    render()
    sys.exit(failed)
