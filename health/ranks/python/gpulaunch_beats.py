"""The hook's thread. It sends heartbeats, and answers the launcher's questions.

Stacks come from a thread and not from a signal handler, because a signal makes system calls fail
with EINTR, and native code does not always retry them.
"""

from __future__ import annotations

import _socket
import itertools
import os
import re
import signal
import sys
import threading
import time
import warnings
from typing import Any, Callable, Iterator

import gpulaunch_groups as groups
import gpulaunch_process as process
import gpulaunch_steps as steps
from gpulaunch_looks import Looks, describe_place, shared_counts
from gpulaunch_report import (
    Place,
    clean,
    describe_stack,
    ignoring_errors,
    on_socket,
    send,
    thread_stacks,
)

FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"
POLLIN = 1

marker: set[bool] = set()


class Beats:
    pid = 0  # of the process that has the thread
    trainer = 0  # the thread that formed the first group, or else the one that imported torch
    finished = has_marked = False
    exit_code: int | None = None  # of the last call of sys.exit
    inside_torch = process.allocate_lock()  # the thread holds it while it calls torch


def start(work: Callable[[], None]) -> None:
    if Beats.pid != os.getpid():
        Beats.pid, Beats.trainer = os.getpid(), process.get_ident()
        Beats.inside_torch = process.allocate_lock()  # after a fork, it may be held
        allow_py_spy()
        # The thread runs list(calls), which makes each of these calls from C.
        calls = itertools.chain(calls_to_stop_tracing(), map(run, [work]))
        process.start_new_thread(list, (calls,))


def calls_to_stop_tracing() -> Iterator[object]:
    """Returns an iterator that calls PyThreadState_EnterTracing(PyThreadState_Get()).

    Profilers and tracers then get no more events from the thread that iterates. From Python 3.12 on,
    cProfile keeps the calls of all threads on one stack. A Python function cannot do this job:
    cProfile would see it begin and never end, which would shift the script's times.
    """
    try:
        ctypes = sys.modules["ctypes"]
        get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
        prototype = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
        enter = prototype(("PyThreadState_EnterTracing", ctypes.pythonapi))
    except Exception:  # before Python 3.11
        return iter(())
    return map(enter, itertools.starmap(get_state, [()]))


def run(work: Callable[[], None]) -> None:
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()
    except EOFError:
        pass
    except BaseException as error:
        send(beat=None, failure=clean(repr(error)))  # or the rank would seem frozen


def allow_py_spy() -> None:
    """Under Yama, a process names whose descendants may read its memory. A fork forgets that."""
    with ignoring_errors:
        # The first field of the credentials is the pid.
        launcher = on_socket("getsockopt", _socket.SOL_SOCKET, _socket.SO_PEERCRED)
        ctypes = sys.modules["ctypes"]
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(launcher), 0, 0, 0)  # PR_SET_PTRACER


def before_fork() -> None:
    """From Python 3.12 on, fork warns of other threads. It must not warn of ours alone."""
    with ignoring_errors:
        filters: Any = warnings.filters
        filters[:] = [
            entry for entry in filters if getattr(entry[1], "pattern", "") != FORK_WARNING
        ]
        if Beats.pid == os.getpid() and len(os.listdir("/proc/self/task")) == 2:
            warnings.filterwarnings("ignore", FORK_WARNING, DeprecationWarning)


def receive(seconds: float | None) -> bytes:
    """Returns b"" if nothing comes in that time. A socket's own timeout is too coarse for a look."""
    if not process.is_connected():
        send()  # it connects again
    if not process.is_connected():
        raise EOFError
    waiting = process.poll()
    waiting.register(process.Process.fd, POLLIN)
    # The script may have closed the descriptor meanwhile.
    if not waiting.poll(seconds and max(0, 1000 * seconds)) or not process.is_connected():
        return b""
    try:
        received: bytes = on_socket("recv", 4096, _socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b""
    if not received:
        raise EOFError
    return received


def next_question(seconds: float, looks: Looks, is_compared: bool) -> bytes:
    """Returns b"" if none comes in that time, in which it takes the looks that are due."""
    until = time.monotonic() + seconds
    if not is_compared:
        looks.skip_missed()
    while time.monotonic() < until and not Beats.finished:
        received = receive(min(until, looks.due if is_compared else until) - time.monotonic())
        if is_compared and time.monotonic() >= looks.due:
            look(looks)
        for shift in re.findall(rb'"clock": ?([^}]+)}', received):
            looks.set_clock(float(shift))
        if b"ask" in received:
            return received
    return b""


def look(looks: Looks) -> None:
    with ignoring_errors:
        stack = training_stack()  # first, since torch gives the GIL back for each counter
        with Beats.inside_torch:
            counts = [] if Beats.finished else shared_counts(groups.counters())
        if counts:
            looks.take(sum(counts), describe_place(stack))
            return
    looks.skip_missed()


def main_thread_has_run() -> bool:
    """Tells whether it has run Python code since the last call, or stays in one native call, as it
    does while it waits for a GPU. To query the stream instead would call CUDA inside the user's rank.

    Python runs a pending call in the main thread, between two instructions. Ours is the C function
    PySet_Clear, so `marker` is empty again once the main thread has run any Python code.
    """
    if marker or Beats.trainer != threading.main_thread().ident:
        return False
    has_run, Beats.has_marked = Beats.has_marked, True
    marker.add(True)
    with ignoring_errors:
        ctypes = sys.modules["ctypes"]
        api = ctypes.pythonapi
        api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(marker))
    return has_run


