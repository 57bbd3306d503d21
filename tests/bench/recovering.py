"""A checkpointing gloo job with faults at seeded steps, under gpulaunch and under torchrun."""

import contextlib
import itertools
import json
import os
import random
import select
import signal
import statistics
import subprocess
import time
from pathlib import Path

from launchers import CPU_PYTHON
from measure import GPULAUNCH, QUIET, benchmark, descendants, duration

JOB = Path(__file__).with_name("checkpointing.py")
PLAN = {"steps": 600, "step_seconds": 0.1, "save_every": 20, "timeout": 0, "faults": {}}
FAULTS = 3
HANG_TIMEOUT = 10
LONGEST_RECOVERY = 120
PORTS = itertools.count(23000)
STARTS = {
    "gpulaunch": [GPULAUNCH[0], "--python", CPU_PYTHON],
    # By default its store keeps the dead ranks' addresses, and new ranks on gloo hang on them.
    "torchrun": ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", CPU_PYTHON.with_name("torchrun")],
    "torchrun by default": [CPU_PYTHON.with_name("torchrun")],
}


class Run:
    """One job to its end. `exits` has the moment at which each rank's process ended."""

    def __init__(self, launcher, fault, faults):
        self.folder = Path(f"{launcher}-{fault}".replace(" ", "-"))
        self.folder.mkdir()
        timeout = HANG_TIMEOUT * (fault == "hang" and launcher == "torchrun")
        (self.folder / "plan.json").write_text(
            json.dumps(PLAN | {"faults": faults, "timeout": timeout})
        )
        (self.folder / "events").touch()
        self.command = [*STARTS[launcher], "--local-addr=127.0.0.1", f"--max-restarts={3 * FAULTS}"]
        self.command += [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{next(PORTS)}",
            "--rdzv-id=1",
        ]
        self.command += [f"--hang-timeout={HANG_TIMEOUT}"] * (fault == "hang" and not timeout)
        self.fault, self.events, self.exits, self.pidfds, self.nodes = fault, [], {}, {}, []
        self.finished = False

    def start_node(self, is_host):
        shape = (
            ["--nnodes=2", "--nproc-per-node=1"]
            if self.fault == "lost node"
            else ["--nproc-per-node=2"]
        )
        command = [*self.command, *shape, f"--rdzv-conf=is_host={int(is_host)}", JOB]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self.nodes.append(subprocess.Popen(command, cwd=self.folder, env=env, **QUIET))

    def kill_node(self, node):
        for pid in [node.pid, *descendants(node.pid)] if node.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        node.wait()

    def on_event(self, event):
        self.events.append(event)
        _, _, pid, what, _ = event
        if what == "start":
            with contextlib.suppress(ProcessLookupError):
                self.pidfds[os.pidfd_open(pid)] = pid
        elif what == "fault" and self.fault == "kill":
            os.kill(pid, signal.SIGKILL)
        elif what == "fault" and self.fault == "lost node":  # a scheduler starts it again at once
            self.kill_node(self.nodes[-1])
            self.start_node(is_host=False)

    def run(self):
        self.began = self.stepped = time.time()
        for is_host in [True, False][: 1 + (self.fault == "lost node")]:
            self.start_node(is_host)
        with (self.folder / "events").open() as log:
            while self.nodes[0].poll() is None and time.time() < self.stepped + LONGEST_RECOVERY:
                for pidfd in select.select(list(self.pidfds), [], [], 0.005)[0]:
                    self.exits[self.pidfds.pop(pidfd)] = time.time()
                    os.close(pidfd)
                for line in log.readlines():
                    self.on_event(json.loads(line))
                    self.stepped = (
                        self.events[-1][0] if self.events[-1][3] == "step" else self.stepped
                    )
        self.seconds = time.time() - self.began
        self.finished = self.nodes[0].poll() == 0
        for node in self.nodes:
            self.kill_node(node)
        return self

    def times(self, what, after=0):
        return [
            (event[0], *event[2::2])
            for event in self.events
            if event[3] == what and event[0] > after
        ]

    def losses(self):
        """For each fault: noticing, stopping, starting, repeated steps, and the launcher's own gap."""
        for at, victim, step in self.times("fault"):
            restarted = self.times("start", at)[0][0]
            old = [
                pid for began, pid, _ in self.times("start") if began < at and self.exits[pid] > at
            ]
            gone = max(self.exits[pid] for pid in old)
            noticed = min(self.exits[pid] for pid in old if pid != victim or self.fault == "hang")
            ready = self.times("ready", at)[0][0]
            again = [end for end, _, number in self.times("step", ready) if number == step - 1]
            yield (
                noticed - at,
                gone - noticed,
                ready - gone,
                (again or [ready])[0] - ready,
                restarted - gone,
            )


def same_weights(*runs):
    code = "import sys, torch; a, b = (torch.load(n)['network'] for n in sys.argv[1:]); sys.exit(not all(a[k].equal(b[k]) for k in a))"
    files = [run.folder / "run.pt" for run in runs]
    return subprocess.run([CPU_PYTHON, "-c", code, *files], check=False, **QUIET).returncode == 0


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


@benchmark
def recovery():
    calm = Run("gpulaunch", "none", {}).run()
    useful = calm.times("step")[-1][0] - calm.times("ready")[0][0]
    print_row("none", "gpulaunch", f"{useful / calm.seconds:.0%}", *[""] * 6)
    for seed, fault in enumerate(["kill", "hang", "lost node"]):
        dice = random.Random(seed)
        steps = sorted(dice.sample(range(30, PLAN["steps"] - 30), FAULTS))
        faults = {step: 1 if fault == "lost node" else dice.randrange(2) for step in steps}
        for launcher in list(STARTS)[: 3 if fault == "kill" else 2]:
            run = Run(launcher, fault, faults).run()
            if not run.finished:
                done = max((step for _, _, step in run.times("step")), default=0)
                print_row(fault, launcher, f"did not finish: {done} steps", *[""] * 6)
                continue
            assert len(run.times("fault")) == FAULTS
            *parts, gaps = zip(*run.losses(), strict=True)
            print_row(
                fault,
                launcher,
                f"{useful / run.seconds:.0%}",
                *(duration(statistics.mean(part)) for part in parts),
                duration(max(gaps)),
                "equal" if same_weights(calm, run) else "DIFFERENT",
            )
