"""The hook changes nothing that a script can notice, but for --nccl-timeout."""

import pytest
from lab import TORCH_PYTHON

STATE = """
    import threading
    child = subprocess.check_output([sys.executable, "-c", "import sys; print(sys.excepthook is sys.__excepthook__)"])
    note("state", {
        "path": sys.path, "PYTHONPATH": os.environ.get("PYTHONPATH"), "torch": "torch" in sys.modules,
        "own": getattr(sys.modules.get("sitecustomize"), "OWN", None), "child": child.decode(),
        "threads": len(os.listdir("/proc/self/task")), "fds": os.listdir("/proc/self/fd"),
    })
"""


@pytest.mark.torch
def test_a_rank_starts_as_it_would_without_the_hook(lab):
    lab.write("site/sitecustomize.py", "OWN = 'ran'")
    env = {"PYTHONPATH": f"{lab.path}/site:{lab.env['PYTHONPATH']}"}
    lab.ranks(1, STATE, "--no-hook", "--python", TORCH_PYTHON, env=env).ends(0)
    plain = lab.read("state")
    lab.ranks(1, STATE, "--python", TORCH_PYTHON, env=env).ends(0)
    assert lab.read("state") == plain and plain["own"] == "ran" and not plain["torch"]


@pytest.mark.parametrize("inherited", [None, ""])
def test_no_pythonpath_is_left_or_invented(lab, inherited):
    lab.write(
        "tools/show.py",
        "import os, sys; print(os.environ.get('PYTHONPATH'), os.getcwd() in sys.path)",
    )
    assert lab.launch("tools/show.py", env={"PYTHONPATH": inherited}).ends(0).out == "None False\n"


def test_no_hook_means_none(lab):
    lab.ranks(1, "assert sys.excepthook is sys.__excepthook__; 1 / 0", "--no-hook").ends(1)
    assert lab.report["cause"]["kind"] == "exit"


def test_a_torch_that_it_does_not_know_costs_only_features(lab):
    for name in ("__init__", "cuda", "distributed/__init__", "distributed/constants"):
        lab.write(f"torch/{name}.py", "")
    lab.write("torch/distributed/distributed_c10d.py", "def init_process_group(): return 'mine'")
    body = """
        import torch.cuda, torch.distributed.constants, torch.distributed.distributed_c10d as c10d
        print(c10d.init_process_group())
    """
    job = lab.ranks(1, body, "--nccl-timeout", "1h").ends(0)
    assert job.out == "mine\n" and "Traceback" not in job.err


def test_a_script_that_closes_our_descriptor_keeps_its_own_file_clean(lab):
    body = """
        import argparse, contextlib
        with contextlib.suppress(SystemExit):
            argparse.ArgumentParser().error("connect")
        os.closerange(3, 100)
        files = [open(f"mine{i}", "w") for i in range(5)]
        raise KeyError("late")
    """
    assert "KeyError: 'late'" in lab.ranks(1, body).ends(1).err
    assert lab.report["cause"]["kind"] == "exception"
    assert {file.read_text() for file in lab.path.glob("mine*")} == {""}


@pytest.mark.torch
def test_nccl_timeout_is_real(lab):
    body = """
        from datetime import timedelta
        def timeout(group):
            backend = group._get_backend(torch.device("cpu")) if hasattr(group, "_get_backend") else group
            return backend.options._timeout.total_seconds()
        short, long = timedelta(seconds=5), timedelta(days=1)
        dist.init_process_group("gloo", None, short)
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group(timeout=short), dist.new_group(None, long), dist.new_group(timeout=long)]
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        note("timeouts", [timeout(group) for group in [*groups, dist.group.WORLD]] + [os.environ["DEEPSPEED_TIMEOUT"]])
        dist.destroy_process_group()
    """
    job = lab.torch_ranks(1, body, "--nccl-timeout", "2h10s", env={"NCCL_TIMEOUT": 1}).ends(0)
    assert lab.read("timeouts") == [7210, 7210, 7210, 86400, 86400, 7210, "121"]
    assert job.err.count("own timeout of 24.0 h is longer") == 1 and "NCCL_TIMEOUT" not in job.err


def test_the_variable_that_nothing_reads_is_passed_on_and_explained(lab):
    job = lab.ranks(
        2, "assert os.environ['NCCL_TIMEOUT'] == '36000000'", env={"NCCL_TIMEOUT": 36000000}
    ).ends(0)
    assert job.err.count("--nccl-timeout sets the real limit") == 1


@pytest.mark.torch
def test_threads_forks_and_collectives_under_constant_stack_taking(lab):
    body = """
        import threading
        dist.init_process_group("gloo")
        def churn():
            while not done:
                thread = threading.Thread(target=lambda: sum(range(1000)))
                thread.start()
                thread.join()
        done = False
        churners = [threading.Thread(target=churn) for _ in range(2)]
        [thread.start() for thread in churners]
        for step in range(30):
            group = dist.new_group()
            for _ in range(10):
                dist.all_reduce(torch.ones(100), group=group)
            dist.barrier()
            dist.destroy_process_group(group)
            if os.fork() == 0:
                os._exit(0)
            assert os.wait()[1] == 0
        done = True
        [thread.join() for thread in churners]
        dist.barrier()
        dist.destroy_process_group()
    """
    job = lab.torch_ranks(2, body, "--hang-warn", "0.01").ends(0)
    assert "Traceback" not in job.err


STARTS_CUDA = (
    "[call() for call, _ in torch.cuda._queued_calls if 'reporter' in call.__code__.co_filename]"
)


@pytest.mark.torch
def test_ranks_on_gpus_that_never_form_a_group(lab):
    assert lab.torch_ranks(2, STARTS_CUDA).ends(0).err.count("formed no process group") == 1


def test_a_script_that_changes_its_gpus(lab, node):
    body = "os.environ['CUDA_VISIBLE_DEVICES'] = '0'"
    job = lab.ranks(2, body, "--gpus", "1,2", "--no-check").ends(0)
    assert job.err.count("changed CUDA_VISIBLE_DEVICES to '0'") == 1
    assert "changed" not in lab.ranks(2, body, "--no-check").ends(0).err


def test_ranks_that_take_memory_on_anothers_gpu(lab, node):
    body = """
        import ctypes
        cuda = ctypes.CDLL("libcudart.so.13")
        for device in [RANK, 0] if RANK == 2 else [RANK]:
            assert cuda.cudaSetDevice(device) == 0
            assert cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(100 << 20)) == 0
        wait_for("go")
    """
    job = lab.ranks(3, body, "--gpus", "1,2,3", "--no-check")
    job.says("GPU 1 belongs to rank 0, but rank 2 also took memory there")
    lab.tell("go")
    assert job.ends(0).err.count("warning") == 1
