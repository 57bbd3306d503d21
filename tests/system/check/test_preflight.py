"""The all-reduce check before the start, on the stand-in libraries."""

import re
import signal

import pytest
from checkup import FAKE_CLOCK
from clock import Clock
from cuda_torch import ARITHMETIC
from fake_node import GIB, MIB
from lab import FAKE_LIBRARIES, FAKES, SUSPENDABLE, state, wait_until

TIMEOUT = ("--check-timeout", "4")


def launch(lab, *args, **options):
    return lab.launch("--report", "report.json", *args, lab.script("note('ran')"), **options)


def refused(lab, *args, **options):
    job = launch(lab, *args, **options).ends(125)
    assert not lab.has("ran") and lab.report["cause"]["kind"] == "check"
    return job.err


def test_bandwidth_as_nccl_tests_defines_it(lab, node):
    node.set(busbw=120)
    job = launch(lab, "--gpus", "1,2,3", env=FAKE_CLOCK).ends(0)
    assert "verified on GPUs 1,2,3: bus bandwidth 1" in job.err
    measured = lab.report["allreduce"]
    assert measured["busbw_gbps"] == pytest.approx(120, rel=0.001)
    assert measured["algbw_gbps"] == pytest.approx(90, rel=0.001)
    assert (measured["gpus"], measured["bytes"]) == ([1, 2, 3], MIB)


def test_the_full_size_is_used_where_it_fits(lab, node):
    for gpu in (0, 1):
        node.gpu(gpu, cuda_free=8 * GIB)
    launch(lab, "--gpus", "0").ends(0)
    assert lab.report["allreduce"]["bytes"] == 256 * MIB
    launch(lab, "--gpus", "0,1,2").ends(0)
    assert lab.report["allreduce"]["bytes"] == MIB


def test_one_fresh_process_a_gpu_and_all_gone_before_the_ranks(lab, node):
    body = "note('alive', [line for line in open('node/contexts') if os.path.exists('/proc/' + line.split()[1])])"
    lab.ranks(2, body, "--gpus", "3,1").ends(0)
    assert lab.read("alive") == []
    assert node.touched == [1, 3] and len({pid for _, pid in node.contexts}) == 2


def test_one_gpu_has_no_bus_bandwidth(lab, node):
    assert "one GPU has no bus bandwidth" in launch(lab, "--gpus", "2").ends(0).err
    assert lab.report["allreduce"]["busbw_gbps"] is None


@pytest.mark.parametrize(
    ("call", "do", "words"),
    [
        ("sum", 1, "(stage verify): wrong sum in 1 of 262144 elements; element 262143"),
        ("cudaSetDevice", 46, "(stage device): cudaSetDevice: CUDA-capable device(s) is/are busy"),
        ("cudaMalloc", 2, "(stage allocate): cudaMalloc: out of memory"),
        ("ncclCommInitRank", 2, "NCCL says: planted fault in init"),
        ("ncclAllReduce", 3, "(stage verify): ncclAllReduce: internal error"),
        ("transfer", 6, "NCCL says: planted fault in transfer"),
        ("ncclCommInitRank", "crash", "(stage init): the probe was killed by SIGABRT"),
    ],
)
def test_a_fault_names_its_stage_and_gpu(lab, node, call, do, words):
    node.fault(call, do, on=2)
    err = refused(lab, "--gpus", "1,2,3")
    assert "GPU 2 failed while" in err and words in err


@pytest.mark.parametrize("hidden", [0, 1])
def test_all_gpus_with_one_that_cuda_hides(lab, node, hidden):
    node.gpu(hidden, hidden_from_cuda=1)
    assert f"GPU {hidden} failed while opening the GPU" in refused(lab, "--gpus", "all")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("cudaSetDevice", "GPU 2 hung while opening the GPU"),
        ("transfer", "GPUs 1,2 hung while running the first all-reduce"),
        ("nvmlDeviceGetUUID", "(NVML) hung while reading GPU 2"),
    ],
)
def test_a_hang_ends_at_the_timeout(lab, node, call, words):
    node.fault(call, "hang", on=2)
    clock = Clock(lab)
    job = launch(lab, "--gpus", "1,2", "--check-timeout", "15")
    wait_until(lambda: node.fault_played)
    clock.skip_hangs(node, job)
    assert words in job.ends(125).err and not lab.has("ran")


