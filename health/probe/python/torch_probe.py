"""One rank of the all-reduce check, through PyTorch. It speaks the protocol of health/probe/probe.h.

A torch that has NCCL built in is checked by this alone, so it keeps to the calls of torch 1.8.
"""

from __future__ import annotations

import json
import os
import socket
from datetime import timedelta
from typing import Any

PERIOD = 1021 * 7
CHANNEL = socket.socket(fileno=3).makefile("rw", encoding="utf-8")


def send(**message: object) -> None:
    print(json.dumps(message), file=CHANNEL, flush=True)


def gather(offer: object, field: str = "offer") -> Any:
    """Returns one field of the answer to all ranks' offers."""
    send(offer=offer, sum=offer)
    return json.loads(CHANNEL.readline())[field]


def join(request: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    rank, ranks, host = request["rank"], request["ranks"], request["host"]
    timeout = timedelta(days=1)  # the supervisor owns the deadline
    # Each store is told of one rank, or rank 0's would wait for ranks that do not know its port.
    if rank == 0:
        with socket.socket() as reserved:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("", 0))
            port = reserved.getsockname()[1]
            store = dist.TCPStore(host, port, 1, True, timeout)
        gather([host, port])
    else:
        host, port = gather(None)
        store = dist.TCPStore(host, port, 1, False, timeout)
    send(stage="init")
    if request["without"]:  # see leave_out_settings in probe_helper.c
        torch.cuda.nccl.unique_id()  # type: ignore[no-untyped-call]
        for name in request["without"]:
            del os.environ[name]
    # Torch 2.5 logs a bare store's repr(), which raises where no name server answers.
    wrapped = dist.PrefixStore("probe", store)
    dist.init_process_group("nccl", store=wrapped, rank=rank, world_size=ranks, timeout=timeout)
    # Torch starts NCCL at the first collective, and that time is not the first all-reduce's.
    dist.all_reduce(torch.zeros(1, device="cuda"), async_op=True)


def nccl_version() -> str:
    import torch

    version = torch.cuda.nccl.version()  # type: ignore[no-untyped-call]
    if isinstance(version, int):  # before torch 1.10
        scale = 1000 if version < 10000 else 10000
        version = (version // scale, version % scale // 100, version % 100)
    return ".".join(map(str, version[:3]))


def probe(request: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_nccl_available()):
        send(error=f"torch {torch.__version__} was built without NCCL", missing=True)
        return
    send(stage="device")
    torch.cuda.set_device(request["device"])
    device = torch.device("cuda", request["device"])
    join(request)

    send(stage="allocate")
    if hasattr(torch.cuda, "mem_get_info"):
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = torch.cuda.get_device_properties(device).total_memory
    size = min(request["bytes"], -gather(-free) // 4)
    count = size // 4
    position = torch.arange(PERIOD, device=device)

    def pattern(ranks: range) -> torch.Tensor:
        weight = sum(rank % 64 for rank in ranks)
        values = len(ranks) * (position % 1021 + 1) + weight * (position % 7 + 1)
        return values.float().repeat(count // PERIOD + 1)[:count]

    send(stage="verify")
    data = pattern(range(request["rank"], request["rank"] + 1))
    dist.all_reduce(data)
    wrong = int((data != pattern(range(request["ranks"]))).sum())
    if wrong:
        send(error=f"wrong sum in {wrong} of {count} elements", wrong=True)
        return

    def timed(rounds: int) -> float:
        """Returns the median seconds of a round on the GPU, as probe_helper.c does."""
        new_event: Any = torch.cuda.Event
        events = [new_event(enable_timing=True) for _ in range(rounds + 1)]
        events[0].record()
        for event in events[1:]:
            dist.all_reduce(data)
            event.record()
        torch.cuda.synchronize()
        times = sorted(float(events[i].elapsed_time(events[i + 1])) for i in range(rounds))
        return max(times[(rounds - 1) // 2] / 1e3, 1e-9)

    send(stage="measure")
    data.zero_()
    rounds = max(2, min(20, int(1 / gather(timed(1)))))
    seconds = gather(timed(rounds), "sum") / request["ranks"]
    send(result={"bytes": count * 4, "seconds": seconds, "nccl_version": nccl_version()})
    dist.destroy_process_group()


def main() -> None:
    request = json.loads(CHANNEL.readline())
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    # Torch's NCCL back end chooses its device from LOCAL_RANK, whatever set_device said.
    os.environ["LOCAL_RANK"] = str(request["device"])
    send(stage="load")
    try:
        probe(request)
    except Exception as error:
        # A call that this torch lacks is not a fault of the GPUs.
        missing = isinstance(error, (AttributeError, TypeError))
        send(error=f"{type(error).__name__}: {error}"[:2000], missing=missing)
    os._exit(0)  # after a failure, torch's own clean-up may wait for the peers


if __name__ == "__main__":
    main()
