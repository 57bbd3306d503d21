"""Plays one plan: starts its job, strikes it in its phase, and sees it to its end."""

import contextlib
import json
import os
import time
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from fake_node import FakeNode
from lab import FAKES, GPULAUNCH, ROOT, wait_until
from plan import LAUNCHER

# Leaves a child in the launcher's own process group, as `sidecar & exec gpulaunch` does.
WITH_SIDECAR = 'TEST_MARK=$1 sleep 1000000 >/dev/null 2>&1 & echo $! >sidecar; shift; exec "$@"'


class Trial:
    def __init__(self, plan, lab, sidecar_mark):
        self.plan, self.lab = plan, lab
        self.struck = []
        # The leak check stops the threads at exit, and hangs if a SIGCONT undoes that.
        lab.env["ASAN_OPTIONS"] += ":detect_leaks=0"
        self.node = FakeNode(lab.path / "node", FAKES)
        words = [f"--nproc-per-node={plan.ranks}", f"--max-restarts={plan.restarts}"]
        words += ["--shutdown-timeout=0.2", "--linger=0.1", *plan.options]
        if plan.gpus:
            lab.env |= self.node.env
            words.append(f"--gpus=0-{plan.ranks - 1}")
        self.pipe = list(os.pipe())
        streams = {} if plan.console == "file" else {"stdout": self.pipe[1], "stderr": self.pipe[1]}
        if plan.console == "closed":
            os.close(self.pipe.pop(0))
        command = (GPULAUNCH, *words, ROOT / "tests/soak/rank.py", *plan.traits)
        self.job = lab.spawn("sh", "-c", WITH_SIDECAR, "sh", sidecar_mark, *command, **streams)

    def noted(self, pattern):
        return [json.loads(file.read_text()) for file in sorted(self.lab.path.glob(pattern))]

    def find(self, target):
        alive = self.lab.processes()
        if target in ("rank", "child"):
            return [pid for pid in self.noted(f"{target}*") if pid in alive]
        if target == "helper":
            family = self.noted("rank*") + self.noted("child*")
            names = ("gl-helper", "python3")
            return [pid for pid, name in alive.items() if name in names and pid not in family]
        names = LAUNCHER if target == "launcher" else (target,)
        return [pid for pid, name in alive.items() if name in names]

    def send(self, pid, signal):
        with contextlib.suppress(AssertionError, ProcessLookupError):  # it has just ended
            self.lab.kill(pid, signal)
            return True
        return False

    def reach(self, condition):
        wait_until(lambda: condition() or not self.job.running, f"phase {self.plan.phase}")
        assert condition(), "the job ended before any fault"

    def enter_phase(self):
        phase = self.plan.phase
        if phase == "start":
            self.reach(lambda: self.find("gpulaunch"))
        elif phase == "check":
            self.reach(lambda: self.node.contexts)
        elif phase == "spawn":
            self.reach(lambda: self.noted("rank*"))
        else:
            self.reach(lambda: len(self.noted("ready0-*")) == self.plan.ranks)
        if phase == "restart":
            self.send(self.find("rank")[0], SIGKILL)
        elif phase == "teardown":
            self.job.signal(SIGTERM)
        elif phase == "finish":
            self.lab.tell("finish")

    def strike(self):
        for fault in self.plan.faults:
            time.sleep(fault.delay)
            pids = self.find(fault.target)
            if pids and fault.target != "launcher":
                pids = [pids[fault.choice % len(pids)]]
            if [pid for pid in pids if self.send(pid, fault.signal)]:
                self.struck.append(fault)

    def finish(self):
        """A job that the faults have doomed gets no help to end. Gives its exit code."""
        hits = {(fault.target, fault.signal) for fault in self.struck}
        doomed = self.plan.phase == "teardown" or any(
            (target in (*LAUNCHER, "launcher") and signal != SIGSTOP)
            or ((target, signal) == ("rank", SIGKILL) and not self.plan.restarts)
            for target, signal in hits
        )
        for pid in self.find("launcher"):
            self.send(pid, SIGCONT)
        # A stopped process or a flood that nobody reads would wait for ever, and rightly.
        stuck = self.plan.console == "blocked" or any(signal == SIGSTOP for _, signal in hits)
        if not doomed and stuck:
            self.job.signal(SIGTERM)
        elif not doomed:
            self.lab.tell("finish")
        code = self.job.wait()
        if doomed and self.plan.phase != "finish":
            assert code != 0, "a job that was killed reported success"
        return code

    def close(self):
        for end in self.pipe:
            os.close(end)
