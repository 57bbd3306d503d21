"""The all-reduce check before the start, on the stand-in libraries."""

import signal

import pytest
from checkup import FAKE_CLOCK
from fake_node import GIB, MIB
from lab import FAKE_LIBRARIES, FAKES, ROOT, SUSPENDABLE, TORCH_PYTHON, state, wait_until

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
    assert words in refused(lab, "--gpus", "1,2", *TIMEOUT)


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
def test_a_colleagues_gpu_is_read_but_not_loaded(lab, node, user):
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


def test_ctrl_z_during_the_check_starts_no_rank(lab, node):
    node.fault("ncclCommDestroy", "hang")
    job = launch(lab, "--gpus", "0,1", **SUSPENDABLE)
    wait_until(lambda: node.fault_played)
    job.signal(signal.SIGTSTP)
    wait_until(lambda: state(job.pid) == "T")
    for _, pid in node.contexts:
        lab.kill(pid)
    wait_until(lambda: len(lab.processes()) == 3)
    job.signal(signal.SIGTERM)
    job.signal(signal.SIGCONT)
    assert "starting" not in job.ends(143).err


def test_a_card_that_cuda_numbers_differently_is_not_opened(lab, node):
    node.gpu(0, hidden_from_cuda=1)
    assert "number the GPUs differently" in refused(lab, "--gpus", "1")
    assert node.touched == []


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


def test_pytorchs_opinion_overrules_our_probe(lab, node):
    node.fault("ncclCommInitRank", 2)
    node.gpu(0, used=9 * GIB)
    torch = ("--gpus", "0,1,2", "--python", TORCH_PYTHON, *FAKE_LIBRARIES)
    assert "through PyTorch: GPU" in refused(lab, *torch)
    disguise = {"PYTHONPATH": f"{ROOT}/tests/fakes/cpu_as_cuda:{lab.env['PYTHONPATH']}"}
    job = launch(lab, *torch, env=disguise).ends(0)
    assert (
        "warning: the all-reduce passed through PyTorch" in job.err and "planted fault" in job.err
    )
    assert {uuid[:5] for uuid in (node.path / "torch-devices").read_text().split()} == {
        "GPU-1",
        "GPU-2",
    }
    assert lab.report["allreduce"]["through_pytorch"] and lab.report["allreduce"]["busbw_gbps"] > 0


def test_nccl_built_into_torch_is_checked_through_torch(lab, node):
    lab.write("site/torch/version.py", "__version__ = '1.13.1'\ncuda = '11.7'\n")
    lab.write("site/torch/__init__.py", "raise ImportError('this torch was asked')")
    err = refused(lab, "--gpus", "0,1", env={"PYTHONPATH": lab.path / "site"})
    assert "this torch was asked" in err and node.touched == []


def test_the_c_sample(lab, node):
    job = lab.launch("--gpus", "1,2,3", "--no-python", FAKES / "nccl_worker_on_fakes").ends(0)
    assert sorted(job.out.splitlines()) == [f"rank {rank} of 3: the sum is 6" for rank in range(3)]
