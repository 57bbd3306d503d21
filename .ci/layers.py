"""Checks that includes and calls point one way: between folders, and between modules.

A module is a .c file with the .h file of the same name. Calls are read from the object files, since
a function that is declared in another module's header shows in no include.

Usage: layers.py SOURCE_FOLDER BUILD_FOLDER
"""

import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# What each folder may use, besides itself and base. Those of launcher may also use all of health
# and rendezvous.
ALLOWED = {
    "base": "",
    "rendezvous": "",
    "rendezvous/store": "rendezvous",
    "health": "",
    "health/gpus": "health",
    "health/performance": "",
    "health/ranks": "health health/performance",
    "health/probe": "health health/gpus",
    "health/checks": "health health/gpus health/probe",
    "health/leftovers": "health/gpus",
    "launcher/console": "",
    "launcher/config": "console",
    "launcher/process": "console",
    "launcher/cluster": "console config process",
    "launcher/gpus": "console config process",
    "launcher/queue": "console config process gpus",
    "launcher/records": "console process",
    "launcher/ranks": "console config process gpus records",
    "launcher/check": "console config process cluster gpus records ranks",
    "launcher/watch": "console config process cluster gpus records ranks",
    "launcher/job": "console config process cluster gpus queue records ranks check watch",
    "launcher/hosts": "console config process cluster gpus records ranks check watch job",
    "launcher/cmd": "console config process cluster gpus queue records ranks check watch job hosts",
}

Edges = set[tuple[Path, Path]]


def includes(root: Path, sources: list[Path]) -> Edges:
    return {
        (source.with_suffix(""), Path(name).with_suffix(""))
        for source in sources
        for name in re.findall(r'^#include "(.*)"', (root / source).read_text(), re.MULTILINE)
    }


def calls(build: Path, sources: list[Path]) -> Edges:
    objects = {
        str(build / "CMakeFiles" / f"{source.parts[0]}.dir" / f"{source}.o"): source.with_suffix("")
        for source in sources
        if source.suffix == ".c" and source.name != "main.c"
    }
    listing = subprocess.check_output(["nm", "-gPA", *objects], text=True)
    symbols = [line.rsplit(": ", 1) for line in listing.splitlines()]
    rows = [(objects[path], rest.split()[0], rest.split()[1]) for path, rest in symbols]
    home = {name: module for module, name, kind in rows if kind != "U"}
    return {(module, home[name]) for module, name, kind in rows if kind == "U" and name in home}


def may_use(folder: str, other: str) -> bool:
    if folder not in ALLOWED or other in (folder, "base"):
        return folder in ALLOWED
    if folder.startswith("launcher/") and not other.startswith("launcher/"):
        return other.split("/")[0] in ("health", "rendezvous")
    return other.removeprefix("launcher/") in ALLOWED[folder].split()


def problems(edges: Edges) -> list[str]:
    found = [
        f"{user} uses {used}, but {user.parent} may not use {used.parent}"
        for user, used in sorted(edges)
        if not may_use(str(user.parent), str(used.parent))
    ]
    graph = defaultdict(set)
    for user, used in sorted(edges):
        if user != used:
            graph[str(user)].add(str(used))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append("these use each other in a circle: " + " <- ".join(error.args[1]))
    return found


def main() -> None:
    root, build = map(Path, sys.argv[1:])
    tops = {folder.split("/")[0] for folder in ALLOWED}
    sources = [path.relative_to(root) for top in tops for path in (root / top).rglob("*.[ch]")]
    sys.exit("\n".join(problems(includes(root, sources) | calls(build, sources))) or None)


if __name__ == "__main__":
    main()
