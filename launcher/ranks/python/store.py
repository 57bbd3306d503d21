"""Hosts PyTorch's TCPStore for one attempt, on the listening socket that is descriptor 4.

Its wire format changes between releases, so it runs on the ranks' own torch. Ranks that connect
before it is up wait in the socket's backlog.
"""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import re
import select
import signal
import socket
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

LISTENER = 4
NO_SOCKET = 77  # a wrapper around the interpreter closed it; torch_store.c then restarts us


def release_of(torch_init: str) -> tuple[float, ...]:
    """Read before the import, which takes seconds. An unknown version counts as the newest."""
    found = None
    with contextlib.suppress(OSError):
        text = Path(torch_init).with_name("version.py").read_text(encoding="utf-8")
        found = re.search(r"__version__ = ['\"](\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (math.inf,)


def serve(port: int, **arguments: Any) -> object:
    from torch.distributed import TCPStore

    arguments.update(is_master=True, timeout=timedelta(minutes=10), wait_for_workers=False)
    try:
        return TCPStore("localhost", port, **arguments)
    except NotImplementedError:
        # From 2.4 to 2.7, and in snapshots around them, only the older server takes our socket.
        return TCPStore("localhost", port, use_libuv=False, **arguments)


def stop_listening(listener: socket.socket) -> list[socket.socket]:
    """So that torch can bind the port. Gives the connections that waited, which it would reset."""
    waiting = []
    while select.select([listener], [], [], 0)[0]:
        waiting.append(listener.accept()[0])
    listener.shutdown(socket.SHUT_RD)
    return waiting


def forward(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for data in iter(lambda: source.recv(65536), b""):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def main() -> None:
    # Schedulers signal every process of a job, and the ranks need the store for their checkpoint.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    port = int(os.environ["MASTER_PORT"])
    listener = None
    if not os.environ.get("GPULAUNCH_STORE_BINDS"):
        try:
            listener = socket.socket(fileno=LISTENER)
        except OSError:
            sys.exit(NO_SOCKET)
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        # A job without torch needs no store, so this matters only if a rank connects.
        select.select([listener] if listener else [], [], [])
        sys.exit(f"a rank connected, but {sys.executable} has no torch; see --python")
    release = release_of(spec.origin)
    arguments = {}
    waiting = []
    # In 2.5, the only server that takes our socket aborts if no name server answers.
    if listener and release >= (2, 1) and release != (2, 5):
        arguments["master_listen_fd"] = listener.detach()
    elif listener:
        waiting = stop_listening(listener)
    # Before 1.9 rank 0 hosts the store, whatever the launcher says.
    _store = serve(port, **arguments) if release >= (1, 9) else None
    for rank in waiting:
        server = socket.create_connection(("localhost", port))
        for ends in ((rank, server), (server, rank)):
            threading.Thread(target=forward, args=ends, daemon=True).start()
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
