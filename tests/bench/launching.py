"""Start-up, teardown and memory."""

import json
import os
import random
import select
import signal
import subprocess
import time
from pathlib import Path

from measure import (
    FAKES,
    GPULAUNCH,
    QUIET,
    TORCHRUN,
    benchmark,
    command_of,
    compare,
    descendants,
    medians,
    megabytes,
    row,
    script,
    seconds,
)


@benchmark
def start():
    job = ["--nproc-per-node=8", "--no-python", "/bin/true"]
    loop = ["bash", "-c", "for i in {1..8}; do /bin/true & done; wait"]
    ours, shell = medians(200, lambda: seconds(GPULAUNCH + job), lambda: seconds(loop))
    (theirs,) = medians(5, lambda: seconds(TORCHRUN + job))
    compare("Start and reap 8 ranks of `/bin/true`", ours, "torchrun", theirs)
    compare("The same", ours, "a shell loop", shell)


FIRST_STEP = """
    import sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    model(torch.ones(8)).sum().backward()
    if dist.get_rank() == 0:
        print(time.monotonic(), flush=True)
        sys.stdin.read()
    dist.barrier()
    dist.destroy_process_group()
"""


def at_first_step(launcher, look):
    """Gives look(the launcher's pid, seconds until the first step)."""
    began = time.monotonic()
    pipes = QUIET | {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*launcher, "--nproc-per-node=2", script(FIRST_STEP)], **pipes) as job:
        return look(job.pid, float(job.stdout.readline()) - began)


@benchmark
def first_step():
    def time_of(launcher):
        return lambda: at_first_step(launcher, lambda pid, elapsed: elapsed)

    ours, theirs = medians(5, time_of(GPULAUNCH), time_of(TORCHRUN))
    compare("First step of a two-rank gloo job", ours, "torchrun", theirs)


def nvml_helper_megabytes():
    node = {"driver": "0", "gpus": [], "faults": [{"call": "nvmlShutdown", "do": "hang"}]}
    Path("node.json").write_text(json.dumps(node))
    env = os.environ | {"FAKE_GPU_NODE": os.getcwd(), "LD_LIBRARY_PATH": str(FAKES)}
    with subprocess.Popen([*GPULAUNCH, "--no-python", "true"], env=env, **QUIET) as job:
        while not os.path.exists("fault-played"):
            time.sleep(0.01)
        size = megabytes(descendants(job.pid)[-1])
        job.terminate()
    return size


@benchmark
def memory():
    def sizes(pid, _):
        family = {child: command_of(child) for child in [pid, *descendants(pid)]}
        own = sum(megabytes(p) for p, command in family.items() if command.startswith(GPULAUNCH[0]))
        return own, sum(megabytes(p) for p, command in family.items() if "helper=store" in command)

    own, store = at_first_step(GPULAUNCH, sizes)
    theirs = at_first_step(TORCHRUN, lambda pid, _: megabytes(pid))
    row(
        "Memory (PSS) of the launcher's own processes",
        f"{own:.1f} MB",
        f"torchrun: {theirs:.0f} MB",
        f"{theirs / own:.0f}x less",
    )
    row("and of the store's child", f"{store:.0f} MB")
    row("and of the NVML child, while it runs (stand-in NVML)", f"{nvml_helper_megabytes():.1f} MB")


def time_teardown(launcher, whole):
    command = [
        *launcher,
        "--nproc-per-node=8",
        "--no-python",
        "sh",
        "-c",
        "echo $$$$; exec sleep 100",
    ]
    with subprocess.Popen(command, **QUIET | {"stdout": subprocess.PIPE}) as job:
        ranks = [os.pidfd_open(int(job.stdout.readline())) for _ in range(8)]
        time.sleep(random.uniform(0.3, 0.4))  # at any point of torchrun's polling cycle
        began = time.perf_counter()
        signal.pidfd_send_signal(ranks[0], signal.SIGKILL)
        for rank in ranks:
            select.select([rank], [], [])
            os.close(rank)
        if whole:
            job.wait()
        return time.perf_counter() - began


@benchmark
def teardown():
    (ours,) = medians(20, lambda: time_teardown(GPULAUNCH, whole=True))
    (theirs,) = medians(5, lambda: time_teardown(TORCHRUN, whole=False))
    compare(
        "From a rank's death until all 8, and the launcher, are gone",
        ours,
        "torchrun, its ranks only",
        theirs,
    )
