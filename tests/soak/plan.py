"""What a seed means: a job, and the faults that strike it."""

import random
from dataclasses import dataclass, field
from signal import SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, Signals

from hazards import HAZARDS

PHASES = ("start", "check", "spawn", "run", "restart", "teardown", "finish")
LAUNCHER = ("gpulaunch", "gl-warden", "gl-supervisor")
TARGETS = ("rank", "rank", "child", "helper", *LAUNCHER, "launcher")  # the last is all three
TRAITS = ("child", "daemon", "stubborn", "flood", "flooding child")
SAVERS = ("saver", "saving child", "saving daemon")


@dataclass
class Fault:
    delay: float  # after the phase began, or after the last fault
    target: str
    signal: Signals
    choice: int  # among several such processes


@dataclass
class Plan:
    seed: int
    phase: str
    ranks: int
    gpus: bool
    restarts: int
    traits: list[str]
    options: list[str]
    console: str
    faults: list[Fault]
    hazards: list[str] = field(default_factory=list)

    def kills(self, name):
        return any(f.signal == SIGKILL and f.target in (name, "launcher") for f in self.faults)

    @property
    def total_kill(self):
        """The warden itself kills the supervisor when the front dies."""
        return self.kills("gl-warden") and (self.kills("gl-supervisor") or self.kills("gpulaunch"))


def make_healthy_plan(seed, dice):
    """Nobody signals this job, so it must succeed, and keep all that it has written."""
    options = (["--tee=3"], ["--redirects=3", "--log-dir=logs"], ["--tee=3", "--log-dir=logs"])
    return Plan(
        seed=seed,
        phase="run",
        ranks=dice.randint(1, 3),
        gpus=dice.random() < 0.3,
        restarts=0,
        traits=[
            trait
            for trait in ("flood", "writer", "logger", "tmux", "side process")
            if dice.random() < 0.4
        ],
        options=dice.choice(options),
        console=dice.choices(("file", "slow", "full"), (60, 25, 15))[0],
        faults=[],
        hazards=dice.sample(list(HAZARDS), dice.randint(1, 3)),
    )


def make_saving_plan(seed, dice):
    """This job ends while it saves a checkpoint, which must be whole afterwards."""
    endings = (("gpulaunch", SIGTERM), ("gpulaunch", SIGHUP), ("rank", SIGKILL))
    return Plan(
        seed=seed,
        phase="save",
        ranks=dice.randint(2, 3),
        gpus=dice.random() < 0.3,
        restarts=0,
        traits=[
            dice.choice(SAVERS),
            *(t for t in ("child", "side process") if dice.random() < 0.4),
        ],
        options=dice.choice(([], ["--no-hook"], ["--tee=3"])),
        console="file",
        faults=[Fault(dice.random() / 5, *dice.choice(endings), choice=1)],
    )


def make_plan(seed):
    dice = random.Random(seed)
    if seed % 4 == 3:
        return make_healthy_plan(seed, dice)
    if seed % 8 == 5:
        return make_saving_plan(seed, dice)
    phase = PHASES[seed % len(PHASES)]
    signals = (SIGKILL, SIGKILL, SIGKILL, SIGSTOP, SIGSTOP, SIGTERM, SIGINT, SIGHUP)
    targets = TARGETS[3:] if phase in ("start", "check") else TARGETS
    plan = Plan(
        seed=seed,
        phase=phase,
        ranks=dice.randint(1, 4),
        gpus=phase == "check" or dice.random() < 0.3,
        restarts=int(phase == "restart" or dice.random() < 0.2),
        traits=[trait for trait in TRAITS if dice.random() < 0.4],
        options=dice.choice(([], ["--no-hook"], ["--tee=3"], ["--tee=3", "--log-dir=logs"])),
        console=dice.choices(("file", "closed", "blocked"), (88, 10, 2))[0],
        faults=[
            Fault(dice.random() ** 3 / 20, dice.choice(targets), dice.choice(signals), choice)
            for choice in dice.sample(range(100), dice.randint(1, 3))
        ],
    )
    if plan.total_kill and "daemon" in plan.traits:
        plan.traits.remove("daemon")  # too new for a tripwire: see docs/reference.md
    if plan.console == "blocked" and plan.options == ["--tee=3"]:
        plan.options.append("--log-dir=logs")  # or the launcher rightly waits for a reader
    if dice.random() < 0.3:
        plan.hazards = [dice.choice([name for name in HAZARDS if name != "helpers killed"])]
    return plan
