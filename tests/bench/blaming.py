"""Which rank is named, for seeded faults of every kind that tests/system/programs/culprit.py has."""

import json
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import GPULAUNCH, ROOT, benchmark

sys.path.insert(0, str(ROOT / "tests/system/programs"))
import culprit

# A CPU build, which starts in a third of the time.
PYTHON = ROOT / "build/deps/torch-2.13/bin/python"
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
LAYOUTS = {"on one node": 3, "on two nodes": 4, "under exec and torchrun": 3}  # with their ranks
RUNS = 200
AT_ONCE = 3


class Trial(NamedTuple):
    seed: int
    kind: str
    backend: str
    layout: str

    @property
    def folder(self):
        Path(str(self.seed)).mkdir(exist_ok=True)
        return Path(str(self.seed))

    def script(self, timeout=5):
        return [culprit.__file__, self.kind, self.seed, self.backend, timeout]

    def start(self, *command):
        with (self.folder / "output").open("a") as log:
            words = [str(word) for word in command]
            return subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log)

    def launch(self, *script):
        """Gives the launchers of its nodes."""
        port, options = 23000 + self.seed, ["--python", PYTHON, "--shutdown-timeout=2"]
        options += ["--hang-timeout=12"] * (self.kind == "hangs at exit")
        if self.layout == "under exec and torchrun":
            torchrun = [*TORCHRUN, f"--master-port={port}", "--nproc-per-node=3"]
            return [
                self.start(GPULAUNCH[0], "exec", *options, "--report=0.json", *torchrun, *script)
            ]
        count = 2 if self.layout == "on two nodes" else 1
        options += [f"--nnodes={count}", f"--master-port={port}"]
        options += [f"--nproc-per-node={LAYOUTS[self.layout] // count}"]
        return [
            self.start(
                GPULAUNCH[0], *options, f"--node-rank={node}", f"--report={node}.json", *script
            )
            for node in range(count)
        ]


def trials(kinds, count):
    forms = [
        (kind, backend, layout)
        for layout in LAYOUTS
        for backend in ("gloo", "nccl")
        for kind in kinds
        if (kind, backend) != ("dead link", "gloo")
    ]
    return [Trial(seed, *forms[seed % len(forms)]) for seed in range(count)]


def named_by_us(trial):
    for launcher in trial.launch(*trial.script()):
        launcher.wait()
    cause = json.loads((trial.folder / "0.json").read_text())["cause"]
    # A fault that went wrong could be blamed on the right rank too.
    assert (trial.folder / "fault").exists(), (trial, cause)
    assert (cause["exception"] or {}).get("type") not in (
        "TypeError",
        "NameError",
        "AttributeError",
    )
    return cause["rank"]


def named_by_torchrun(trial):
    (trial.folder / "output").unlink()
    options = [f"--master-port={24000 + trial.seed}", "--nproc-per-node=3"]
    trial.start(*TORCHRUN, *options, *trial.script()).wait()
    found = re.search(r"(?s)Root Cause.*?rank\s*: (\d+)", (trial.folder / "output").read_text())
    return int(found[1])


def judge(trial):
    right = culprit.right_answers(trial.kind, trial.seed, LAYOUTS[trial.layout])
    ours = named_by_us(trial)
    verdict = "right" if ours in right else "none" if ours is None else "innocent"
    if verdict != "right":
        lines = re.findall("gpulaunch: .*", (trial.folder / "output").read_text())
        print(trial, f"named {ours}, not {right}", *lines, sep="\n", file=sys.stderr)
    counts = Counter(["jobs", verdict])
    if trial.layout == "on one node" and trial.kind != "hangs at exit":  # there it never ends
        counts.update(theirs=1, theirs_right=named_by_torchrun(trial) in right)
    return counts


@benchmark
def blame():
    all_trials = trials(culprit.KINDS, RUNS)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(judge, all_trials))
    for name in (*culprit.KINDS, "gloo", "nccl", *LAYOUTS, "all"):
        chosen = [
            c for trial, c in zip(all_trials, results, strict=True) if name in (*trial, "all")
        ]
        sums = sum(chosen, Counter())
        cells = [sums[key] for key in ("jobs", "right", "none", "innocent")]
        theirs = f"{sums['theirs_right']} of {sums['theirs']}" if sums["theirs"] else ""
        print(f"| {' | '.join(map(str, (name, *cells, theirs)))} |")
