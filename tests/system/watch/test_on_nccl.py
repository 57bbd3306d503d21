"""On the stand-in for NCCL, and under torchrun. tests/faults has the other cases."""

import sys

from lab import ROOT, free_port
from nodes import Nodes, all_end

CULPRIT = ROOT / "tests/system/programs/culprit.py"


def test_a_straggler_on_another_node_is_blamed_for_the_watchdogs_abort(lab):
    body = "import culprit; culprit.main('in backward', 0, 'nccl', 3)"
    nodes = Nodes(lab, 2, body, "--python", sys.executable)
    all_end(nodes.start_all(2), 124)
    assert [nodes.report(node)["cause"]["rank"] for node in range(2)] == [1, 1]


def test_a_deadlock_under_torchrun_is_reported_with_default_options(lab):
    torchrun = (sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}")
    job = lab.launch("exec", *torchrun, "--nproc-per-node=2", CULPRIT, "awaited", 0, "nccl", 600)
    job.says(r"are waiting for rank 1 .*\n.*rank 0: waiting in a collective that it launched")
