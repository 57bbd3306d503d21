"""One rank of the all-reduce check, through PyTorch. It speaks the protocol of health/probe.h."""

from __future__ import annotations

import json
import os
import socket
import time
from datetime import timedelta
from typing import Any

PERIOD = 1021 * 7


class Channel:
    def __init__(self) -> None:
        self.stream = socket.socket(fileno=3).makefile("rw", encoding="utf-8")

    def send(self, **message: object) -> None:
        self.stream.write(json.dumps(message) + "\n")
        self.stream.flush()

    def receive(self) -> Any:
        return json.loads(self.stream.readline())

    def gather(self, offer: object) -> Any:
        self.send(offer=offer)
        return self.receive()["offers"]


def join(channel: Channel, request: dict[str, Any]) -> None:
    import torch.distributed as dist

    rank, ranks, host = request["rank"], request["ranks"], request["host"]
    patience = timedelta(days=1)  # the supervisor owns the deadline
    if rank == 0:
        store = dist.TCPStore(host, 0, ranks, True, patience, wait_for_workers=False)
        channel.gather([host, store.port])
    else:
        host, port = channel.gather(None)[0]
        store = dist.TCPStore(host, port, ranks, False, patience)
    channel.send(stage="init")
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, timeout=patience)


def probe(channel: Channel, request: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_nccl_available()):
        channel.send(error=f"torch {torch.__version__} was built without NCCL", missing=True)
        return
    channel.send(stage="device")
    torch.cuda.set_device(request["local_rank"])
    device = torch.device("cuda", request["local_rank"])
    join(channel, request)

    channel.send(stage="allocate")
    size = min(request["bytes"], min(channel.gather(torch.cuda.mem_get_info(device)[0])) // 4)
    count = size // 4
    position = torch.arange(PERIOD, device=device)

    def pattern(ranks: range) -> torch.Tensor:
        weight = sum(rank % 64 for rank in ranks)
        values = len(ranks) * (position % 1021 + 1) + weight * (position % 7 + 1)
        return values.float().repeat(count // PERIOD + 1)[:count]

    channel.send(stage="verify")
    data = pattern(range(request["rank"], request["rank"] + 1))
    dist.all_reduce(data)
    wrong = int((data != pattern(range(request["ranks"]))).count_nonzero())
    if wrong:
        channel.send(error=f"wrong sum in {wrong} of {count} elements", wrong=True)
        return

    def timed(rounds: int) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(data)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / rounds

    channel.send(stage="measure")
    data.zero_()
    slowest = max(channel.gather(timed(1)))
    seconds = timed(max(2, min(20, int(1 / slowest))))
    version = ".".join(map(str, torch.cuda.nccl.version()[:3]))  # type: ignore[no-untyped-call]
    channel.send(result={"bytes": count * 4, "seconds": seconds, "nccl_version": version})
    dist.destroy_process_group()


def main() -> None:
    channel = Channel()
    request = channel.receive()
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    # Torch's NCCL back end chooses its device from LOCAL_RANK, whatever set_device said, so it is
    # shown no GPU that it must not touch.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(request["uuids"])
    os.environ["LOCAL_RANK"] = str(request["local_rank"])
    channel.send(stage="load")
    try:
        probe(channel, request)
    except Exception as error:
        channel.send(error=f"{type(error).__name__}: {error}"[:2000])
    os._exit(0)  # after a failure, torch's own clean-up may wait for the peers


if __name__ == "__main__":
    main()
