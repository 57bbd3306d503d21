"""What the benchmarks share."""

import json
import statistics
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FAKES = ROOT / "build/sanitized/tests/fakes"
GPULAUNCH = [str(ROOT / "build/release/gpulaunch"), "--python", sys.executable]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--local-addr=127.0.0.1"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def script(body, name="job.py"):
    Path(name).write_text(textwrap.dedent(body))
    return name


def seconds(command, **options):
    start = time.perf_counter()
    subprocess.run(command, check=True, **QUIET | options)
    return time.perf_counter() - start


def medians(rounds, *measures):
    """In turns, so that a change in the machine's load falls on all alike."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def duration(value):
    return f"{value * 1000:.1f} ms" if value < 1 else f"{value:.2f} s"


def row(measure, ours, rival="", ratio=""):
    print(f"| {measure} | {ours} | {rival} | {ratio} |", flush=True)


def compare(measure, ours, rival, theirs):
    ratio = f"{theirs / ours:.1f}x faster" if ours < theirs else f"{ours / theirs:.2f}x slower"
    row(measure, duration(ours), f"{rival}: {duration(theirs)}", ratio)


def descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            found += [child, *descendants(child)]
    return found


def megabytes(pid):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(rollup.split("\nPss:")[1].split()[0]) / 1000


def plant_gpus(used):
    card = {"name": "Stand-in GPU", "memory": 80 << 30, "used": used}
    gpus = [card | {"uuid": f"GPU-{index}"} for index in range(8)]
    Path("node.json").write_text(json.dumps({"driver": "0", "gpus": gpus, "faults": []}))
