"""A script for DeepSpeed's own launcher, which passes --local_rank."""

import argparse

import deepspeed
import torch
from stage import RANK, note

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()

# Its all-reduce for CPUs takes a minute to compile, and then spins.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
engine, *_ = deepspeed.initialize(args, model, optimizer)
x = torch.linspace(-1, 1, 4).reshape(-1, 1)
for step in range(1, 31):
    loss = (engine(x) - 3 * x).square().mean()
    engine.backward(loss)
    engine.step()
    if step % 10 == 0 and RANK == 0:
        print(f"step {step}: loss {loss.item():.6f}")
note("steps", engine.global_steps)
note(f"rank{RANK}", {"world": engine.world_size, "weight": model.weight.item()})
torch.distributed.barrier()
torch.distributed.destroy_process_group()
