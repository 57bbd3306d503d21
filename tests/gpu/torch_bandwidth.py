"""PyTorch's own bus bandwidth on buffers of argv[1] bytes, written apart from gpulaunch's probe."""

import os
import sys
import time

import torch
import torch.distributed as dist

rank, ranks, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(sys.argv[1])
shared = "--one-gpu" in sys.argv
if shared:
    os.environ["NCCL_HOSTID"] = f"node{rank}"
torch.cuda.set_device(0 if shared else rank)
dist.init_process_group("nccl")

data = torch.ones(size // 4, device="cuda")
dist.all_reduce(data)
assert bool((data == ranks).all())
data.zero_()
dist.all_reduce(data)
torch.cuda.synchronize()
rounds = 3 if shared else 20
start = time.perf_counter()
for _ in range(rounds):
    dist.all_reduce(data)
torch.cuda.synchronize()
seconds = (time.perf_counter() - start) / rounds
if rank == 0:
    print("busbw", size / seconds / 1e9 * 2 * (ranks - 1) / ranks)
dist.destroy_process_group()
