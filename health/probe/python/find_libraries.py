"""Says which NCCL, CUDA runtime and cuBLAS this interpreter's torch will load, without importing it.

The dynamic loader is asked, since only it knows how RPATH, LD_PRELOAD and LD_LIBRARY_PATH combine.
The answer is one JSON line on descriptor 3.
"""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import re
import subprocess
import sys


def read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def trace(library: str) -> dict[str, str]:
    """Maps the name of all that loading `library` brings in to its path, or to "" if not found."""
    if not os.path.exists(library):
        return {}
    env = dict(os.environ, LD_TRACE_LOADED_OBJECTS="1")
    # LD_PRELOAD cannot hold a space or a colon, so run in such a folder and use a relative path.
    folder, name = os.path.split(library)
    awkward = re.search(r"[\s:]", library)
    env["LD_PRELOAD"] = f"{env.get('LD_PRELOAD', '')} {'./' + name if awkward else library}"
    cwd = folder if awkward else None
    listing = subprocess.run(
        [sys.executable, "-c", ""], env=env, cwd=cwd, stdout=subprocess.PIPE, check=False
    )
    found: dict[str, str] = {}
    for line in os.fsdecode(listing.stdout).splitlines():
        wanted, _, path = re.sub(r" \(0x\w+\)$", "", line.strip()).partition(" => ")
        # The loader follows a link before the ".." of $ORIGIN/../.., so that is not folded as text.
        folder, name = os.path.split(os.path.join(cwd or "", path or wanted))
        path = "" if path == "not found" else os.path.join(os.path.realpath(folder), name)
        found.setdefault(os.path.basename(wanted), path)
    return found


def pick(loaded: dict[str, str], stem: str) -> str | None:
    """None if no such library is needed. Some wheels put a hash in the name."""
    return next((path for name, path in loaded.items() if re.match(stem + r"[-.]", name)), None)


def from_wheels(folder: str, stem: str, cuda: str) -> str:
    """Finds a library as torch's own preloading does: in the first wheel on sys.path."""
    for root in sys.path:
        for place in (f"nvidia/{folder}", f"nvidia/cu{cuda.split('.')[0]}", folder):
            for path in glob.glob(f"{glob.escape(root)}/{place}/lib/{stem}.so.*[0-9]"):
                return path
    return ""


def wanted_nccl(torch: str) -> str:
    """The requirement in torch's own metadata, such as nvidia-nccl-cu13==2.28.9."""
    for metadata in glob.glob(f"{glob.escape(torch)}-*.dist-info/METADATA"):
        found = re.search(
            r"^Requires-Dist: (nvidia-nccl-\w+) ?\(?==([\d.]*\d)", read(metadata), re.MULTILINE
        )
        if found:
            return f"{found[1]}=={found[2]}"
    return ""


def describe(torch: str) -> dict[str, object]:
    versions = dict(
        re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", read(f"{torch}/version.py"), re.MULTILINE)
    )
    cuda = versions.get("cuda", "")
    loaded = trace(f"{torch}/lib/libtorch_cuda.so") if cuda else {}
    first = trace(f"{torch}/lib/libtorch_global_deps.so") if cuda else {}

    def find(folder: str, stem: str) -> str | None:
        path = pick(first, stem) or pick(loaded, stem)
        return from_wheels(folder, stem, cuda) if path == "" else path

    nccl = find("nccl", "libnccl")
    # New releases load NVIDIA's wheels by hand, which comes before RPATH but after LD_PRELOAD.
    preloads = re.search(r"_preload_cuda_deps\((required=False)?\)", read(f"{torch}/__init__.py"))
    forced = "libnccl" in os.environ.get("LD_PRELOAD", "") or pick(first, "libnccl")
    if nccl and preloads and not forced:
        nccl = from_wheels("nccl", "libnccl", cuda) or nccl
    return {
        "torch": torch,
        "torch_version": versions.get("__version__", ""),
        "cuda_version": cuda,
        "nccl": nccl or "",
        "nccl_wanted": wanted_nccl(torch),
        "nccl_built_in": bool(cuda) and nccl is None,
        "cudart": find("cuda_runtime", "libcudart") or "",
        "cublas": find("cublas", "libcublas") or "",
    }


def main() -> None:
    spec = importlib.util.find_spec("torch")
    answer = describe(os.path.dirname(spec.origin)) if spec and spec.origin else {}
    answer.update(python=sys.executable, python_version=sys.version.split()[0])
    text = json.dumps({"libraries": answer}, ensure_ascii=False)
    os.write(3, text.encode(errors="replace") + b"\n")


if __name__ == "__main__":
    main()
