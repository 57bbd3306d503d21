"""Trains for 15 s on one GPU. Loading a batch takes argv[1] seconds, and a step multiplies
matrices of size argv[2], which the host only queues."""

import sys
import time

import torch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(float(sys.argv[1]))
        return index


size = int(sys.argv[2])
weight = torch.zeros(size, size, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
steps, end, loss = 0, None, torch.zeros(1)
for _ in torch.utils.data.DataLoader(Samples()):
    loss.item()  # the GPU has worked on the last step while this batch was loaded
    loss = (weight @ weight).sum()
    loss.backward()
    optimizer.step()
    steps, end = steps + 1, end or time.monotonic() + 15
    if time.monotonic() > end:
        break
print(f"{steps} steps")
