"""Sends JSON lines to the launcher. The messages are those of health/ranks/rank_state.h."""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import time

import gpulaunch_process as process


def send(**message: object) -> None:
    if not process.is_active():
        return
    with contextlib.suppress(Exception):
        if not process.is_connected():
            process.connect()
        message.update(rank=int(process.LOCAL_RANK), time=time.monotonic())
        if os.environ.get("CUDA_VISIBLE_DEVICES") != process.VISIBLE:
            message["visible"] = clean(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        # The first newline ends any message that a full socket cut short.
        line = f"\n{json.dumps(message)}\n".encode()
        # Its type is given as non-blocking, so that setdefaulttimeout cannot change the real mode.
        kind = _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK
        link = _socket.socket(_socket.AF_UNIX, kind, 0, process.Process.fd)
        try:
            link.send(line, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT)
        finally:
            link.detach()


def clean(text: str, most: int = 300) -> str:
    if len(text) > most:
        text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
    return text.encode(errors="replace").decode().replace("\0", " ")


def usage_error(message: str) -> None:
    send(usage_error=clean(str(message), 1000))
