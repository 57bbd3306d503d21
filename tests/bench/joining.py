"""Several launchers on loopback."""

import os
import select
import signal
import subprocess
import time

from measure import GPULAUNCH, QUIET, TORCHRUN, benchmark, compare, duration, medians, row

PORTS = iter(range(21000, 22000))


def start_nodes(launcher, count, *command):
    """From one shell, so that starting them costs little. All write to one pipe."""
    options = [f"--nnodes={count}", "--master-addr=127.0.0.1", f"--master-port={next(PORTS)}"]
    loop = f'for n in $(seq 0 {count - 1}); do PET_NODE_RANK=$n "$@" & done; wait'
    line = ["sh", "-c", loop, "sh", *launcher, *options, "--no-python", *command]
    return subprocess.Popen(line, **QUIET | {"stdout": subprocess.PIPE})


def time_forming(launcher, count):
    began = time.perf_counter()
    with start_nodes(launcher, count, "echo") as nodes:
        assert nodes.stdout.read(count) == b"\n" * count
        return time.perf_counter() - began


@benchmark
def forming():
    few, many = medians(5, *(lambda n=n: time_forming(GPULAUNCH, n) for n in (128, 1024)))
    row("From starting 128 launchers until each has run its rank", duration(few))
    row("The same for 1,024", duration(many), "", f"{many / few:.1f}x as long")
    ours, theirs = medians(5, *(lambda t=t: time_forming(t, 16) for t in (GPULAUNCH, TORCHRUN)))
    compare("The same for 16", ours, "torchrun", theirs)


def time_spreading(count):
    with start_nodes(GPULAUNCH, count, "sh", "-c", "echo $$$$; exec sleep 100") as nodes:
        ranks = [os.pidfd_open(int(nodes.stdout.readline())) for _ in range(count)]
        time.sleep(0.3)
        began = time.perf_counter()
        signal.pidfd_send_signal(ranks[-1], signal.SIGKILL)
        for rank in ranks:
            select.select([rank], [], [])
            os.close(rank)
        return time.perf_counter() - began


@benchmark
def spreading():
    for count in (4, 32):
        (ours,) = medians(20, lambda n=count: time_spreading(n))
        row(f"From a rank's death until those of all {count} nodes are gone", duration(ours))
