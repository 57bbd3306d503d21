"""The part of the hook that talks to the launcher: JSON lines on a Unix socket.

The messages are those of health/ranks/rank_state.h. Nothing here imports torch: it is handed each module
once the script has imported it.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import json
import linecache
import os
import select
import signal
import socket
import sys
import time
from datetime import timedelta
from types import FrameType
from typing import Any, Callable

MOST_FRAMES = 60
MOST_TEXT = 8000


class State:
    address = ""
    rank = 0
    interval = 1.0
    timeout: timedelta | None = None
    pid = 0
    visible: str | None = None
    fd = -1
    inode = 0
    c10d: Any = None
    trainer = 0  # the thread that formed the first group
    reported: BaseException | None = None
    finished = False


inside_torch = _thread.allocate_lock()


def configure(settings: str, pid: int, visible: str | None) -> None:
    address, rank, interval, timeout = settings.split()
    State.address, State.rank, State.interval = address, int(rank), float(interval)
    State.timeout = timedelta(seconds=float(timeout)) or None
    State.pid, State.visible = pid, visible
    os.register_at_fork(after_in_child=disconnect)


def connected() -> bool:
    """The script may have closed our descriptor, and opened a file of its own in its place."""
    try:
        return State.fd >= 0 and os.fstat(State.fd).st_ino == State.inode
    except OSError:
        return False


def disconnect() -> None:
    """A forked child must not keep the connection: its end tells the launcher that we are gone."""
    if connected():
        os.close(State.fd)
    State.fd = -1


def send(**message: object) -> None:
    if os.getpid() != State.pid:
        return
    with contextlib.suppress(Exception):
        if not connected():
            with socket.socket(socket.AF_UNIX) as link:
                link.setblocking(False)
                link.connect("\0" + State.address)
                State.inode = os.fstat(link.fileno()).st_ino
                State.fd = link.detach()
        message.update(rank=State.rank, time=time.monotonic())
        if os.environ.get("CUDA_VISIBLE_DEVICES") != State.visible:
            message["visible"] = clean(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        # The first newline ends any message that a full socket cut short.
        with socket.socket(fileno=os.dup(State.fd)) as link:
            link.setblocking(False)
            link.send(f"\n{json.dumps(message)}\n".encode(), socket.MSG_NOSIGNAL)


def clean(text: str, most: int = 300) -> str:
    if len(text) > most:
        text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
    return text.encode(errors="replace").decode().replace("\0", " ")


def describe(places: list[tuple[FrameType, int | None]]) -> list[dict[str, object]]:
    """Outermost first. Of a deep stack, both ends are kept."""
    if len(places) > MOST_FRAMES:
        places = places[: MOST_FRAMES // 2] + places[-MOST_FRAMES // 2 :]
    return [
        {
            "file": clean(frame.f_code.co_filename),
            "line": line or 0,
            "function": clean(frame.f_code.co_name),
            "code": clean(linecache.getline(frame.f_code.co_filename, line or 0).strip(), 160),
        }
        for frame, line in places
    ]


def stack_of(frame: FrameType | None) -> list[dict[str, object]]:
    places: list[tuple[FrameType, int | None]] = []
    while frame:
        places.append((frame, frame.f_lineno))
        frame = frame.f_back
    return describe(places[::-1])


def describe_error(error: BaseException) -> dict[str, object]:
    places: list[tuple[FrameType, int | None]] = []
    link = error.__traceback__
    while link:
        places.append((link.tb_frame, link.tb_lineno))
        link = link.tb_next
    try:
        text = str(error)
    except Exception:
        text = "(its text cannot be shown)"
    return {
        "type": clean(type(error).__name__),
        "text": clean(text, MOST_TEXT),
        "frames": describe(places),
    }


def report_error(error: BaseException) -> dict[str, object]:
    origin = error
    for _ in range(20):
        origin = (
            origin.__cause__ or (not origin.__suppress_context__ and origin.__context__) or origin
        )
    report = describe_error(error)
    if origin is not error:
        report["origin"] = describe_error(origin)
    return report


def on_exception(error: BaseException) -> None:
    if error is not State.reported:
        State.reported = error
        send(exception=report_error(error))


def on_usage_error(message: str) -> None:
    send(usage_error=clean(str(message), 1000))


def on_exit(error: BaseException | None) -> None:
    if os.getpid() != State.pid:
        return
    # Python ends a thread that wants the GIL back during finalization, which aborts inside torch.
    State.finished = True
    inside_torch.acquire(timeout=5)
    if error:
        on_exception(error)
    send(exiting=True)


def backends_of(group: Any) -> list[Any]:
    devices = getattr(group, "_device_types", None)
    return [group._get_backend(device) for device in devices] if devices else [group]


def counters() -> dict[str, object]:
    """The collectives launched in each group. Empty with no group, or one that does not count."""
    with contextlib.suppress(Exception):
        world = getattr(State.c10d, "_world", None)
        names = world.pg_names if world else State.c10d._pg_names
        groups = {name: backends_of(group) for group, name in list(names.items())}
        counts = {
            name: sum(backend._get_sequence_number_for_group() for backend in backends)
            for name, backends in groups.items()
        }
        nccl = {
            name: counts[name]
            for name, backends in groups.items()
            if any("NCCL" in type(backend).__name__ for backend in backends)
        }
        return {"collectives": sum(counts.values()), "nccl": nccl} if counts else {}
    return {}


def beat() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    last, asked = None, False
    while True:
        with inside_torch:
            if State.finished:
                return
            counts = counters()
        # With the GIL held, as here, a running thread's frames can be read safely.
        stalled = asked or counts == last
        send(
            beat=counts,
            **({"stack": stack_of(sys._current_frames().get(State.trainer))} if stalled else {}),
        )
        last = counts
        asked = wait_for_question()


def wait_for_question() -> bool:
    poller = select.poll()
    if connected():
        poller.register(State.fd, select.POLLIN)
    if not poller.poll(State.interval * 1000) or not connected():
        return False
    if not os.read(State.fd, 4096):
        raise EOFError
    return True


def beat_until_failure() -> None:
    try:
        beat()
    except BaseException:
        send(beat=None)  # or the launcher would think that the rank is frozen


def on_init() -> None:
    """The thread starts only now: earlier, it would break unshare() and make fork() warn."""
    send(group=True)
    if not State.trainer and os.getpid() == State.pid:
        State.trainer = _thread.get_ident()
        wrap(sys, "exit", on_sys_exit)
        _thread.start_new_thread(beat_until_failure, ())


def on_sys_exit(code: object = None) -> None:
    """Hydra and others print an exception and call sys.exit, so no excepthook sees it."""
    error = sys.exc_info()[1]
    if code and isinstance(error, Exception):
        send(exception=report_error(error), provisional=True)


def on_destroy(group: object = None, *_: object, **__: object) -> None:
    """In a `finally`, the peers fail at once, long before this rank's own error is printed."""
    if group is not None and group is not State.c10d.GroupMember.WORLD:
        return
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        code = error.code or 0
        send(left=True, exit_code=code & 255 if isinstance(code, int) else 1)
    else:
        send(left=True, provisional=True, **({"exception": report_error(error)} if error else {}))


