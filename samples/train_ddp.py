"""Trains a small network with DistributedDataParallel: on NCCL if there are GPUs, else on gloo.

gpulaunch --gpus 0,1 samples/train_ddp.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Trainer:
    """Learns the product of two numbers."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        if dist.get_rank() == 0:
            print(f"training on {dist.get_world_size()} ranks with {dist.get_backend()}")
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1)).to(self.device)
        self.model = DistributedDataParallel(self.network)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def step(self, number: int) -> float:
        # Each rank gets its own points. After a restart, a step gets the same points again.
        random = torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())
        points = torch.randn(64, 2, generator=random).to(self.device)
        loss = nn.functional.mse_loss(self.model(points), points[:, :1] * points[:, 1:])
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        self.optimizer.step()
        return loss.item()

    def finish(self) -> None:
        dist.barrier()
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    trainer = Trainer()
    for step in range(args.steps + 1):
        loss = trainer.step(step)
        if dist.get_rank() == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss:.4f}")
    trainer.finish()


if __name__ == "__main__":
    main()
