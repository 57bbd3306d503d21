"""The GPUs under test, and ways to run things on them."""

import ctypes
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
GPULAUNCH = os.environ["TEST_GPULAUNCH"]
STAND_INS = os.environ["TEST_STAND_INS"]
PATIENCE = 300

ENV = dict(os.environ)
OPTIONS = ["--python", sys.executable]
if STAND_INS:
    ENV["PYTHONPATH"] = str(HERE.parent / "fakes/cpu_as_cuda")
    OPTIONS += [
        "--nccl-lib",
        f"{STAND_INS}/libnccl.so.2",
        "--cudart-lib",
        f"{STAND_INS}/libcudart.so.13",
    ]

# With these, and an NCCL_HOSTID for each, NCCL takes two ranks on one GPU for two nodes.
ONE_GPU_AS_TWO_NODES = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}


def start(*args, env=None):
    command = [GPULAUNCH, *OPTIONS, *map(str, args)]
    return subprocess.Popen(
        command, env=ENV | (env or {}), text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def launch(*args, env=None):
    """Runs a job that must succeed, and gives its output and its report."""
    with (
        tempfile.NamedTemporaryFile() as report,
        start("--report", report.name, *args, env=env) as job,
    ):
        try:
            out, err = job.communicate(timeout=PATIENCE)
        finally:
            job.kill()
        print("\n" + err, end="")
        assert job.returncode == 0, out
        return out, json.loads(Path(report.name).read_text())


@functools.cache
def checked():
    """The check's result on all GPUs. --strict refuses busy ones, and any need for PyTorch."""
    return launch("--gpus", "all", "--strict", HERE / "nothing.py")[1]["allreduce"]


def memory_used(index):
    """Asks NVML without gpulaunch."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    device, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    assert (
        nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == 0
    )
    assert nvml.nvmlDeviceGetMemoryInfo(device, memory) == nvml.nvmlShutdown() == 0
    return memory[2]
