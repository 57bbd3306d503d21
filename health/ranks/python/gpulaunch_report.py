"""Sends JSON lines to the launcher, and describes Python stacks for them.

The hook only reports: every decision is the launcher's. The C files of health/ranks describe the
messages.
"""

from __future__ import annotations

import _socket
import contextlib
import gc
import json
import linecache
import os
import sys
import time
import traceback
from typing import Any, Tuple

import gpulaunch_process as process

MOST_FRAMES = 60
Place = Tuple[str, int, str]  # file, line and function
ignoring_errors = contextlib.suppress(Exception)  # it has no state, so threads can share it


def on_socket(method: str, *arguments: object) -> Any:
    """Calls a method of a short-lived socket object on the hook's descriptor."""
    # The object is declared non-blocking, so that setdefaulttimeout cannot change the real mode.
    kind = _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK
    link = _socket.socket(_socket.AF_UNIX, kind, 0, process.Process.fd)
    try:
        return getattr(link, method)(*arguments)
    finally:
        link.detach()


def send(**message: object) -> None:
    if not process.is_active():
        return
    with ignoring_errors:
        if not process.is_connected():
            process.connect()
        message.update(rank=int(process.LOCAL_RANK), time=time.monotonic())
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible != process.VISIBLE:
            message["visible"] = clean(visible or "")
        # The first newline ends any message that a full socket cut short.
        line = f"\n{json.dumps(message)}\n".encode()
        on_socket("send", line, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT)


def clean(text: str, most: int = 300) -> str:
    if len(text) > most:
        text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
    return text.encode(errors="replace").decode().replace("\0", " ")


def usage_error(message: object) -> None:
    send(usage_error=clean(str(message), 1000))


def describe_stack(places: list[Place]) -> list[object]:
    """The outermost frame comes first. Of a deep stack, both ends are kept."""
    if len(places) > MOST_FRAMES:
        places = places[: MOST_FRAMES // 2] + places[-MOST_FRAMES // 2 :]
    return [
        {
            "file": clean(file),
            "line": line,
            "function": clean(function),
            "code": clean(linecache.getline(file, line).strip(), 160),
        }
        for file, line, function in places
    ]


def thread_stacks(only: int = 0) -> dict[int, list[Place]]:
    """Empty in a free-threaded Python, where the frames of a running thread cannot be read.

    faulthandler is not used for this, because its dump can crash a running job.
    """
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return {}
    # In Python 3.11 reading a frame allocates, which may start a collection. That can deadlock, or
    # let the frame's thread run and return from it, which corrupts memory.
    collects = sys.version_info[:2] == (3, 11) and gc.isenabled()
    frames = {}
    try:
        if collects:
            gc.disable()
        frames = sys._current_frames()
        threads = frames.keys() & {only} if only else frames
        return {thread: places_of(traceback.walk_stack(frames[thread]))[::-1] for thread in threads}
    finally:
        if collects:
            gc.enable()
        # `frames` holds this frame too. That cycle would keep the script's tensors and groups until
        # a collection, and one in a forked child hangs or crashes in a group's destructor.
        frames.clear()


def places_of(frames: Any) -> list[Place]:
    """Takes pairs of a frame and a line, as traceback's walk_stack and walk_tb return them."""
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
