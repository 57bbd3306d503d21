"""The real NCCL, CUDA runtime and CUDA wheel of torch, as far as they go without a driver."""

import ctypes
import json
import os
import shutil
import socket
import subprocess

import pytest
from checkup import check
from lab import FAKES, GPULAUNCH, REAL_NCCL, ROOT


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
    note("loaded", {name: [f for f in files if f"/lib{name}.so" in f] for name in ("nccl", "cudart", "cublas")})
"""


def torchs_own(lab):
    """Its folder, its NCCL and its CUDA runtime."""
    site = lab.torch_packages
    libraries = ("nvidia/nccl/lib/libnccl.so.2", "nvidia/cu13/lib/libcudart.so.13")
    return [site / name for name in ("torch", *libraries)]


@pytest.mark.torch
@pytest.mark.parametrize("rival", ["none", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH"])
def test_the_search_finds_what_torch_really_loads(lab, rival):
    folder = lab.path / "other/nvidia/nccl/lib"
    folder.mkdir(parents=True)
    _, nccl, _ = torchs_own(lab)
    other = shutil.copy(nccl, folder)
    values = {
        "LD_LIBRARY_PATH": folder,
        "LD_PRELOAD": other,
        "PYTHONPATH": f"{lab.path}/other:{lab.env['PYTHONPATH']}",
    }
    env = {rival: values.get(rival)}
    lab.spawn(lab.torch, lab.script(LOADED), env=env).ends(0)
    search = ROOT / "health/probe/python/find_libraries.py"
    found = json.loads(
        lab.spawn("sh", "-c", '"$@" 3>&1', "sh", lab.torch, search, env=env).ends(0).out
    )
    loaded = lab.read("loaded")
    if rival == "LD_PRELOAD":  # torch then loads both, and the preloaded one's symbols win
        loaded["nccl"].remove(str(nccl.resolve()))
    assert {name: [os.path.realpath(found["libraries"][name])] for name in loaded} == loaded
    shutil.rmtree(folder)


@pytest.mark.torch
def test_a_torch_folder_that_is_a_link(lab):
    """Its $ORIGIN/../.. is beside the folder itself, and not beside the link."""
    torch, nccl, cudart = torchs_own(lab)
    (lab.path / "site").mkdir()
    (lab.path / "site/torch").symlink_to(torch)
    search = (
        "sh",
        "-c",
        '"$@" 3>&1',
        "sh",
        lab.python,
        ROOT / "health/probe/python/find_libraries.py",
    )
    found = json.loads(lab.spawn(*search, env={"PYTHONPATH": lab.path / "site"}).ends(0).out)
    assert os.path.samefile(found["libraries"]["nccl"], nccl)
    assert os.path.samefile(found["libraries"]["cudart"], cudart)


@pytest.mark.torch
def test_our_declarations_of_cublas_are_nvidias(lab):
    folders = (
        REAL_NCCL.parents[2] / "cu13",
        REAL_NCCL.parents[1],
        lab.torch_packages / "nvidia/cu13",
    )
    includes = [f"-isystem{folder}/include" for folder in folders]
    source = ROOT / "tests/unit/health/gpus/declarations.cc"
    options = ("-std=c++17", "-fsyntax-only", "-DWITH_CUBLAS", f"-I{ROOT}", *includes)
    subprocess.run([os.environ.get("CXX", "c++"), *options, source], check=True)


@pytest.mark.torch
@needs_no_driver
def test_the_load_test_opens_the_real_cublas(lab, node):
    """With no driver it cannot start, which is no fault of the GPU."""
    libraries = lab.torch_packages / "nvidia/cu13/lib"
    (lab.path / "lib").mkdir()
    (lab.path / "lib/libcublas.so.13").symlink_to(libraries / "libcublas.so.13")
    env = {"LD_LIBRARY_PATH": f"{lab.path}/lib:{FAKES}:{libraries}"}
    result = check(lab, "--no-python", "--deep", "--gpus", 0, code=0, env=env)
    finding = result.findings["deep.compute"]
    assert finding["status"] == "skip" and finding["summary"].startswith("cublasCreate: ")


@needs_no_driver
def test_the_real_nccl_can_be_made_to_leave_out_a_line_of_its_file(lab, node):
    """Without a driver it gets no further than its init, which is after its choice of interface."""
    conf = lab.write("nccl.conf", "NCCL_SOCKET_IFNAME=eth99\n")
    env = {"LD_LIBRARY_PATH": FAKES / "nvml-only", "NCCL_CONF_FILE": conf}
    request = {"rank": 0, "ranks": 1, "device": 0, "nccl": str(REAL_NCCL)}
    request["cudart"] = str(FAKES / "libcudart.so.13")
    for without, call in [([], "ncclGetUniqueId"), (["NCCL_SOCKET_IFNAME"], "ncclCommInitRank")]:
        ours, theirs = socket.socketpair()
        with ours, theirs, ours.makefile("rw", buffering=1) as stream:
            probe = ("sh", "-c", 'exec "$0" --gpulaunch-helper=probe 3<&0', GPULAUNCH)
            lab.spawn(*probe, stdin=theirs, env=env | dict.fromkeys(without, ""))
            theirs.close()
            print(json.dumps(request | {"without": without}), file=stream)
            for message in map(json.loads, stream):
                if "offer" in message:
                    ours.sendall(json.dumps(message).encode() + b"\n")
                if "error" in message:
                    break
            assert message["error"].startswith(call)


@pytest.mark.torch
@needs_no_driver
def test_the_probe_opens_torchs_own_libraries(lab, node):
    env = {"LD_LIBRARY_PATH": FAKES / "nvml-only"}
    job = lab.launch(
        "--gpus", "0,1", "--verbose", "--python", lab.torch, lab.script("pass"), env=env
    ).ends(125)
    _, nccl, cudart = torchs_own(lab)
    assert f"NCCL '{nccl}' and CUDA runtime '{cudart}'" in job.err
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
