"""Python stacks, in the form of health/ranks/python_stack.h."""

from __future__ import annotations

import gc
import linecache
import sys
from types import FrameType
from typing import Dict, List, Tuple

from gpulaunch_report import clean

MOST_FRAMES = 60
Place = Tuple[str, int, str]
Stack = List[Dict[str, object]]


def describe(places: list[Place]) -> Stack:
    """Outermost first. Of a deep stack, both ends are kept."""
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


def of_threads() -> dict[int, list[Place]]:
    """Empty in a free-threaded Python, where the frames of a running thread cannot be read."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return {}
    # In Python 3.11 a collection inside this call can deadlock.
    collects = sys.version_info[:2] == (3, 11) and gc.isenabled()
    try:
        if collects:
            gc.disable()
        frames = sys._current_frames()
    finally:
        if collects:
            gc.enable()
    found = {thread: places_of(frame) for thread, frame in frames.items()}
    # It holds this frame too. That cycle would keep the script's tensors and process groups until a
    # collection, and one in a forked child hangs or crashes in a group's destructor.
    frames.clear()
    return found


def places_of(frame: FrameType | None) -> list[Place]:
    places = []
    while frame:
        places.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return places[::-1]