def training_stack() -> list[Place]:
    """On a GPU the backward pass runs in a native thread, while its caller waits."""
    own = thread_stacks(Beats.trainer).get(Beats.trainer, [])
    if not own or "/torch/autograd/" not in own[-1][0]:
        return own
    found = thread_stacks()
    threads = threading.enumerate()
    started = {thread.ident for thread in threads if type(thread).__name__ != "_DummyThread"}
    native = found.keys() - started - {process.get_ident(), Beats.trainer}
    return own + found[native.pop()] if len(native) == 1 else own


def describe_threads() -> dict[str, object]:
    found = thread_stacks()
    main = threading.main_thread()
    own = training_stack() or found.get(main.ident or 0)
    if not own:
        return {}
    report: dict[str, object] = {"stack": describe_stack(own)}
    file, _, function = own[0]
    if file == threading.__file__ and function == "_shutdown":  # Python waits for other threads
        report["leaving"] = True
        process.call("errors.report_uncaught")  # the script may have its own excepthook
        for thread in threading.enumerate():
            if thread is not main and not thread.daemon and thread.ident in found:
                report["awaits"] = f"its thread {clean(thread.name)}"
                report["awaited_stack"] = describe_stack(found[thread.ident])
                break
    return report


def beat() -> None:
    last, question, worked = None, b"", time.process_time()
    interval, runs_python = float(process.INTERVAL), False
    launched_at, looks = 0.0, Looks()
    steps.start_timing_gc()
    while True:
        with Beats.inside_torch:
            if Beats.finished:
                return
            counts = groups.counters()
            watchdog = groups.watchdog(counts.get("nccl", {}))
        if "nccl" in counts and not question:  # a question may come right after a heartbeat
            runs_python = main_thread_has_run()
        # With no counter to show progress, a busy rank is spared the cost of its stack.
        busy = not counts and time.process_time() - worked > interval / 2
        worked = time.process_time()
        stalled = question or (counts == last and not busy)
        threads = [thread.native_id for thread in threading.enumerate()]
        send(
            beat=counts,
            answer=bool(question),
            watchdog=watchdog,
            runs_python=runs_python,
            threads=threads,
            forming=groups.Groups.forming,
            work=steps.report(),
            looks=looks.taken,
            **describe_threads() if stalled else {},
        )
        looks.taken.clear()
        if b"recorder" in question:
            recorded = {}
            with Beats.inside_torch, ignoring_errors:
                recorded = {} if Beats.finished else groups.recorded()
            send(recorded=recorded)
        if counts != last:
            last, launched_at = counts, time.monotonic()
        # Torch may end the rank soon after a timeout, and its error must get out before that.
        to_timeout = launched_at + groups.Groups.timeout - time.monotonic()
        is_near_timeout = "nccl" in counts and groups.Groups.timeout and abs(to_timeout) < 2
        seconds = min(interval, 0.2) if is_near_timeout else interval
        question = next_question(seconds, looks, bool(shared_counts(counts)))


def answer_for_worker() -> None:
    while True:
        if not receive(None):
            continue
        places = thread_stacks().get(Beats.trainer, [])
        names = [function for _, _, function in places]
        # Above this are the frames of the rank from which it was forked.
        own = places[names.index("_worker_loop") :] if "_worker_loop" in names else places
        send(stack=describe_stack(own))


def on_exit() -> None:
    if not process.is_active() or Beats.finished:
        return
    # Python ends a thread that wants the GIL back during finalization, which aborts inside torch.
    Beats.finished = True
    Beats.inside_torch.acquire(timeout=5)
    if hasattr(sys, "last_value"):
        process.call("errors.report_uncaught")
    work = {"work": steps.report()} if Beats.pid == os.getpid() else {}
    send_with_counters(
        exiting=True, last_exit=Beats.exit_code, forming=groups.Groups.forming, **work
    )


def send_with_counters(**message: object) -> None:
    if counts := groups.counters():
        message["beat"] = counts
    send(**message)


if sys.version_info >= (3, 12):
    os.register_at_fork(before=before_fork)
