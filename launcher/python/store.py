"""Hosts PyTorch's TCPStore for one attempt, on the listening socket that is descriptor 4.

Its wire format changes between releases, so it runs on the ranks' own torch. Ranks that connect
before it is up wait in the socket's backlog.
"""

from __future__ import annotations

import importlib.util
import os
import re
import select
import signal
import socket
import sys
from datetime import timedelta
from typing import Any

LISTENER = 4
NO_SOCKET = 77  # a wrapper around the interpreter closed it; store.c starts us again without


def takes_a_socket(torch_init: str) -> bool:
    """master_listen_fd came with torch 2.1. Asked before the import, which takes seconds."""
    try:
        with open(
            os.path.join(os.path.dirname(torch_init), "version.py"), encoding="utf-8"
        ) as file:
            return not re.search(r"__version__ = ['\"](1\.|2\.0\.)", file.read())
    except OSError:
        return True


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
        # A job without torch needs no store, so this matters only if somebody calls.
        select.select([listener] if listener else [], [], [])
        sys.exit(f"a rank connected, but {sys.executable} has no torch; see --python")
    arguments: dict[str, Any] = {}
    if listener and takes_a_socket(spec.origin):
        arguments["master_listen_fd"] = listener.detach()
    elif listener:
        listener.shutdown(socket.SHUT_RD)  # stops listening, so that torch can bind the port

    from torch.distributed import TCPStore

    store = TCPStore(
        "localhost", port, None, True, timedelta(minutes=10), wait_for_workers=False, **arguments
    )
    while store:
        signal.pause()


if __name__ == "__main__":
    main()
