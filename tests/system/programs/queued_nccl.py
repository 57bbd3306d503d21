"""A stand-in back end for the real torch.distributed, which behaves as ProcessGroupNCCL does.

From torch's nccl2/WorkNCCL.cpp, nccl2/ProcessGroupNCCLUtils.cpp and FlightRecorder.hpp:
- A collective is counted and queued, and wait() returns at once. Only a barrier blocks the host.
- The host blocks at a later item() or synchronize(), and spins there.
- Sends and receives are queued too, but are not counted.
- Collectives that differ in kind, size or dtype never finish, nor does one whose peer has died.
- Each rank's watchdog looks once a second, and aborts the process from its own native thread.
It moves no data: the ranks only agree, through the store, on what they have launched.
"""

import _thread
import collections
import ctypes
import json
import os
import queue
import random
import sys
import time

import torch
import torch.distributed as dist

NAME = "queued_nccl"
native = torch._C._distributed_c10d
stream = queue.SimpleQueue()
pending = collections.deque()
recorded = collections.deque(maxlen=2000)
link_is_down = False  # a script sets it: from then on, nothing that it launches finishes


class ProcessGroupNCCLStandIn(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.store, self.timeout = store, timeout.total_seconds()
        self.count, self.pairs = 0, collections.Counter()

    def getBackendName(self):
        return NAME

    def _get_sequence_number_for_group(self):
        return self.count

    def _set_sequence_number_for_group(self):
        pass

    def _set_group_name(self, name):
        pass

    def _set_group_desc(self, words):
        pass

    def launch(self, key, peers, kind, tensors, blocks=False):
        dtypes = [str(tensor.dtype).removeprefix("torch.").capitalize() for tensor in tensors]
        entry = {
            "profiling_name": f"nccl:{kind}",
            "process_group": [dist.distributed_c10d._world.pg_names[self], ""],
            "collective_seq_id": self.count,
            "input_sizes": [list(tensor.shape) for tensor in tensors],
            "input_dtypes": [{"Float32": "Float", "Float16": "Half"}.get(d, d) for d in dtypes],
            "is_p2p": kind == "p2p",
            "state": "scheduled",
        }
        future = torch.futures.Future()
        if not blocks:
            future.set_result(tensors)
        recorded.append(entry)
        pending.append(time.monotonic() + self.timeout)
        stream.put((self, key, peers, entry, future, link_is_down))
        return native._create_work_from_future(future)

    def collective(self, kind, tensors, blocks=False):
        self.count += 1
        return self.launch(self.count, range(self.size()), kind, tensors, blocks)

    def allreduce(self, tensors, opts=None):
        return self.collective("all_reduce", tensors)

    def broadcast(self, tensors, opts=None):
        return self.collective("broadcast", tensors)

    def barrier(self, opts=None):
        return self.collective("all_reduce_barrier", [torch.zeros(1)], blocks=True)

    def transfer(self, source, destination, tensors):
        self.pairs[source, destination] += 1
        key = f"{source}>{destination}.{self.pairs[source, destination]}"
        return self.launch(key, (source, destination), "p2p", tensors)

    def send(self, tensors, peer, tag):
        return self.transfer(self.rank(), peer, tensors)

    def recv(self, tensors, peer, tag):
        return self.transfer(peer, self.rank(), tensors)


def run_stream():
    while True:
        group, key, peers, entry, future, lost = stream.get()
        form = json.dumps(
            [entry[name] for name in ("profiling_name", "input_sizes", "input_dtypes")]
        )
        if not lost:
            group.store.set(f"{key}/{group.rank()}", form)
        keys = [f"{key}/{peer}" for peer in peers]
        pause = 0.001
        while not (
            group.store.check(keys) and all(group.store.get(k).decode() == form for k in keys)
        ):
            time.sleep(pause := min(2 * pause, 0.05))
        entry["state"] = "completed"
        pending.popleft()
        if not future.done():
            future.set_result([])


def run_watchdog():
    time.sleep(random.random())
    while not (oldest := list(pending)[:1]) or time.monotonic() < oldest[0]:
        time.sleep(1)
    words = "due to timeout - timeout watchdog detected operation timeout"
    print(f"Aborting process on rank {dist.get_rank()} {words}", file=sys.stderr, flush=True)
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)


def synchronize(*_):
    while pending:
        sum(range(4000))  # a tenth of a core, which leaves the rest to the other ranks
        time.sleep(0.0005)


def item(tensor, read=torch.Tensor.item):
    synchronize()
    return read(tensor)


# The real ones are native code, so their frames must not pass for the user's.
for function in (synchronize, item):
    inside_torch = os.path.join(os.path.dirname(torch.__file__), "stand_in.py")
    function.__code__ = function.__code__.replace(co_filename=inside_torch)
torch.Tensor.item, torch.cuda.synchronize = item, synchronize
if os.environ.get("TORCH_FR_BUFFER_SIZE") != "0":
    native._dump_nccl_trace_json = lambda *_: json.dumps({"entries": list(recorded)}).encode()
dist.Backend.register_backend(NAME, ProcessGroupNCCLStandIn, devices=["cpu"])
# Like NCCL's, these threads are unknown to the threading module.
_thread.start_new_thread(run_stream, ())
_thread.start_new_thread(run_watchdog, ())
