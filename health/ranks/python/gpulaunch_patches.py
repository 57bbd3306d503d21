"""Wraps functions of torch and pdb. It imports neither: PATCHES hands it each imported module.

The functions named on_* are hooks for `wrap`. In one that has a `yield`, the real call runs there.
"""

from __future__ import annotations

import _socket
import functools
import inspect
import os
import sys
import weakref
from datetime import timedelta
from typing import Any, Iterator

import gpulaunch_beats as beats
import gpulaunch_groups as groups
import gpulaunch_process as process
from gpulaunch_groups import Groups, counters, transfers
from gpulaunch_process import Call, get_ident, wrap
from gpulaunch_report import clean, ignoring_errors, send

TIMEOUT = timedelta(seconds=float(process.TIMEOUT))  # --nccl-timeout, or zero
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

Hook = Iterator[None]
transferring: set[int] = set()  # the threads inside a send or a receive
hosting_for_group: set[int] = set()  # the threads that are making the store of a process group
wrapped_exit: object = None
told_of_async_barrier = 0  # the pid of the process that has


# Timeouts


def raise_timeout(position: int, call: Call, also_default: bool = False) -> None:
    """Raises the call's timeout to ours. A longer one stays, and is reported."""
    if not TIMEOUT:
        return
    timeout = call.get(position, "timeout")
    # If torch was imported before the hook, patch_constants came too late for its defaults.
    has_default = also_default and "timeout" in inspect.signature(call.function).parameters
    is_given = timeout or position < len(call.args)
    if not (is_given or has_default) or not isinstance(timeout, (timedelta, type(None))):
        return
    if timeout and timeout > TIMEOUT:
        send(longer_timeout=timeout.total_seconds())
    else:
        timeout = TIMEOUT
    call.set(position, "timeout", timeout)
    for options in (*call.args, *call.kwargs.values()):
        if type(options).__name__ == "Options" and hasattr(options, "_timeout"):
            options._timeout = timeout  # torch does this too, but with a warning


def patch_constants(module: Any) -> None:
    """Other modules of torch copy these constants as they are imported."""
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        if TIMEOUT and getattr(module, name, None):
            setattr(module, name, TIMEOUT)
    # torchrun set this under its old name up to torch 2.1; later releases warn of that name.
    if not hasattr(module, "default_pg_nccl_timeout") and process.is_active():
        os.environ.setdefault(
            "NCCL_ASYNC_ERROR_HANDLING", os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        )


# Errors that no excepthook sees


def exit_status(code: object) -> int:
    if isinstance(code, int):
        return code & 255
    return 0 if code is None else 1


def on_sys_exit(call: Call) -> None:
    """Hydra, mp.spawn and others catch an exception and call sys.exit."""
    code, error = call.get(0), sys.exc_info()[1]
    beats.Beats.exit_code = exit_status(code)
    if code and isinstance(error, Exception):
        process.call("errors.report_provisional", error, True)


def wrap_exit() -> None:
    global wrapped_exit
    if sys.exit is not wrapped_exit:
        wrap(sys, "exit", on_sys_exit)
        wrapped_exit = sys.exit


def finish_forked_child() -> None:
    if isinstance(error := sys.exc_info()[1], Exception):
        process.call("errors.report_provisional", error)
        beats.Beats.exit_code = 1
    beats.on_exit()


def on_wait_for_peers(call: Call) -> Hook:
    """After an error the call may wait for ever, and then Python never prints the error."""
    error = sys.exc_info()[1]
    if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
        process.call("errors.report_handling", error)
        yield
        if call.has_returned:
            send(propagating=False, handling=False)
        else:
            send(propagating=False)


def on_destroy(call: Call) -> Hook:
    """In a `finally`, the peers fail at once, long before this rank's own error is printed."""
    group, error = call.get(0, "group"), sys.exc_info()[1]
    if group is None or group is Groups.c10d.GroupMember.WORLD:
        if isinstance(error, SystemExit):
            send(left=True, counters=counters(), exit_code=exit_status(error.code or 0))
        else:
            if error:
                process.call("errors.report_provisional", error)
            send(left=True, counters=counters())
    return on_wait_for_peers(call)


# Forming process groups


def describe_group(call: Call) -> dict[str, object]:
    """Returns the store's address, the rank and the world size of a call of init_process_group."""
    url, _, query = (call.get(1, "init_method") or "env://").partition("?")
    in_url = dict(pair.split("=", 1) for pair in query.split("&") if "=" in pair)
    if url == "env://":
        url = f"tcp://{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    host, _, port = url[len("tcp://") :].rpartition(":")
    group: dict[str, object] = {}
    if call.get(5, "store") is None and url.startswith("tcp://") and port.isdecimal():
        group = {"host": clean(host), "port": int(port)}
    for position, name in (4, "rank"), (3, "world_size"):
        with ignoring_errors:
            value = call.get(position, name, -1)
            if value == -1:
                value = in_url.get(name) or os.environ[name.upper()]
            group[name] = int(value)
    return group


