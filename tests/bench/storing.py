"""Our store beside PyTorch's, each as gpulaunch hosts it."""

import resource
import socket
import statistics
import struct
import subprocess
from pathlib import Path

from measure import GPULAUNCH, QUIET, ROOT, benchmark, compare, descendants, row, script

PING = b"\0" + struct.pack("I", 0x3C85F7CE) + b"\15ping"


def cpu_seconds(pid):
    stats = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in stats) / 1e9


def find_store(job, port):
    """Its pid, once it has started."""
    with socket.create_connection(("127.0.0.1", port)) as first:
        first.sendall(PING)
        first.recv(4)
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(job.pid)}
    (server,) = [pid for pid, command in commands.items() if "helper=store" in command]
    return server


def serve_clients(store, count, at_once=False):
    """The seconds that they took on a new server, and its CPU time."""
    rank = script("import os; print(os.environ['MASTER_PORT']); input()")
    command = [*GPULAUNCH, "--store", store, rank] if store else ["./clients", "0", str(count)]
    pipes = QUIET | {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as job:
        port = int(job.stdout.readline())
        server = find_store(job, port) if store else job.pid
        before = cpu_seconds(server)
        with subprocess.Popen(
            map(str, ["./clients", port, count, server * at_once]), **pipes
        ) as clients:
            seconds = float(clients.stdout.readline())
            return seconds, cpu_seconds(server) - before


def medians_of(rounds, *cases):
    samples = [[serve_clients(*case) for case in cases] for _ in range(rounds)]
    columns = zip(*samples, strict=True)
    return [list(map(statistics.median, zip(*column, strict=True))) for column in columns]


@benchmark
def store():
    # PyTorch's server does not raise its own limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    source = ROOT / "tests/bench/store_clients.c"
    subprocess.run(["cc", "-O2", "-D_GNU_SOURCE", "-I", ROOT, source, "-o", "clients"], check=True)
    # A paused server's clients must fit into its backlog.
    fits = int(Path("/proc/sys/net/core/somaxconn").read_text()) >= 4096
    for how, at_once in [("one after another", False), ("all at once", True)][: 1 + fits]:
        cases = [(store, 4096, at_once) for store in ("auto", "torch", None)]
        ours, theirs, least = medians_of(9, *cases)
        title = f"4,096 clients connect, set, wait and pass a barrier, {how}"
        compare(title, ours[0], "PyTorch's server", theirs[0])
        compare("The server's CPU time for that", ours[1], "PyTorch's server", theirs[1])
        compare("The same", ours[1], "the system calls alone", least[1])
    few, many = medians_of(21, ("auto", 400), ("auto", 4000))
    row(
        "The server's CPU time for each of 4,000 clients",
        f"{many[1] / 4000 * 1e6:.1f} µs",
        f"of 400: {few[1] / 400 * 1e6:.1f} µs",
        f"{many[1] / few[1] / 10:.2f}",
    )
