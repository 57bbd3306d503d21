"""Compiles a job's script without running it, and without importing anything of the user's."""

from __future__ import annotations

import json
import os
import sys
import traceback
import warnings
from importlib.machinery import PathFinder

CHANNEL = 3


def module_file(name: str) -> str | None:
    """What `python -m` would run. importlib.util.find_spec would import its packages."""
    folders = [os.getcwd(), *sys.path]
    for part in [*name.split("."), "__main__"]:
        spec = PathFinder.find_spec(part, folders)
        if spec is None or spec.submodule_search_locations is None:
            return spec.origin if spec else None
        folders = list(spec.submodule_search_locations)
    return None


def syntax_error(path: str | None) -> str | None:
    # Reading a pipe would take the script from the ranks. Python also runs folders.
    if path is None or not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        source = file.read()
    if b"\0" in source:  # a zip archive or a compiled file
        return None
    warnings.simplefilter("ignore")
    try:
        compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        return "".join(traceback.format_exception_only(type(error), error)).rstrip()
    return None


def main() -> None:
    module = os.environ.get("GPULAUNCH_COMPILE_MODULE")
    path = module_file(module) if module else os.environ["GPULAUNCH_COMPILE_FILE"]
    answer = {"compile": {"path": path, "error": syntax_error(path)}}
    os.write(CHANNEL, json.dumps(answer).encode() + b"\n")


main()
