import os
import platform
import sys
import tempfile
from importlib.metadata import version

import blaming
import checking
import finding
import joining
import judging
import launching
import reaching
import recording
import recovering
import running
import sharing
import storing
import warning
from measure import BENCHMARKS

PAIRS = ["Measure", "gpulaunch", "Beside it", "Ratio"]
HEADS = {
    launching.__name__: ["Measure", "gpulaunch", "torchrun", "mpirun", "Shell loop"],
    checking.__name__: checking.HEAD,
    running.__name__: PAIRS,
    storing.__name__: PAIRS,
    blaming.__name__: ["Fault", "Jobs", "Right", "Named no rank", "Named an innocent rank"],
    warning.__name__: PAIRS,
    joining.__name__: PAIRS,
    reaching.__name__: reaching.HEAD,
    judging.__name__: PAIRS,
    finding.__name__: finding.HEAD,
    sharing.__name__: PAIRS,
    recovering.__name__: [
        "Faults",
        "Launcher",
        "Kept steps",
        "Noticing",
        "Stopping",
        "Starting",
        "Repeated steps",
        "Last exit to new rank",
        "Final weights",
    ],
}

if sys.argv[1:] == ["record"]:
    sys.exit(recording.record())
names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
print(f"{os.cpu_count()} cores, Linux {platform.release()}, torch {version('torch')}")
shown = None
for name in sorted(names, key=lambda name: list(HEADS).index(BENCHMARKS[name].__module__)):
    if (head := HEADS[BENCHMARKS[name].__module__]) != shown:
        print(f"\n| {' | '.join(shown := head)} |\n{'|---' * len(head)}|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # torchrun leaves its folders there, and gpulaunch its records.
        os.environ["TMPDIR"] = os.environ["GPULAUNCH_STATE_DIR"] = folder
        BENCHMARKS[name]()
        os.chdir("/")
