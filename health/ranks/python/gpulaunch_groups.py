"""Reads what torch knows of this rank's process groups: their counters, and the flight recorder."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import zlib
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

MOST_RECORDED = 64
MOST_RUNS = 32

ignoring_errors = contextlib.suppress(Exception)


class Groups:
    c10d: Any = None
    release: tuple[int, ...] = (99,)  # of torch
    # The number of the last "call" that forms a group, and its "group" until that call returns.
    forming: dict[str, Any] = {"call": 0}  # noqa: RUF012
    keys: dict[Any, str] = {}  # noqa: RUF012 (a cache for all_groups)
    launched: dict[str, int] = {}  # noqa: RUF012 (all calls by key, at the last heartbeat)
    timeout = 0.0  # the shortest of the NCCL groups that were used last


# The sends and receives so far: by "SOURCE>DESTINATION", and by group.
point_to_point: Counter[str] = Counter()
transfers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
# By back end and group: what torch's counter has counted besides collectives.
surplus: dict[str, Any] = {"nccl": WeakKeyDictionary(), "gloo": WeakKeyDictionary()}


def all_groups() -> list[tuple[Any, str]]:
    """Returns each group with a key that is the same on all its members.

    The key has a checksum of the members, because some releases give sibling groups one name.
    """
    world = getattr(Groups.c10d, "_world", None)
    names = world.pg_names if world else getattr(Groups.c10d, "_pg_names", {})
    members = world.pg_group_ranks if world else getattr(Groups.c10d, "_pg_group_ranks", {})
    groups, keys = [], {}
    for group, name in names.copy().items():
        # Torch stores the members after the name, so a key from in between must not be kept.
        ranks = members.get(group, ())
        identity = id(group), name, len(ranks)
        key = keys[identity] = (
            Groups.keys.get(identity) or f"{name} {zlib.crc32(repr(sorted(ranks)).encode()):x}"
        )
        groups.append((group, key))
    Groups.keys = keys
    return groups


def backends_of(group: Any) -> dict[str, Any]:
    """Returns the back ends by name. One of them may serve several devices."""
    devices = getattr(group, "_device_types", None)
    found = {}
    for backend in [group._get_backend(device) for device in devices] if devices else [group]:
        name = type(backend).__name__
        with ignoring_errors:
            name = backend.name() or name
        if "NCCL" in type(backend).__name__ and "nccl" not in name:
            name = "nccl"
        found[name] = backend
    return found


def backends_named(group: Any, kind: str) -> list[Any]:
    return [backend for name, backend in backends_of(group).items() if kind in name]


def counters() -> dict[str, Any]:
    """Returns the number of collectives launched in each group. It is empty with no group."""
    counts: dict[str, Any] = {}
    for group, key in all_groups():
        with ignoring_errors:
            shared = not hasattr(group, "size") or group.size() > 1
            for name, backend in backends_of(group).items():
                try:
                    count = backend._get_sequence_number_for_group()
                except Exception:
                    if name != "fake":
                        counts["uncounted"] = name
                    continue
                for kind, by_group in surplus.items():
                    if kind in name:
                        count -= by_group.get(group, 0)
                counts["collectives"] = counts.get("collectives", 0) + count
                if shared:
                    counts.setdefault("nccl" if "nccl" in name else "blocking", {})[key] = count
    if counts and point_to_point:
        counts["pairs"] = dict(point_to_point)
        counts["collectives"] = counts.get("collectives", 0) + sum(counts["pairs"].values())
    return counts


def watchdog(counts: dict[str, int]) -> dict[str, object]:
    """Returns the "timeout" of the NCCL groups that were used last, and the "error" that torch's
    watchdog has found in any group. Torch shows that error only from 2.7 on."""
    launched, timeouts, errors = {}, [], []
    for group, key in all_groups():
        with ignoring_errors:
            launched[key] = counts[key] + transfers.get(group, 0)
            for backend in backends_named(group, "nccl"):
                if launched[key] != Groups.launched.get(key, 0):
                    timeouts.append(backend.options._timeout.total_seconds())
                errors.append(backend.get_error().name)
    Groups.launched, Groups.timeout = launched, min(timeouts, default=Groups.timeout)
    error = max(errors, key=lambda name: (name == "TIMEOUT", name != "SUCCESS"), default=None)
    return {"timeout": Groups.timeout, "error": error}


def as_runs(ranks: list[int]) -> list[list[int]]:
    """[first, last, step] for each run, since a list of thousands would be in every heartbeat."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][0] == runs[-1][1]:
            runs[-1][1:] = rank, rank - runs[-1][0]
        elif runs and rank == runs[-1][1] + runs[-1][2]:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank, 1])
    return runs if len(runs) <= MOST_RUNS else []


def dumps() -> list[bytes]:
    """Returns the flight recorder's JSON. This can crash a rank, so only one that is ending is asked."""
    native = sys.modules["torch._C._distributed_c10d"]
    names = {name for group, _ in all_groups() for name in backends_of(group)}
    found = []
    # Which of these functions exist depends on the release.
    for name in names:
        backend = [] if name == "gloo" else [name]
        with ignoring_errors:
            found.append(native._dump_fr_trace_json(True, False, *backend))
    if any("nccl" in name for name in names):
        with ignoring_errors:
            found.append(native._dump_nccl_trace_json(True, False))
    return found


def recorder_entries() -> list[dict[str, Any]]:
    """Oldest first. The parts of a batch or of an uneven collective stay "scheduled" for ever, and
    only a later entry for all of them completes. So "pending" says that no later one has."""
    entries = [entry for dump in dumps() for entry in json.loads(dump).get("entries", [])]
    completed = set()
    for entry in reversed(entries):
        entry["backend"], _, entry["kind"] = entry["profiling_name"].partition(":")
        group = entry["backend"], entry["process_group"][0]
        if entry["state"] == "completed":
            completed.add(group)
        entry["pending"] = group not in completed
    return entries


def recorded() -> dict[str, object]:
    """Returns the last collectives, by which the launcher finds ranks that made different calls."""
    keys = {key.rpartition(" ")[0]: key for _, key in all_groups()}
    entries = recorder_entries()
    calls = [
        entry
        for entry in entries
        if not entry.get("is_p2p") and (entry["input_sizes"] or "coalesced" not in entry["kind"])
    ]
    done = [entry for entry in calls if not entry["pending"]]
    pending = [entry for entry in calls if entry["pending"]]
    collectives = {}
    for entry in done[-MOST_RECORDED // 4 :] + pending[:MOST_RECORDED]:
        number = entry["collective_seq_id"]
        collectives[f"{entry['backend']} {keys.get(entry['process_group'][0])} {number}"] = {
            "number": number,
            "kind": entry["kind"] or entry["backend"],
            "sizes": str(entry["input_sizes"])[1:-1][:100],
            "elements": sum(map(math.prod, entry["input_sizes"])),
            "dtype": "".join(entry["input_dtypes"][:1]),
        }
    found: dict[str, object] = {"collectives": collectives}
    if on_nccl := [entry for entry in entries if "nccl" in entry["backend"]]:
        found["pending"] = any(entry["pending"] for entry in on_nccl)
    return found
