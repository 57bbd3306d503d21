"""Jobs of --hosts whose connections are lost and whose launchers are killed, in every phase."""

import contextlib
import os
import random
import shutil
import time
from collections import Counter
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest
from lab import GPULAUNCH, ROOT, wait_until
from plan import LAUNCHER
from ssh_hosts import SshHosts

PHASES = ("connect", "spawn", "run", "run", "finish")
TRAITS = ("child", "daemon", "stubborn", "flood")
# None of these may end a job that runs.
OF_CONNECTIONS = ("reset", "ssh killed", "hang", "cut")
OF_LAUNCHERS = (*LAUNCHER, "process group", "stop", "a host's launcher")


class Trial:
    def __init__(self, hosts, seed):
        self.hosts, self.dice = hosts, random.Random(seed)
        self.folder = hosts.lab.path / str(seed)
        self.folder.mkdir()
        self.phase = PHASES[seed % len(PHASES)]
        self.nodes = self.dice.sample(hosts.all, self.dice.randint(2, 3))
        self.remote = [host for host in self.nodes if host in hosts.remote]
        self.faults = self.dice.choices(OF_CONNECTIONS, k=self.dice.randint(0, 2))
        if seed % 2 or not self.faults:
            self.faults.append(self.dice.choice(OF_LAUNCHERS))
        self.traits = [trait for trait in TRAITS if self.dice.random() < 0.4]
        self.lost = set()
        words = ["--hosts", ",".join(host.alias for host in self.nodes), "--shutdown-timeout=0.2"]
        words += ["--linger=0.1", ROOT / "tests/soak/rank.py", *self.traits]
        self.job = hosts.spawn("env", "-C", self.folder, GPULAUNCH, *words)

    def __str__(self):
        return (
            f"{self.job.process.args[-9:]}, in {self.phase}: {self.faults}\n{self.job.err[-3000:]}"
        )

    def count(self, pattern):
        return len(list(self.folder.glob(pattern)))

    def enter_phase(self):
        conditions = {
            "connect": lambda: self.hosts[0].named("ssh"),
            "spawn": lambda: self.count("rank*"),
        }
        reached = conditions.get(self.phase, lambda: self.count("ready*") == len(self.nodes))
        wait_until(lambda: reached() or not self.job.running, self.phase)
        assert self.job.running
        if self.phase == "finish":
            (self.folder / "finish").touch()

    def strike(self, fault):
        time.sleep(self.dice.random() ** 2 * (0.5 if self.phase == "connect" else 0.05))
        here, host = self.hosts[0], self.dice.choice(self.remote)
        if fault == "reset":
            self.lost.add(host)
            host.reset()
        elif fault == "ssh killed":
            self.lost.add(host)
            for pid in self.hosts.ssh_to(host):
                here.kill(pid)
        elif fault == "hang":
            host.hang(), time.sleep(0.3), host.resume()
        elif fault == "cut":
            self.hosts.network.cut(0), time.sleep(0.3), self.hosts.network.mend(0)
        elif fault == "a host's launcher":
            for pid in host.named(self.dice.choice(LAUNCHER))[:1]:
                host.kill(pid)
        elif fault == "process group":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.job.pid, SIGKILL)
        elif fault == "stop":
            self.job.signal(self.dice.choice((SIGTERM, SIGINT, SIGHUP)))
        elif pid := self.hosts.launcher(self.job).get(fault):
            here.kill(pid)

    def finish(self):
        """A job that a stop can reach gets no help to end. Gives its exit code."""
        is_reachable = any(host not in self.lost for host in self.nodes)
        is_doomed = self.faults[-1] in OF_LAUNCHERS[:-1] and is_reachable
        if not is_doomed:
            (self.folder / "finish").touch()
        code = self.job.wait()
        self.hosts.become_idle()
        if is_doomed and self.phase != "finish":
            assert code != 0, "a job that was killed reported success"
        if self.faults[-1] in OF_CONNECTIONS and (self.phase in ("run", "finish") or not self.lost):
            self.check_work(code, is_reachable)
        return code

    def check_work(self, code, is_reachable):
        assert code == 0 or (code == 125 and not is_reachable)
        kept = "".join(file.read_text() for host in self.lost for file in host.files())
        # What a host has sent into a connection that then breaks is in both places, or only there.
        assert (self.job.out + kept).count("last words") >= len(self.nodes)
        if not self.lost:
            assert self.job.out.count("last words") == len(self.nodes)
            self.hosts.become_clean()


@pytest.mark.needs("ssh")
def test_lost_connections_and_killed_launchers_leave_nothing(lab, network, is_whole):
    first_seed = int(os.environ.get("SOAK_FIRST_SEED", 0))
    # The leak check stops the threads at exit, and a process that is killed then leaves its tracer.
    lab.env["ASAN_OPTIONS"] += ":detect_leaks=0"
    tally = Counter()
    with contextlib.closing(SshHosts(lab, network)) as hosts:
        hosts.start(3)
        for seed in range(first_seed, first_seed + (100 if is_whole else 5)):
            trial = Trial(hosts, seed)
            try:
                trial.enter_phase()
                for fault in trial.faults:
                    trial.strike(fault)
                tally.update([f"exit {trial.finish()}", *trial.faults])
                assert not [file for host in hosts.all for file in host.tmp.glob("*/*")]
            except BaseException:
                print(f"seed {seed}: {trial}")
                raise
            for host in hosts.all:
                shutil.rmtree(host.home / ".local", ignore_errors=True)
    print(*(f"{count:6} {what}" for what, count in sorted(tally.items())), sep="\n")
