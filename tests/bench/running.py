"""Memory under output, and the hook's cost."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from measure import (
    FAKES,
    GPULAUNCH,
    QUIET,
    benchmark,
    compare,
    descendants,
    duration,
    medians,
    megabytes,
    plant_gpus,
    row,
    script,
    seconds,
)

TEE = ["--tee=3", "--log-dir=logs", "--no-python"]


def own_megabytes():
    """By process name, during a job of 8 ranks on stand-in GPUs."""
    plant_gpus(0)
    env = os.environ | {"FAKE_GPU_NODE": os.getcwd(), "LD_LIBRARY_PATH": str(FAKES)}
    command = [*GPULAUNCH, "--gpus=all", "--no-check", "--no-python", "sh", "-c", "echo; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **QUIET | pipes) as job:
        job.stdout.read(8)
        family = [job.pid, *descendants(job.pid)]
        return {Path(f"/proc/{pid}/comm").read_text().strip(): megabytes(pid) for pid in family}


@benchmark
def start_ratio():
    loop = ["sh", "-c", "for i in 1 2 3 4 5 6 7 8; do /bin/true & done; wait"]
    job = [*GPULAUNCH, "--nproc-per-node=8", "--no-python", "/bin/true"]
    ours, theirs = medians(500, partial(seconds, job), partial(seconds, loop))
    compare("Start and reap 8 ranks of `/bin/true`", ours, "a loop of sh", theirs)


@benchmark
def memory():
    sizes = own_megabytes()
    own = sizes["gpulaunch"] + sizes["gl-warden"] + sizes["gl-supervisor"]
    row("PSS of front, warden and supervisor", f"{own:.1f} MB", "target: 5 MB")
    row("PSS of the NVML helper (stand-in NVML)", f"{sizes['gl-helper']:.1f} MB")

    def peak(millions):
        line = f"yes 'step 1: loss 0.1234' | head -{millions}000000; grep VmHWM /proc/$PPID/status >peak"
        seconds([*GPULAUNCH, *TEE, "sh", "-c", line])
        with open("peak") as file:
            return int(file.read().split()[1]) / 1000

    one, ten = peak(1), peak(10)
    row(
        "The supervisor's peak RSS at 10 million lines",
        f"{ten:.1f} MB",
        f"at 1 million: {one:.1f} MB",
        f"{ten / one:.2f}",
    )


STEPS = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    data = torch.ones(64, 256)
    def hook_seconds():
        (thread,) = [tid for tid in os.listdir("/proc/self/task") if "SigBlk:\\tfffffff" in open(f"/proc/self/task/{tid}/status").read()]
        return int(open(f"/proc/self/task/{thread}/schedstat").read().split()[0]) / 1e9
    began, before = time.perf_counter(), hook_seconds()
    while time.perf_counter() < began + 10:
        model(data).sum().backward()
    print((hook_seconds() - before) / (time.perf_counter() - began))
    dist.destroy_process_group()
"""


@benchmark
def hook():
    # Compiling any source makes Python build its syntax tree's types, as importing torch does too.
    for code, which in (
        ("import ast", "that imports `ast`, as torch does"),
        ("pass", "that imports nothing"),
    ):
        job = ["--no-python", sys.executable, "-c", code]
        on, off = medians(
            200,
            partial(seconds, GPULAUNCH + job),
            partial(seconds, [*GPULAUNCH, "--no-hook", *job]),
        )
        row(
            f"What the hook adds to the start of a rank {which}",
            duration(on - off),
            f"the start without it: {duration(off)}",
            f"{on / off:.2f}",
        )
    # The hook's thread is its only cost in a step, and is far below the noise of timing steps.
    out = subprocess.run(
        [*GPULAUNCH, "--quiet", script(STEPS)], check=True, stdout=subprocess.PIPE
    ).stdout
    row("The hook thread's CPU time, as a share of DDP training time", f"{100 * float(out):.3f} %")
