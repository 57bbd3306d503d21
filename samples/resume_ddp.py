"""Training that survives a killed rank: it resumes from its last checkpoint, and ends with the
same weights as a run that never failed. On SIGTERM it saves once more, and stops.

gpulaunch --nproc-per-node 2 --max-restarts 3 samples/resume_ddp.py --checkpoint run.pt
"""

import argparse
import functools
import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
from train_ddp import Trainer


def save(trainer: Trainer, step: int, path: str) -> None:
    state = {
        "step": step,
        "network": trainer.network.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
    }
    # If the rank is killed during the write, the last checkpoint must stay complete.
    torch.save(state, f"{path}.part")
    os.replace(f"{path}.part", path)


def load(trainer: Trainer, path: str) -> int:
    """Returns the last step that was saved, or 0."""
    if not os.path.exists(path):
        return 0
    state = torch.load(path, map_location=trainer.device)
    trainer.network.load_state_dict(state["network"])
    trainer.optimizer.load_state_dict(state["optimizer"])
    return int(state["step"])


# Kept for good: a gloo thread that frees it needs the GIL, and can deadlock with the group's end.
@functools.lru_cache
def counter(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, device=device)


def any_rank(trainer: Trainer, value: bool) -> bool:
    count = counter(trainer.device).fill_(int(value))
    dist.all_reduce(count)
    return bool(count.item())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()

    # The handler only notes the signal: it may come in the middle of a step, or of a save.
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

    trainer = Trainer()
    for step in range(load(trainer, args.checkpoint) + 1, args.steps + 1):
        loss = trainer.step(step)
        # The ranks get the signal at different moments, but must stop after the same step.
        stopping = any_rank(trainer, told_to_stop.is_set())
        if dist.get_rank() == 0 and (stopping or step % 20 == 0 or step == args.steps):
            save(trainer, step, args.checkpoint)
            print(f"step {step}: loss {loss:.4f}, saved")
        if stopping:
            trainer.finish()
            sys.exit(128 + signal.SIGTERM)  # not 0: the training is not complete
    trainer.finish()


if __name__ == "__main__":
    main()
