"""The releases of torch that these tests use. The CPU builds start much sooner than the newest."""

import re
import sys
import textwrap

from lab import OLD_TORCH, ROOT, wait_until

OLDEST = OLD_TORCH / "bin/python"
QUICK = ROOT / "build/deps/torch-2.13/bin/python"
WARNS_AT_FORK = ROOT / "build/deps/torch-2.14/bin/python"  # Python 3.13
NEWEST = sys.executable  # with py-spy, gevent, debugpy and the frameworks
CULPRIT = ROOT / "tests/system/programs/culprit.py"


def train(lab, count, body, *options, python=QUICK, **more):
    body = "import torch, torch.distributed as dist\n" + textwrap.dedent(body)
    return lab.ranks(count, body, "--python", python, *options, **more)


def culprit(lab, kind, backend, *options, ranks=3, timeout=600, python=QUICK, **more):
    """With seed 0, rank 1 has the fault."""
    options += ("--nproc-per-node", ranks, "--python", python, "--report", "report.json")
    return lab.launch(*options, CULPRIT, kind, 0, backend, timeout, **more)


def stop(job):
    job.process.terminate()
    job.ends(143)


def await_stacks(lab, pattern):
    def shows_it():
        asked = lab.launch("stacks")
        return asked.wait() == 0 and re.search(pattern, asked.out)

    wait_until(shows_it, pattern)
