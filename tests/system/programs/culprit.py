"""A gloo job in which one rank, chosen by the seed in argv[2], fails in the way argv[1] names."""

import atexit
import os
import random
import signal
import sys
import time
from datetime import timedelta

KINDS = ("exception", "sys.exit", "signal", "late exit", "awaited")


def guilty_rank(seed, ranks):
    return random.Random(seed).randrange(ranks)


def fail(kind, chance):
    if kind == "sys.exit":
        sys.exit(3)
    if kind == "signal":
        os.kill(os.getpid(), chance.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT]))
    if kind == "awaited":
        time.sleep(1000)
    if kind == "late exit":
        atexit.register(time.sleep, chance.uniform(2, 8))
    raise ValueError("the batch is empty")


def main(kind, seed):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timedelta(seconds=3)) if kind == "awaited" else None
    chance = random.Random(seed)
    guilty, last_step = chance.randrange(dist.get_world_size()), chance.randrange(1, 20)
    tidy = kind == "late exit" or chance.random() < 0.5
    dist.barrier()
    try:
        for step in range(100):
            if step == last_step and dist.get_rank() == guilty:
                fail(kind, chance)
            dist.all_reduce(torch.ones(8), group=group)
    finally:
        if tidy:
            dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
