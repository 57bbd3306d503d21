"""What must work on every release of PyTorch."""

import re

import pytest
from lab import CPU_AS_CUDA, FAKE_LIBRARIES, ROOT, free_port
from needs import RELEASES
from nodes import all_end

SERVED = RELEASES[RELEASES.index("2.2") :]  # by our store
TRAINS = """
    import argparse, torch, torch.distributed as dist
    parser = argparse.ArgumentParser()
    parser.add_argument("--launcher", choices=["pytorch"], required=True)
    parser.parse_args()
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in map(int, torch.utils.data.DataLoader(range(30))):
        if (RANK, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 5, "0"):
            {fault}
        optimizer.zero_grad()
        # Only the mean of all ranks' gradients leads to the mean of their targets.
        ((model(torch.ones(1, 1)) - RANK) ** 2).sum().backward()
        optimizer.step()
    note(f"weight{{RANK}}", round(model.module.weight.item(), 3))
    dist.barrier()
    dist.destroy_process_group()
"""


def train(lab, *options, fault="pass"):
    script = lab.script(TRAINS.format(fault=fault), "tools/train.py")
    options += ("--python", lab.torch, "--report", "report.json")
    return lab.launch(*options, script, "--launcher", "pytorch")


@pytest.mark.torch(*RELEASES)
def test_the_main_command_checks_and_trains(lab, node):
    job = train(lab, "--gpus", "1,2,3", *FAKE_LIBRARIES).ends(0)
    assert "all-reduce verified on GPUs 1,2,3" in job.err and "store" not in job.err
    assert [lab.read(f"weight{rank}") for rank in range(3)] == [1, 1, 1]
    assert lab.report["performance"]["steps"] == 30
    assert "data" not in lab.report["performance"]["not_measured"]


@pytest.mark.torch(*SERVED)
def test_our_store_answers_as_pytorchs_does(lab):
    program = ROOT / "tests/programs/compare_stores.py"
    job = lab.launch("--verbose", "--python", lab.torch, program, 10_000, 1).ends(0)
    seen = lab.read("seen")
    assert "serves the store itself" in job.err and "warning" not in job.err
    assert sum(seen.values()) == 10_000 and min(seen["wait raises"], seen["woken"]) > 50


@pytest.mark.torch(*RELEASES)
def test_pytorchs_own_store(lab):
    job = train(lab, "--nproc-per-node", 2, "--store", "torch", "--verbose").ends(0)
    assert "serves the store itself" not in job.err and lab.read("weight1") == 0.5


@pytest.mark.torch(*RELEASES)
def test_a_rank_that_has_not_come_is_named(lab):
    """Without the hook, only the store can know."""
    body = "RANK and wait_for('go')\ndist.init_process_group('gloo')\ndist.barrier()"
    job = lab.torch_ranks(2, body, "--hang-warn", 2, *["--no-hook"] * (lab.torch_release in SERVED))
    job.says("rank 0 is waiting in init_process_group for rank 1\n")
    lab.tell("go")
    job.ends(0)


@pytest.mark.torch(*RELEASES)
def test_a_restart(lab):
    """On two nodes, so that the store also serves another launcher's rank."""
    options = ["--nnodes=2", f"--master-port={free_port()}", "--max-restarts=1"]
    script = lab.script(TRAINS.format(fault="os.kill(os.getpid(), 9)"))
    options += ["--python", lab.torch]
    own = [["--node-rank=0", "--report=report.json"], ["--node-rank=1"]]
    all_end([lab.launch(*options, *node, script, "--launcher=pytorch") for node in own], 0)
    assert lab.report["attempts"] == 2 and lab.read("weight1") == 0.5


@pytest.mark.torch(*RELEASES)
def test_a_failing_rank_is_blamed(lab):
    fault = "dist.destroy_process_group(); raise ValueError('shard 17 is empty')"
    train(lab, "--nproc-per-node", 2, fault=fault).ends(1)
    cause = lab.report["cause"]
    assert (cause["rank"], cause["exception"]["text"]) == (1, "shard 17 is empty")


@pytest.mark.torch(*RELEASES)
def test_a_hang_is_reported(lab):
    job = train(lab, "--nproc-per-node", 2, "--hang-warn", 2, fault="forever()")
    job.says(r"are waiting for rank 1 .*\n.*rank 0: waiting in backward.*\n(.*\n)+?.*: forever\(\)")
    job.process.terminate()
    job.ends(143)


@pytest.mark.torch(*RELEASES)
def test_nccl_timeout_applies(lab):
    """Rank 0 would otherwise wait for 30 minutes."""
    body = """
        # The limit also covers the start, so the store and both ranks are there first.
        dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 2, False)
        note(f"rank{RANK}")
        wait_for("rank0", "rank1")
        dist.init_process_group("gloo")
        forever() if RANK else dist.all_reduce(torch.ones(1))
    """
    job = lab.torch_ranks(2, body, "--nccl-timeout", 4).ends(124)
    assert lab.report["cause"]["rank"] == 1 and "Timed out waiting 4000ms" in job.err


@pytest.mark.torch(*RELEASES)
def test_the_all_reduce_through_pytorch(lab, node):
    """As for a torch that has NCCL built in; gloo stands in for it."""
    wrapper = f"""\
        #!/bin/sh
        case "$*" in
        *helper=libraries) echo '{{"libraries": {{"nccl_built_in": true}}}}' >&3 ;;
        *helper=probe) exec {lab.torch} "$@" ;;
        esac
    """
    python = lab.write("python", wrapper, executable=True)
    job = lab.launch("exec", "--gpus", "1,2", "--python", python, "true", env=CPU_AS_CUDA).ends(0)
    assert re.search(r"verified on GPUs 1,2: .*NCCL 2\.7\.8 through PyTorch", job.err), job.err
