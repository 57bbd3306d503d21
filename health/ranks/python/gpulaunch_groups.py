"""Reads what torch knows of this rank's process groups: their counters, and the flight recorder."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import zlib
from typing import Any

MOST_RECORDED = 64
MOST_RUNS = 32


class Groups:
    c10d: Any = None
    point_to_point: dict[str, int] = {}  # noqa: RUF012 (calls so far, by "SOURCE>DESTINATION")
    # The calls that form a group so far, and the name, back end and ranks of one that has not returned.
    forming: tuple[int, tuple[str, str, list[int] | None] | None] = (0, None)
    keys: dict[tuple[int, str], str] = {}  # noqa: RUF012


def all_groups() -> list[tuple[Any, str]]:
    """With a key that is the same on all members. Some releases give sibling groups one name."""
    world = getattr(Groups.c10d, "_world", None)
    names = world.pg_names if world else getattr(Groups.c10d, "_pg_names", {})
    members = world.pg_group_ranks if world else getattr(Groups.c10d, "_pg_group_ranks", {})
    groups = list(names.copy().items())
    Groups.keys = {
        (id(group), name): Groups.keys.get((id(group), name))
        or f"{name} {zlib.crc32(repr(sorted(members.get(group, ()))).encode()):x}"
        for group, name in groups
    }
    return [(group, Groups.keys[id(group), name]) for group, name in groups]


def backends_of(group: Any) -> dict[str, Any]:
    """By name. One back end may serve several devices."""
    devices = getattr(group, "_device_types", None)
    found = {}
    for backend in [group._get_backend(device) for device in devices] if devices else [group]:
        name = type(backend).__name__
        with contextlib.suppress(Exception):
            name = backend.name() or name
        found["nccl" if "NCCL" in type(backend).__name__ and "nccl" not in name else name] = backend
    return found


def counters() -> dict[str, Any]:
    """The collectives launched in each group. Empty with no group."""
    counts: dict[str, Any] = {}
    for group, key in all_groups():
        with contextlib.suppress(Exception):
            shared = not hasattr(group, "size") or group.size() > 1
            for name, backend in backends_of(group).items():
                try:
                    count = backend._get_sequence_number_for_group()
                except Exception:
                    if name != "fake":
                        counts["uncounted"] = name
                    continue
                counts["collectives"] = counts.get("collectives", 0) + count
                if shared:
                    counts.setdefault("nccl" if "nccl" in name else "blocking", {})[key] = count
    if counts and Groups.point_to_point:
        counts["pairs"] = Groups.point_to_point.copy()
        counts["collectives"] = counts.get("collectives", 0) + sum(counts["pairs"].values())
    return counts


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


def forming() -> dict[str, object]:
    call, inside = Groups.forming
    if not inside:
        return {"call": call}
    name, backend, ranks = inside
    group = {"name": name, "backend": backend, "ranks": ranks and as_runs(ranks)}
    return {"call": call, "group": group}


def dumps() -> list[bytes]:
    native = sys.modules["torch._C._distributed_c10d"]
    names = {name for group, _ in all_groups() for name in backends_of(group)}
    calls = [("_dump_fr_trace_json", (name,) * (name != "gloo")) for name in names]
    calls += [("_dump_nccl_trace_json", ())] * any("nccl" in name for name in names)
    found = []
    for function, backend in calls:
        with contextlib.suppress(Exception):  # which of them exist depends on the release
            found.append(getattr(native, function)(True, False, *backend))
    return found


def recorded() -> dict[str, object]:
    """The first collectives that have not completed, and the last that have, by group and number."""
    keys = {key.rpartition(" ")[0]: key for _, key in all_groups()}
    entries = [entry for dump in dumps() for entry in json.loads(dump).get("entries", [])]
    entries = [entry for entry in entries if not entry.get("is_p2p")]
    done = [entry for entry in entries if entry["state"] == "completed"]
    pending = [entry for entry in entries if entry["state"] != "completed"]
    found: dict[str, object] = {}
    for entry in done[-MOST_RECORDED // 4 :] + pending[:MOST_RECORDED]:
        backend, _, kind = entry["profiling_name"].partition(":")
        key = f"{backend} {keys.get(entry['process_group'][0])} {entry['collective_seq_id']}"
        found[key] = {
            "number": entry["collective_seq_id"],
            "kind": kind or backend,
            "sizes": str(entry["input_sizes"])[1:-1][:100],
            "elements": sum(map(math.prod, entry["input_sizes"])),
            "dtype": "".join(entry["input_dtypes"][:1]),
            "pending": entry["state"] != "completed",
        }
    return found