def forming(name: str, backend: object, ranks: list[int] | None) -> Hook:
    """Counts a call that all ranks must make, and shows it in the heartbeats until it returns."""
    count = Groups.forming["call"] + 1
    group = {"name": name, "backend": clean(str(backend)), "ranks": ranks and groups.as_runs(ranks)}
    Groups.forming = {"call": count, "group": group}
    yield
    Groups.forming = {"call": count}


def on_new_group(call: Call) -> Hook:
    raise_timeout(1, call, also_default=True)
    # With this argument only the members call it, so their counts would differ from the others'.
    if call.get(4, "use_local_synchronization"):
        return
    ranks = call.get(0, "ranks")
    if hasattr(ranks, "__len__"):
        ranks = list(map(int, ranks))
    elif ranks is not None:
        ranks = []  # they are unknown, since an iterator can be read only once
    yield from forming("new_group", call.get(2, "backend"), ranks)


def turn_on_recorder() -> None:
    """This size is the default from torch 2.11 on. We cannot read the flight recorder of 2.4."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if (2, 5) <= Groups.release < (2, 11) and old not in os.environ and new not in os.environ:
        os.environ[old if Groups.release < (2, 8) else new] = "2000"


def on_init(call: Call) -> Hook:
    process.await_check()
    raise_timeout(2, call, also_default=True)
    if not process.is_active():
        process.activate("child", -1)
        # A forked child of multiprocessing ends without atexit.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, finish_forked_child, exitpriority=-1000)
    process.mark_children()  # the script may have set LOCAL_RANK
    send(group=describe_group(call))
    beats.start(beats.beat)
    beats.Beats.trainer = get_ident()
    wrap_exit()
    backend = call.get(0, "backend")
    if backend != "gloo":
        turn_on_recorder()
    if call.get(3, "world_size") == 1:  # the other ranks need not make such a call
        yield
    else:
        yield from forming("init_process_group", backend, None)
    # With the counters, the back end is known however soon the rank fails.
    beats.send_with_counters(joined=True, forming=Groups.forming)


# Corrections to torch's counters of collectives


def or_world(group: Any) -> Any:
    return group or Groups.c10d.GroupMember.WORLD


def correct_counter(group: Any, kind: str, collectives: int) -> Hook:
    """Makes a call count as so many collectives on this kind of back end."""
    backends = groups.backends_named(group, kind)

    def count() -> Any:
        return sum(backend._get_sequence_number_for_group() for backend in backends)

    expected = count() + collectives
    yield
    surplus = groups.surplus[kind]
    surplus[group] = surplus.get(group, 0) + count() - expected


def on_barrier(call: Call) -> Hook:
    """By the counters alone, an asynchronous barrier looks like another collective that has met a
    peer's barrier. The launcher would end the job for that, so it is told first."""
    global told_of_async_barrier
    if call.get(1, "async_op") and told_of_async_barrier != os.getpid():
        told_of_async_barrier = os.getpid()
        send(async_barrier=True)
    return on_wait_for_peers(call)


def on_monitored_barrier(call: Call) -> Hook:
    """gloo counts the barrier's sends and receives, of which rank 0 makes more than the others."""
    return correct_counter(or_world(call.get(0, "group")), "gloo", 1)


def on_batch(call: Call) -> Hook:
    """Up to 2.5 a batch of sends and receives counts as a collective, in 2.3 also a single one."""
    return correct_counter(or_world(call.get(0, "p2p_op_list")[0].group), "nccl", 0)


def on_transfer(peer_argument: str, call: Call) -> Hook:
    """Counts a send, whose peer is "dst", or a receive. NCCL's counter leaves them out."""
    thread = get_ident()
    if thread in transferring:  # send() calls isend() in newer releases
        return
    peer, group = call.get(1, peer_argument), call.get(2, "group")
    in_group = call.get(4, "group_" + peer_argument)
    if peer is None and in_group is not None:
        peer = Groups.c10d.get_global_rank(group, in_group) if group else in_group
    own = Groups.c10d.get_rank()
    pair = f"{own}>{peer}" if peer_argument == "dst" else f"{peer}>{own}"
    groups.point_to_point[pair] += 1
    group = or_world(group)
    transfers[group] = transfers.get(group, 0) + 1
    transferring.add(thread)
    try:
        if Groups.release < (2, 4):
            yield from correct_counter(group, "nccl", 0)
        else:
            yield
    finally:
        transferring.discard(thread)