def test_a_hang_after_the_result_is_no_failure(lab, node):
    node.fault("ncclCommDestroy", "hang")
    assert "verified" in launch(lab, "--gpus", "1,2", *TIMEOUT).ends(0).err


@pytest.mark.parametrize("call", ["nvmlInit_v2", "transfer"])
def test_ctrl_c_works_during_the_check(lab, node, call):
    node.fault(call, "hang")
    job = launch(lab, "--gpus", "1,2", "--check-timeout", "1h")
    wait_until(lambda: node.fault_played)
    job.signal(signal.SIGINT)
    job.ends(130)
    assert not lab.has("ran")


def test_a_floor_on_bandwidth(lab, node):
    node.set(busbw=50)
    assert "below --min-busbw 51" in refused(
        lab, "--gpus", "0,1", "--min-busbw", "51", env=FAKE_CLOCK
    )
    assert "below --min-busbw 51" in refused(
        lab, "--nproc-per-node", "2", "--min-busbw", "51", env=FAKE_CLOCK
    )
    launch(lab, "--gpus", "0,1", "--min-busbw", "49 GB/s", env=FAKE_CLOCK).ends(0)


def test_a_broken_driver(lab, node):
    node.fault("nvmlInit_v2", 18)
    assert "Driver/library version mismatch" in refused(lab, "--gpus", "0")
    assert "warning: no check was run" in launch(lab).ends(0).err


@pytest.mark.parametrize(
    "user", [{"processes": [{"pid": 4000000, "bytes": MIB}]}, {"used": 400 * MIB}]
)
def test_a_colleagues_gpu_is_read_but_not_tested(lab, node, user):
    node.gpu(2, **user)
    assert "--strict" in refused(lab, "--gpus", "1,2,3", "--strict")
    job = launch(lab, "--gpus", "1,2,3").ends(0)
    assert "warning: GPU 2 is in use by" in job.err and "verified on GPUs 1,3" in job.err
    assert node.touched == [1, 3]


def test_a_display_server_does_not_make_a_gpu_busy(lab, node):
    node.gpu(0, used=2 * GIB, display=2 * GIB - 50 * MIB)
    launch(lab, "--gpus", "0,1", "--strict").ends(0)


def test_a_runtime_that_we_guessed_may_be_too_new_for_the_driver(lab, node):
    node.fault("cudaGetDeviceCount", 35)
    assert "insufficient" in refused(lab, "--gpus", "0,1", *FAKE_LIBRARIES)
    assert "check was skipped" in launch(lab, "--gpus", "0,1").ends(0).err


def test_ctrl_z_during_the_check_runs_no_script(lab, node):
    node.fault("ncclCommDestroy", "hang")
    job = launch(lab, "--gpus", "0,1", **SUSPENDABLE)
    wait_until(lambda: node.fault_played)
    job.signal(signal.SIGTSTP)
    wait_until(lambda: state(job.pid) == "T")
    for _, pid in node.contexts:
        lab.kill(pid)
    wait_until(lambda: not any(state(pid) for _, pid in node.contexts))
    job.signal(signal.SIGTERM)
    job.signal(signal.SIGCONT)
    assert "starting" not in job.ends(143).err and not lab.has("ran")


def test_force_check_loads_a_gpu_that_looks_busy(lab, node):
    node.gpu(2, used=400 * MIB)
    assert "unless you give --force-check" in launch(lab, "--gpus", "1,2").ends(0).err
    assert (
        "verified on GPUs 1,2"
        in launch(lab, "--gpus", "1,2", "--force-check", "--strict").ends(0).err
    )
    node.gpu(2, processes=[{"pid": 4000000, "bytes": MIB}])
    job = launch(lab, "--gpus", "1,2", "--force-check", "--min-busbw", "0.0001").ends(0)
    assert "GPU 2 is in use by" in job.err and "verified on GPUs 1,2" in job.err
    assert "no effect" in launch(lab, "--force-check", "--no-check").ends(0).err


