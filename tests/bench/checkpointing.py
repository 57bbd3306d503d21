"""The job of recovering.py. It logs what it does and when, and makes the faults of its plan."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

RANK = int(os.environ["RANK"])
PLAN = json.loads(Path("plan.json").read_text())


def log(event, step=0):
    with open("events", "a") as file:
        print(json.dumps([time.time(), RANK, os.getpid(), event, step]), file=file)


def wait_for_fault(step):
    """The benchmark kills; a hang is this wait, which then never ends."""
    if PLAN["faults"].get(str(step)) == RANK and not Path(f"fault{step}").exists():
        Path(f"fault{step}").touch()
        log("fault", step)
        time.sleep(3600)


def main():
    log("start")
    import torch
    import torch.distributed as dist

    sys.path.insert(0, str(Path(__file__).parents[2] / "samples"))
    from resume_ddp import load, save
    from train_ddp import Trainer

    if PLAN["timeout"]:  # the only way in which a job under torchrun can notice a hang
        plain = dist.init_process_group
        dist.init_process_group = lambda name: plain(
            name, timeout=timedelta(seconds=PLAN["timeout"])
        )
    torch.set_num_threads(1)
    trainer = Trainer()
    first = load(trainer, "run.pt") + 1
    log("ready", first)
    for step in range(first, PLAN["steps"] + 1):
        time.sleep(PLAN["step_seconds"])  # in place of the GPU's work
        wait_for_fault(step)
        trainer.step(step)
        if RANK == 0:
            if step % PLAN["save_every"] == 0:
                save(trainer, step, "run.pt")
            log("step", step)
    trainer.finish()


if __name__ == "__main__":
    main()