def patch_c10d(module: Any) -> None:
    Groups.c10d = module
    with ignoring_errors:
        Groups.release = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    wrap(module, "init_process_group", on_init)
    wrap(module, "new_group", on_new_group)
    wrap(module, "destroy_process_group", on_destroy)
    wrap(module, "barrier", on_barrier)
    wrap(module, "monitored_barrier", on_wait_for_peers)
    wrap(module, "monitored_barrier", on_monitored_barrier)
    for name, peer in ("send", "dst"), ("isend", "dst"), ("recv", "src"), ("irecv", "src"):
        wrap(module, name, functools.partial(on_transfer, peer))
    if Groups.release < (2, 6):
        wrap(module, "batch_isend_irecv", on_batch)
    if TIMEOUT:
        for name, position in ("split_group", 2), ("set_timeout", 0), ("_set_pg_timeout", 0):
            wrap(module, name, functools.partial(raise_timeout, position))


# Stores
#
# Each port of the job must have exactly one host of a TCPStore. The launcher hosts the store at its
# own port. At any other port rank 0 hosts one for the process group, as under plain Python. A script
# may host one at either port too, as it can under torchrun. Of the script's store and ours, the one
# that comes second connects to the first.


def uses_our_store() -> bool:
    is_ours = os.environ.get("TORCHELASTIC_ERROR_FILE") == process.ERROR_FILE  # not a torchrun's
    return is_ours and os.environ.get(AGENT_STORE) == "True"


def on_group_store(call: Call) -> Hook:
    if uses_our_store() and str(call.get(1, "port")) != process.JOB_PORT:
        os.environ[AGENT_STORE] = "False"
        hosting_for_group.add(get_ident())
        yield
        hosting_for_group.discard(get_ident())
        os.environ[AGENT_STORE] = "True"


def claim(store: object, name: str) -> _socket.socket | None:
    """Holds this name among the job's processes on this node, for as long as the store lives."""
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    weakref.finalize(store, link.close)
    try:
        link.bind(f"\0{process.ADDRESS} {name}")
    except OSError:
        link.close()
        return None
    return link


def has_other_host(store: object, port: int) -> bool:
    """If the port has none, this store is known as its host from now on."""
    is_for_group = get_ident() in hosting_for_group
    if not (is_for_group or uses_our_store()):
        return False
    if str(port) == process.JOB_PORT:
        return os.environ.get("GROUP_RANK") == "0"
    # Two of one kind must not be mixed. torch lets them share the port, or fails, as it always does.
    first_of_kind = claim(store, f"{port} {'group' if is_for_group else 'script'}")
    if not first_of_kind or claim(store, str(port)):
        return False
    first_of_kind.close()
    return True


def on_store(call: Call) -> Hook:
    store, port = call.get(0), call.get(2, "port")
    if not call.get(4, "is_master"):
        return
    if port and has_other_host(store, port):
        call.set(4, "is_master", False)
    yield
    if call.has_returned and not port:  # the kernel has chosen the port
        has_other_host(store, store.port)


def patch_rendezvous(module: Any) -> None:
    wrap(module, "_create_c10d_store", on_group_store)
    wrap(module.TCPStore, "__init__", on_store)


# The hook's thread, CUDA and debuggers


def patch_torch(module: object) -> None:
    """The thread starts no earlier, since unshare(CLONE_NEWUSER) fails in a process with threads."""
    if process.is_active():
        beats.start(beats.beat)


def on_cuda() -> None:
    """torch calls this as it initializes CUDA, before it makes a context."""
    process.await_check()
    send(cuda=True)


def patch_cuda(module: Any) -> None:
    module._lazy_call(on_cuda)


def on_worker(call: Call) -> None:
    parent = sys.modules["multiprocessing"].parent_process()
    if os.environ[process.PARENT].startswith(f"{parent.pid} "):
        process.introduce("worker", -1)
        beats.start(beats.answer_for_worker)


def patch_worker(module: object) -> None:
    wrap(module, "_worker_loop", on_worker)


def on_pdb(call: Call) -> Hook:
    debugger = call.get(0)
    if debugger.stdin is sys.stdin or debugger.use_rawinput:
        send(debugging=True, prompt={"keyboard": os.isatty(0)})
    else:  # a remote debugger needs no keyboard
        send(debugging=True)
    yield
    send(debugging=False)


def patch_pdb(module: Any) -> None:
    wrap(module.Pdb, "interaction", on_pdb)


def patch_pydevd(module: object) -> None:
    send(debugger=True)