def test_every_launch_and_restart_names_what_the_driver_has_found(lab, healthy):
    healthy.gpu(0, remap_failed=1, recovery=2)
    assert "(gpu.remap)" in refused(lab, "--gpus", "0", "--strict")
    err = launch(lab, "--gpus", "0", "--no-check").ends(0).err
    assert (
        "GPU 0: a bad memory row could not" in err and "GPU 0: the driver asks for a reboot" in err
    )
    body = (
        "note('rank0'); wait_for('go'); sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    job = lab.ranks(1, body, "--gpus", "1", "--max-restarts", "1")
    lab.rank_pids(1)
    healthy.gpu(1, ecc=3, recovery=1)
    lab.tell("go")
    first, second = job.ends(0).err.split("restarting")
    assert (
        "warning" not in first and "GPU 1: uncorrected" in second and "--gpu-reset -i 1" in second
    )


def test_a_torch_without_cuda_is_a_warning_and_the_all_reduce_still_runs(lab, node):
    lab.write("site/torch/version.py", "__version__ = '2.6.0+cpu'\ncuda: Optional[str] = None\n")
    lab.write("site/torch/__init__.py", "")
    env = {"PYTHONPATH": f"{lab.path}/site:{lab.env['PYTHONPATH']}"}
    assert "without CUDA" in refused(lab, "--gpus", "0,1", "--strict", env=env)
    err = launch(lab, "--gpus", "0,1", "--min-busbw", "0.0001", env=env).ends(0).err
    assert re.search("warning: torch 2.6.0.cpu .* without CUDA", err) and "verified" in err


@pytest.mark.parametrize("command", [["--gpus", "0,1", "train.py"], ["check"]])
def test_the_gpus_are_read_while_python_starts(lab, node, command):
    """Each of the two goes on only once the other has begun."""
    node.fault("nvmlInit_v2", {"until": str(lab.path / "python-began")})
    wrapper = f"""\
        #!/bin/sh
        touch python-began
        until [ -e node/fault-played ]; do sleep 0.01; done
        exec {lab.python} "$@"
    """
    lab.script("pass")
    lab.launch(*command, env={"PYTHON_EXEC": lab.write("python", wrapper, executable=True)}).ends(0)


def test_a_hang_that_a_setting_fixes_is_named_long_before_the_timeout(lab, node):
    node.fault("transfer", "hang", unless="NCCL_P2P_DISABLE=1")
    clock = Clock(lab)
    job = launch(lab, "--gpus", "1,2", "--check-timeout", "1h")
    clock.skip_hangs(node, job)
    err = job.ends(125).err
    assert "(stage verify): no answer within 20 s\n" in err and not lab.has("ran")
    assert re.search("fix: export NCCL_P2P_DISABLE=1\n.*verified", err)
    assert "if your script sets this itself" in err and "--apply-fix" in err


def test_a_slow_all_reduce_that_no_setting_fixes_gets_the_whole_timeout(lab, node):
    node.fault("transfer", {"until": str(lab.path / "go")})
    clock = Clock(lab)
    job = launch(lab, "--gpus", "1,2", "--check-timeout", "1h")
    wait_until(lambda: node.fault_played)
    again = "trying again with the full --check-timeout"
    clock.hurry(600, until=lambda: again in job.err)
    job.says(again)
    lab.tell("go")
    assert "verified on GPUs 1,2" in job.ends(0).err


def test_a_hang_is_reported_if_the_gpu_is_held_afterwards(lab, node):
    node.fault("transfer", "hang")
    clock = Clock(lab)
    job = launch(lab, "--gpus", "1,2")
    wait_until(lambda: node.fault_played)
    node.gpu(1, used=GIB)
    clock.skip_hangs(node, job)
    assert "hung while running the first all-reduce" in job.ends(125).err


def test_apply_fix_continues_after_a_hang(lab, node):
    node.fault("transfer", "hang", unless="NCCL_NVLS_ENABLE=0")
    script = lab.script("print(*(name for name in os.environ if name.startswith('NCCL_')))")
    clock = Clock(lab)
    job = lab.launch("--gpus", "1", "--apply-fix", "--check-timeout=15", script)
    clock.skip_hangs(node, job)
    assert job.ends(0).out == "NCCL_NVLS_ENABLE\n"


def test_no_nccl_is_a_warning(lab, node, unshare):
    # The loader's cache may know a real NCCL.
    line = 'mount --bind /dev/null /etc/ld.so.cache && exec "$@"'
    env = {"LD_LIBRARY_PATH": FAKES / "nvml-only"}
    job = lab.spawn(
        *unshare,
        "sh",
        "-c",
        line,
        "sh",
        FAKES.parents[1] / "gpulaunch",
        "--gpus",
        "0,1",
        "--no-python",
        "true",
        env=env,
    )
    assert "warning: the all-reduce check was skipped: no usable lib" in job.ends(0).err


def test_without_gpus_a_failure_only_warns(lab, node):
    node.fault("sum", 1)
    assert "wrong sum" in refused(lab, "--nproc-per-node", "2", "--strict")
    assert "wrong sum" in refused(lab, "--nproc-per-node", "2", "--min-busbw", "0.001")
    assert (
        "warning: the all-reduce check did not pass"
        in launch(lab, "--nproc-per-node", "2").ends(0).err
    )
    assert node.touched == [0, 1]


def test_no_check_and_strict_without_a_gpu(lab):
    assert "no all-reduce was run" in refused(lab, "--strict")
    assert "no check" not in launch(lab, "--no-check").ends(0).err


def test_the_probe_runs_in_the_ranks_environment(lab, node):
    node.fault("ncclGetUniqueId", 3, unless="NCCL_SOCKET_IFNAME=lo")
    assert "no socket interface found" in refused(lab, "--gpus", "0,1")
    launch(lab, "--gpus", "0,1", "--nccl-ifname", "lo").ends(0)


@pytest.mark.torch
def test_pytorchs_opinion_overrules_our_probe(lab, node):
    node.fault("cudaStreamQuery", 1)  # which only our probe calls
    node.gpu(0, used=9 * GIB)
    torch = ("--gpus", "0,1,2", "--python", lab.torch, *FAKE_LIBRARIES)
    assert "through PyTorch: GPU" in refused(lab, *torch)
    job = launch(lab, *torch, env=ARITHMETIC).ends(0)
    assert "warning: the all-reduce passed through PyTorch" in job.err
    assert "cudaStreamQuery: invalid argument" in job.err and node.touched == [1, 2]
    assert lab.report["allreduce"]["through_pytorch"] and lab.report["allreduce"]["busbw_gbps"] > 0


def test_nccl_built_into_torch_is_checked_through_torch(lab, node):
    lab.write("site/torch/version.py", "__version__ = '1.13.1'\ncuda = '11.7'\n")
    lab.write("site/torch/__init__.py", "raise ImportError('this torch was asked')")
    err = refused(lab, "--gpus", "0,1", env={"PYTHONPATH": lab.path / "site"})
    assert "this torch was asked" in err and node.touched == []


def test_a_call_that_an_old_torch_lacks_skips_the_check(lab, node):
    lab.write("site/torch/version.py", "__version__ = '1.2.0'\ncuda = '10.0'\n")
    lab.write("site/torch/__init__.py", "")
    lab.write("site/torch/distributed.py", "")
    env = {"PYTHONPATH": f"{lab.path}/site:{lab.env['PYTHONPATH']}"}
    assert "check was skipped: AttributeError" in launch(lab, "--gpus", "0,1", env=env).ends(0).err


def test_the_c_sample(lab, node):
    job = lab.launch("--gpus", "1,2,3", "--no-python", FAKES / "nccl_worker_on_fakes").ends(0)
    assert sorted(job.out.splitlines()) == [f"rank {rank} of 3: the sum is 6" for rank in range(3)]
