"""Several hosts over ssh: gpulaunch beside DeepSpeed's launcher and mpirun.

The hosts are namespaces with a real sshd each, and share this machine's cores. So a launcher's CPU
time on each host adds up here, where real hosts would spend it side by side. DeepSpeed ends a job
with `pkill -f`, so each host also has a PID namespace of its own.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from lab import Lab
from launching import PATIENCE, cell
from measure import GPULAUNCH, benchmark, duration
from needs import DEPS
from network import Network
from ssh_hosts import SshHosts

HEAD = ["Measure", "gpulaunch", "DeepSpeed", "mpirun"]
PYTHON = DEPS / "frameworks/bin/python"
OWN_PIDS = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
PORTS = itertools.count(23000)
# It imports no torch, so the time is the launcher's. It has a child, and a daemon.
RANK = """
    import time
    began = time.monotonic()
    import os, subprocess, sys
    name = sys.argv[-1]
    if name != "timed":
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.Popen(["sleep", "1000"], **quiet)
        subprocess.run(["setsid", "-f", "sleep", "1000"], **quiet)
    os.symlink(str(began), f"{name}.{os.uname().nodename}")
    while name != "timed" and not os.path.exists("done"):
        time.sleep(0.1)
"""


def gpulaunch():
    # The default of --linger would only make this take longer.
    return [GPULAUNCH[0], "--hostfile=hostfile", "--linger=1", "--python", PYTHON]


def deepspeed():
    start = [PYTHON.with_name("deepspeed"), "--hostfile=hostfile", f"--master_port={next(PORTS)}"]
    return shutil.which("pdsh") and start


def mpirun():
    # By default its hosts start each other, but only the user's machine knows their names.
    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_no_tree_spawn", "1"]
    return shutil.which("mpirun") and ["mpirun", *options, "--hostfile", "hostfile", PYTHON]


LAUNCHERS = [gpulaunch, deepspeed, mpirun]


class Site:
    def __init__(self, hosts):
        self.hosts, self.lab = hosts, hosts.lab
        self.idle = self.processes()

    def processes(self):
        return {(host, pid) for host in self.hosts.all for pid in host.processes()}

    def launch(self, launcher, name):
        """Gives the job, and the seconds until each rank ran."""
        began = time.monotonic()
        job = self.hosts.spawn(*launcher(), "rank.py", name)
        files = [self.lab.path / f"{name}.{host.name}" for host in self.hosts.remote]
        while not all(file.is_symlink() for file in files):
            time.sleep(0.05)
            assert job.running or all(file.is_symlink() for file in files), job.err
        times = sorted(float(os.readlink(file)) - began for file in files)
        for file in files:
            file.unlink()
        return job, times

    def ranks(self, name):
        found = set()
        for host, pid in self.processes():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if "rank.py" in words[1:3] and name in words:
                    found.add((host, pid))
        return found

    def settle(self, job):
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(5 * PATIENCE)
        time.sleep(PATIENCE)

    def clear(self):
        while left := self.processes() - self.idle:
            for host, pid in left:
                host.kill(pid)
        (self.lab.path / "done").unlink(missing_ok=True)


@contextlib.contextmanager
def site_of(count, **options):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        lab = Lab(Path(folder), PYTHON, needs=["frameworks"])
        lab.env["LD_LIBRARY_PATH"] = lab.env["PYTHONPATH"] = None
        lab.write("rank.py", RANK)
        lab.write("hostfile", "".join(f"gpu{n + 1} slots=1\n" for n in range(count)))
        network = stack.enter_context(contextlib.closing(Network(lab.path)))
        hosts = stack.enter_context(contextlib.closing(SshHosts(lab, network)))
        yield Site(hosts.start(count, wrapper=OWN_PIDS, **options))


def print_row(title, columns, show):
    print(f"| {title} | {' | '.join(cell(column, show) for column in columns)} |", flush=True)


def time_start(count, rounds, launchers, **options):
    samples = {launcher: [] for launcher in LAUNCHERS}
    with site_of(count, **options) as site:
        for launcher in [each for each in launchers if each()] * rounds:
            job, times = site.launch(launcher, "timed")
            samples[launcher].append(times)
            job.wait()
            site.clear()
    where = f"{count} hosts" + " behind a jump host" * bool(options)
    for which, index in ("first", 0), ("last", -1):
        columns = [[times[index] for times in each] or ["not run"] for each in samples.values()]
        print_row(f"From Enter to the {which} rank on {where}", columns, duration)


def kill_a_rank(site, job):
    host, pid = max(site.ranks("job"), key=lambda rank: rank[0].number)
    host.kill(pid)


ENDS = {
    "every rank succeeds": lambda site, job: site.lab.tell("done"),
    "a rank is killed": kill_a_rank,
    "Ctrl-C": lambda site, job: os.killpg(job.pid, signal.SIGINT),
    "the launcher gets SIGTERM": lambda site, job: job.signal(signal.SIGTERM),
    "the terminal closes": lambda site, job: os.killpg(job.pid, signal.SIGHUP),
    "the launcher gets SIGKILL": lambda site, job: job.signal(signal.SIGKILL),
}


def count_left(site, launcher, end):
    job, _ = site.launch(launcher, "job")
    end(site, job)
    site.settle(job)
    left = len(site.processes() - site.idle)
    site.clear()
    return left


def count_harmed(site, launcher):
    site.launch(launcher, "other")
    job, _ = site.launch(launcher, "job")
    others = site.ranks("other")
    ENDS["Ctrl-C"](site, job)
    site.settle(job)
    harmed = len(others - site.ranks("other"))
    site.clear()
    return harmed


def count_leftovers():
    with site_of(2) as site:
        for name, end in ENDS.items():
            columns = [[each() and count_left(site, each, end)] for each in LAUNCHERS]
            print_row(f"Processes left of 2 hosts after {name}", columns, str)
        columns = [[each() and count_harmed(site, each)] for each in LAUNCHERS]
        print_row("Ranks of another job on those hosts that Ctrl-C ends", columns, str)


@benchmark
def hosts():
    time_start(2, 5, LAUNCHERS)
    time_start(16, 3, LAUNCHERS)
    time_start(64, 3, [gpulaunch, mpirun])
    for count in (16, 64):
        time_start(count, 3, [gpulaunch], jump=True)
    count_leftovers()
