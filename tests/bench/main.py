import os
import platform
import sys
import tempfile
from importlib.metadata import version

import joining
import launching
import running
from measure import BENCHMARKS

GROUPS = [launching, running, joining]

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
print(f"{os.cpu_count()} cores, Linux {platform.release()}, torch {version('torch')}\n")
print("| Measure | gpulaunch | Beside it | Ratio |\n|---|---|---|---|")
for name in names:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TMPDIR"] = folder  # torchrun leaves its folders there
        BENCHMARKS[name]()
        os.chdir("/")
