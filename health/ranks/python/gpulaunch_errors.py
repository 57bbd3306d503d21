"""Describes exceptions. One that was raised again for a worker or another rank is unwrapped."""

from __future__ import annotations

import dis
import io
import linecache
import os
import re
import sys
import traceback
from types import CodeType
from typing import Any

from gpulaunch_process import Process
from gpulaunch_report import clean, describe_stack, ignoring_errors, places_of, send

MOST_TEXT = 8000
FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.MULTILINE)
# The texts of torch's ExceptionWrapper and ProcessRaisedException.
CAUGHT = re.compile(r"Caught \w+ (in .*)\.\nOriginal ")
SPAWNED = re.compile(r"\s*-- Process (\d+) terminated with the following error:\n")
# The arguments by which torch, safetensors and others take the path to write.
PATH_NAMES = ("f", "path", "filename", "file_name", "checkpoint_id", "save_directory")
# The last of these instructions exists only in Python 3.8.
BLOCK_ENDS = ("RERAISE", "POP_EXCEPT", "RAISE_VARARGS", "END_FINALLY")

reported: list[BaseException] = []


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"


def frames_of(error: BaseException) -> list[tuple[Any, int]]:
    return [(frame, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]


def unwrap_text(report: dict[str, Any]) -> None:
    """Replaces an error that quotes the traceback of a loader's worker or of mp.spawn's child by
    the quoted error. If the text has a chain of tracebacks, the last one belongs to that error."""
    while wrapper := CAUGHT.match(report["text"]) or SPAWNED.match(report["text"]):
        whole = report["text"][wrapper.end() :]
        inner = CAUGHT.search(whole)
        head = whole[: inner.start() if inner else None]
        start = max(head.rfind("Traceback (most recent call last):\n"), 0)
        frames = list(FRAME.finditer(head, start))
        if not frames:
            return
        kind, _, text = whole[frames[-1].end() :].rstrip().partition(": ")
        places = [(frame[1], int(frame[2]), frame[3]) for frame in frames]
        report.update(type=kind.rpartition(".")[2], text=text, frames=report["frames"] + places)
        if wrapper.re is SPAWNED:
            report.update(spawned=int(wrapper[1]), frames=places)
        else:
            report["where"] = clean(wrapper[1])


def unwrap_checkpoint(report: dict[str, Any], error: Any) -> None:
    """All ranks raise the errors of those that failed, by their ranks in the checkpoint's group."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    owners = [
        frame.f_locals.get("self")
        for frame, _ in frames_of(error)
        if "/checkpoint/" in frame.f_code.co_filename
    ]
    group = next((owner.group for owner in owners if type(owner).__name__ == "_DistWrapper"), None)
    own = c10d.get_rank(group) if c10d.is_initialized() else 0
    rank = own if own in error.failures else min(error.failures)
    first, summary = error.failures[rank]
    places = [(frame.filename, frame.lineno, frame.name) for frame in summary]
    report.update(type=type(first).__name__, text=text_of(first), frames=report["frames"] + places)
    if rank != own:
        report["rank"] = c10d.get_global_rank(group, rank) if group else rank


def written_path(error: BaseException, is_final: bool) -> str | None:
    """Returns the path to name if the disk is full: one that a library call was given, or else
    that of an open file in the script's line."""
    candidates = [getattr(error, "filename", None)]
    # Reading f_locals keeps a running frame's tensors alive, so only if the script is ending.
    for frame, line in frames_of(error)[::-1] if is_final else []:
        names = frame.f_locals
        if "-packages/" in frame.f_code.co_filename:
            candidates += [names.get(name) for name in PATH_NAMES]
            candidates.append(getattr(names.get("storage_writer"), "path", None))
        else:
            words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
            candidates += [names[word] for word in words if isinstance(names.get(word), io.IOBase)]
            break
    for candidate in candidates:
        path = getattr(candidate, "name", None) if isinstance(candidate, io.IOBase) else candidate
        if isinstance(path, (str, os.PathLike)) and "://" not in str(path):
            return clean(os.path.abspath(path), 4096)
    return None


def describe_one(error: BaseException, is_final: bool) -> dict[str, Any]:
    report: dict[str, Any] = {
        "type": type(error).__name__,
        "text": text_of(error),
        "frames": places_of(frames_of(error)),
    }
    with ignoring_errors:
        if report["type"] == "CheckpointException":
            unwrap_checkpoint(report, error)
        unwrap_text(report)
        is_own = "rank" not in report and "spawned" not in report
        if is_own and (path := written_path(error, is_final)):
            report["path"] = path
    report.update(
        type=clean(report["type"]),
        text=clean(report["text"], MOST_TEXT),
        frames=describe_stack(report["frames"]),
    )
    return report


def error_before(error: BaseException) -> BaseException | None:
    """Returns the error that led to this one.

    A script may train inside an `except` block, as after a missing checkpoint. If torch fails there,
    the error that the block has handled is not the cause.
    """
    earlier = error.__context__
    if error.__cause__ or not earlier or error.__suppress_context__:
        return error.__cause__
    with ignoring_errors:
        is_torchs = "/torch/" in frames_of(error)[-1][0].f_code.co_filename
        handler, entry = frames_of(earlier)[0][0], error.__traceback__
        while entry and entry.tb_frame is not handler:
            entry = entry.tb_next
        offset = entry.tb_lasti if entry else handler.f_lasti
        if is_torchs and "POP_EXCEPT" in ends_of_block(handler.f_code, offset):
            return None
    return earlier


def describe_error(error: BaseException, is_final: bool = False) -> dict[str, Any]:
    origin = error
    for _ in range(20):
        origin = error_before(origin) or origin
    report = describe_one(error, is_final)
    if origin is not error:
        report["origin"] = describe_one(origin, is_final)
    return report


def is_of_script(error: BaseException) -> bool:
    name = "<string>" if sys.argv[0] == "-c" else os.path.basename(sys.argv[0])
    return isinstance(error, SyntaxError) and os.path.basename(error.filename or "") == name


def report_uncaught() -> None:
    """Consoles, pytest and others set sys.last_value too, for an error that they have caught."""
    error = getattr(sys, "last_value", None)
    top = frames_of(error)[0][0] if error and error.__traceback__ else None
    if top and (top.f_back or top.f_code.co_name not in ("<module>", "_run_module_as_main")):
        return
    # Only a script that cannot be compiled fails with no traceback.
    if not error or error in reported or not (top or is_of_script(error)):
        return
    reported.append(error)
    send(exception=describe_error(error, True), local_rank_option=Process.local_rank_option)
    if sys.flags.inspect:
        send(debugging=True)


def report_provisional(error: BaseException, is_final: bool = False) -> None:
    """For an exception that is being handled, and may yet end the rank."""
    option = Process.local_rank_option
    send(exception=describe_error(error, is_final), provisional=True, local_rank_option=option)


def ends_of_block(function: CodeType, offset: int) -> set[str]:
    """Returns the ways in which the block that handles an error can end, from this instruction on.

    RERAISE ends a `finally` block or an `__exit__`, RAISE_VARARGS is a `raise`, and POP_EXCEPT ends
    an `except` block that forgets the error. It follows every jump in the bytecode, since the source
    file may have been edited.
    """
    code = list(dis.get_instructions(function))
    index = {instruction.offset: i for i, instruction in enumerate(code)}
    current = max(i for start, i in index.items() if start <= offset)
    if code[current].opname == "WITH_EXCEPT_START":
        return {"RERAISE"}
    ends, visited, paths = set(), set(), [current]
    while paths:
        at = paths.pop()
        if at in visited or at == len(code):
            continue
        visited.add(at)
        name = code[at].opname
        if name in BLOCK_ENDS:
            ends.add(name)
            continue
        if code[at].opcode in dis.hasjrel + dis.hasjabs and not name.startswith("SETUP_"):
            paths.append(index[code[at].argval])
        if not name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_")):
            paths.append(at + 1)
    return ends


def is_propagating(error: BaseException) -> bool:
    """Whether a `finally` block or an `__exit__` runs for this error. False on Python 3.8."""
    frame = frames_of(error)[0][0]
    ends = ends_of_block(frame.f_code, frame.f_lasti)
    return "RERAISE" in ends and "POP_EXCEPT" not in ends


def report_handling(error: BaseException) -> None:
    propagating = False
    with ignoring_errors:
        propagating = is_propagating(error)
    send(handling=describe_error(error), propagating=propagating)
