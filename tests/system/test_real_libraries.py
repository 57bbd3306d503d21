"""The real NCCL, CUDA runtime and CUDA wheel of torch, as far as they go without a driver."""

import ctypes
import json
import os
import shutil

import pytest
from lab import FAKES, REAL_CUDART, REAL_NCCL, ROOT, TORCH_PYTHON


def has_driver():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


needs_no_driver = pytest.mark.skipif(
    has_driver(), reason="this machine has a driver; see tests/gpu/run"
)

LOADED = """
    import torch
    files = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
    note("loaded", {name: [f for f in files if f"/lib{name}.so" in f] for name in ("nccl", "cudart")})
"""


@pytest.mark.parametrize("rival", ["none", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH"])
def test_the_search_finds_what_torch_really_loads(lab, rival):
    folder = lab.path / "other/nvidia/nccl/lib"
    folder.mkdir(parents=True)
    other = shutil.copy(REAL_NCCL, folder)
    values = {
        "LD_LIBRARY_PATH": folder,
        "LD_PRELOAD": other,
        "PYTHONPATH": f"{lab.path}/other:{lab.env['PYTHONPATH']}",
    }
    env = {rival: values.get(rival)}
    lab.spawn(TORCH_PYTHON, lab.script(LOADED), env=env).ends(0)
    search = ROOT / "health/python/find_libraries.py"
    found = json.loads(
        lab.spawn("sh", "-c", '"$@" 3>&1', "sh", TORCH_PYTHON, search, env=env).ends(0).out
    )
    loaded = lab.read("loaded")
    if rival == "LD_PRELOAD":  # torch then loads both, and the preloaded one's symbols win
        loaded["nccl"].remove(str(REAL_NCCL.resolve()))
    assert {name: [os.path.realpath(found["libraries"][name])] for name in loaded} == loaded
    shutil.rmtree(folder)


@needs_no_driver
def test_the_probe_opens_torchs_own_libraries(lab, node):
    env = {"LD_LIBRARY_PATH": FAKES / "nvml-only"}
    job = lab.launch(
        "--gpus", "0,1", "--verbose", "--python", TORCH_PYTHON, lab.script("pass"), env=env
    ).ends(125)
    assert f"NCCL '{REAL_NCCL}' and CUDA runtime '{REAL_CUDART}'" in job.err
    assert "(stage device): cudaGetDeviceCount: CUDA driver version is insufficient" in job.err


@needs_no_driver
def test_the_real_nccl_takes_our_id_and_speaks_for_itself(lab, node):
    libraries = ("--nccl-lib", REAL_NCCL, "--cudart-lib", FAKES / "libcudart.so.13")
    job = lab.launch(
        "--gpus",
        "0,1",
        *libraries,
        "--no-python",
        "true",
        env={"LD_LIBRARY_PATH": FAKES / "nvml-only"},
    ).ends(125)
    assert (
        "(stage init): ncclCommInitRank: unhandled cuda error" in job.err
        and "NCCL says: " in job.err
    )
    env = {"LD_LIBRARY_PATH": FAKES / "nvml-only", "NCCL_SOCKET_IFNAME": "eth99"}
    job = lab.launch("--gpus", "0,1", *libraries, "--no-python", "true", env=env).ends(125)
    assert "ncclGetUniqueId" in job.err and "no socket interface found" in job.err
