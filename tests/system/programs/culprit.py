"""culprit.py KIND SEED [nccl] [TIMEOUT]: a job in which one rank, chosen by the seed, has a fault.

It runs on gloo, or on the stand-in for NCCL. The file `fault` gets the time at which that began.
"""

import atexit
import ctypes
import functools
import os
import random
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

FAILURES = (
    "exception",
    "sys.exit",
    "signal",
    "late exit",
    "segfault",
    "loader error",
    "never exits",
    "early exit",
    "full disk",
)
# These end at the collectives' timeout.
DEADLOCKS = (
    "awaited",
    "in backward",
    "holds the GIL",
    "paused",
    "stuck loader",
    "pipeline",
    "skips a collective",
    "hidden error",
)
MISMATCHES = ("sizes differ", "dead link")
KINDS = (*FAILURES, *DEADLOCKS, *MISMATCHES, "never joins", "hangs at exit")


def guilty_rank(seed, ranks):
    return random.Random(seed).randrange(ranks)


def right_answers(kind, seed, ranks):
    """None is for no rank. Of two ranks that disagree, neither is more wrong than the other."""
    if kind == "dead link" or (ranks == 2 and kind in ("sizes differ", "skips a collective")):
        return {None}
    return {guilty_rank(seed, ranks), *[None] * (kind == "sizes differ")}


def fail(kind, chance):
    import torch

    if kind == "sys.exit":
        sys.exit(3)
    if kind == "early exit":
        sys.exit()
    if kind == "signal":
        os.kill(os.getpid(), chance.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT]))
    if kind == "segfault":
        ctypes.string_at(0)
    if kind in ("awaited", "stuck loader", "pipeline", "never joins"):
        time.sleep(1000)
    if kind == "in backward":
        weight = torch.ones(1, requires_grad=True)
        # It waits in native code, so the last Python frame is autograd's, as in a waiting rank.
        (lock := threading.Lock()).acquire()
        weight.register_hook(functools.partial(next, iter(lock.acquire, None)))
        weight.sum().backward()
    if kind == "holds the GIL":
        ctypes.PyDLL(None).sleep(1000)
    if kind == "paused":
        os.kill(os.getpid(), signal.SIGSTOP)
    if kind == "dead link":
        sys.modules["queued_nccl"].link_is_down = True
        return
    if kind == "late exit":
        atexit.register(time.sleep, chance.uniform(2, 8))
    if kind == "full disk":
        torch.save(torch.ones(1 << 20), "/dev/full")
    if kind in ("never exits", "hangs at exit"):
        threading.Thread(target=threading.Event().wait).start()
    if kind not in ("sizes differ", "skips a collective", "hangs at exit"):
        raise ValueError("the batch is empty")


class Batches:
    def __init__(self, bad_step, fault):
        self.bad_step, self.fault = bad_step, fault

    def __len__(self):
        return 100

    def __getitem__(self, step):
        if step == self.bad_step:
            self.fault()
        return step


def main(kind, seed, backend, timeout):
    import torch
    import torch.distributed as dist

    if backend == "nccl":
        from queued_nccl import NAME as backend
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    chance = random.Random(seed)
    guilty, last_step = chance.randrange(size), chance.randrange(12, 30)
    tidy = kind == "late exit" or (chance.random() < 0.5 and kind in FAILURES[:3])
    # Only some scripts read the loss on every rank. In the others, the rest run ahead.
    reads_loss = chance.random() < 0.7 or rank == 0

    def fault():
        Path("fault").write_text(str(time.time()))
        fail(kind, chance)

    if (kind, rank) == ("never joins", guilty):
        fault()
    dist.init_process_group(
        backend, timeout=timedelta(seconds=12 if kind == "never joins" else 600)
    )
    dist.barrier()
    # The short timeout starts only now, when all ranks have imported torch.
    times_out = backend != "gloo" or kind not in FAILURES or kind == "never exits"
    group = dist.new_group(timeout=timedelta(seconds=timeout)) if times_out else None

    steps = range(100)
    if "loader" in kind:
        batches = Batches(last_step if rank == guilty else -1, fault)
        steps = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1)
    try:
        for step in steps:
            is_bad = (step, rank) == (last_step, guilty) and "loader" not in kind
            loss = torch.ones(1000 if is_bad and kind == "sizes differ" else 8)
            if is_bad:
                fault()
            if is_bad and kind == "skips a collective":
                dist.barrier(group)
            if kind == "pipeline":
                pass_along(loss, rank, size, group)
            else:
                dist.all_reduce(loss, group=group)
            if reads_loss or step % 10 == 0:
                loss[0].item()
            time.sleep(0.01)
        dist.barrier(group)
    finally:
        if kind == "hidden error" and isinstance(sys.exc_info()[1], ValueError):
            dist.barrier(group)
        if tidy:
            dist.destroy_process_group()


def pass_along(tensor, rank, size, group):
    import torch.distributed as dist

    for peer, call in ((-1, dist.recv), (1, dist.send), (1, dist.recv), (-1, dist.send)):
        if 0 <= rank + peer < size:
            call(tensor, rank + peer, group=group)


if __name__ == "__main__":
    words = sys.argv[1:] + ["gloo", "4"][len(sys.argv) - 3 :]
    main(words[0], int(words[1]), words[2], float(words[3]))