def at_least_ours(timeout: object) -> object:
    if not isinstance(timeout, timedelta) or State.timeout is None:
        return timeout
    if timeout > State.timeout:
        send(longer_timeout=timeout.total_seconds())
    return max(timeout, State.timeout)


def wrap(
    owner: object,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[[], None] = lambda: None,
    timeout_at: int = -1,
) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            if "timeout" in kwargs:
                kwargs["timeout"] = at_least_ours(kwargs["timeout"])
            elif 0 <= timeout_at < len(args):
                args = (
                    *args[:timeout_at],
                    at_least_ours(args[timeout_at]),
                    *args[timeout_at + 1 :],
                )
            if before:
                before(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            after()

    setattr(owner, name, wrapper)


def on_import(module: Any) -> None:
    if module.__name__ == "torch.cuda":
        module._lazy_call(lambda: send(cuda=True))
    elif module.__name__ == "pdb":
        wrap(
            module.Pdb,
            "interaction",
            lambda *_: send(debugging=True),
            lambda: send(debugging=False),
        )
    elif module.__name__ == "torch.distributed.constants":
        # Now, because other modules copy these as they are imported.
        for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
            if State.timeout and getattr(module, name, None):
                setattr(module, name, State.timeout)
        # torchrun set this under its old name up to torch 2.1; later releases warn of that name.
        if not hasattr(module, "default_pg_nccl_timeout"):
            os.environ.setdefault(
                "NCCL_ASYNC_ERROR_HANDLING", os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
            )
    else:
        State.c10d = module
        wrap(module, "init_process_group", lambda *_, **__: on_init(), lambda: send(joined=True), 2)
        wrap(module, "destroy_process_group", on_destroy)
        if State.timeout:
            wrap(module, "new_group", timeout_at=1)
            wrap(module, "split_group", timeout_at=2)
