"""Choosing GPUs, and their memory afterwards, on the stand-in libraries."""

import re

import pytest
from fake_node import GIB
from server import own_uuids

SHOW = """
    names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LOCAL_RANK", "WORLD_SIZE")
    note(f"rank{RANK}", [os.environ.get(name) for name in names])
"""


def launch(lab, *args, **options):
    return lab.launch("--report", "report.json", *args, lab.script(SHOW), **options)


def test_the_order_given_is_the_order_of_the_ranks(lab, node):
    job = launch(lab, "--gpus", "3,1,2").ends(0)
    assert lab.read("rank2") == ["3,1,2", "PCI_BUS_ID", "2", "3"]
    assert re.search("GPU 3 = cuda:0, .*GPU 1 = cuda:1, .*GPU 2 = cuda:2", job.err)
    assert [rank["gpu"] for rank in lab.report["ranks"]] == [3, 1, 2]
    assert len(job.err.splitlines()) <= 4


@pytest.mark.parametrize(
    "words", [["1,", "2,"], ["[1,", "2]"], ["1", "2"], ["cuda:1，GPU-2f00\r"], ["1", "-", "2"]]
)
def test_lists_as_typed(lab, node, words):
    launch(lab, "--no-check", "--gpus", *words).ends(0)
    assert lab.read("rank1") == ["1,2", "PCI_BUS_ID", "1", "2"]


@pytest.mark.parametrize("value", ["1,1", "4", "", "one"])
def test_a_bad_list_shows_the_value_and_the_gpus(lab, node, value):
    job = launch(lab, "--gpus", value).ends(2)
    assert f"--gpus '{value}'" in job.err and "GPU 3: Stand-in GPU (GPU-3f00" in job.err
    assert not lab.has("rank0") and node.touched == []


def test_one_process_may_have_all_the_gpus(lab, node):
    launch(lab, "--gpus", "1,2", "--nproc-per-node", "1").ends(0)
    assert lab.read("rank0") == ["1,2", "PCI_BUS_ID", "0", "1"] and node.touched == [1, 2]


def test_more_ranks_than_gpus_is_a_warning(lab, node):
    assert "3 ranks but 1 GPU" in launch(lab, "--gpus", "1", "--nproc-per-node", "3").ends(0).err


def test_an_inherited_list_limits_the_choice(lab, node):
    fence = {"CUDA_VISIBLE_DEVICES": "3,2"}
    job = launch(lab, "--gpus", "0", env=fence).ends(2)
    assert "CUDA_VISIBLE_DEVICES='3,2', which allows GPU 3 = cuda:0, GPU 2 = cuda:1" in job.err
    launch(lab, "--gpus", "2", env=fence).ends(0)
    assert lab.read("rank0")[0] == "2" and node.touched == [2]


@pytest.mark.parametrize("name", ["Faster stand-in", "Stand-in GPU"])
def test_an_inherited_list_is_read_in_cudas_own_order(lab, node, name):
    node.gpu(2, name=name, fastest=1)
    fence = {"CUDA_VISIBLE_DEVICES": "0"}
    assert "allows GPU 2 = cuda:0" in launch(lab, "--gpus", "0", env=fence).ends(2).err
    assert "verified on GPU 2" in launch(lab, env=fence).ends(0).err
    launch(lab, "--gpus", "all", env=fence).ends(0)
    assert node.touched == [2] and lab.read("rank0")[0] == "2"


@pytest.mark.parametrize("do", [101, "hang"])
def test_an_inherited_list_holds_where_another_card_keeps_cuda_from_starting(lab, node, do):
    node.gpu(2, fastest=1)
    node.fault("cuInit", do, unless="CUDA_VISIBLE_DEVICES=0")
    launch(lab, "--gpus", "all", "--check-timeout", "5", env={"CUDA_VISIBLE_DEVICES": "0"}).ends(0)
    assert lab.read("rank0")[0].startswith("GPU-2f") and node.touched == [2]


def test_a_job_that_may_use_no_gpu_does_not_start_cuda(lab, node):
    node.fault("cuInit", "crash")
    launch(lab, env={"CUDA_VISIBLE_DEVICES": ""}).ends(0)
    assert not node.fault_played


def test_a_card_that_is_lost_during_a_wait_moves_cudas_numbers(lab, node):
    own_uuids(node).gpu(2, used=GIB)
    job = launch(lab, "--gpus", "2", "--wait")
    job.says("queued")
    node.gpu(0, hidden_from_cuda=1)
    node.gpu(2, used=0)
    job.ends(0)
    assert lab.read("rank0")[0] == node.config["gpus"][2]["uuid"]


@pytest.mark.parametrize(
    "plant",
    [
        lambda node: node.gpu(0, hidden_from_cuda=1),
        lambda node: node.gpu(0, slices=[{"uuid": "MIG-aaaa-1"}]),
        lambda node: node.fault("cuInit", "hang"),
    ],
    ids=["hidden", "mig", "hung"],
)
def test_where_cudas_numbers_may_differ_the_ranks_get_uuids(lab, node, plant):
    plant(node)
    launch(lab, "--gpus", "1", "--check-timeout", "5").ends(0)
    assert lab.read("rank0")[0].startswith("GPU-1f") and node.touched == [1]


def test_several_visible_gpus_and_no_count_get_one_line(lab, node):
    two = {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert launch(lab, env=two).ends(0).err.count("add --nproc-per-node 2\n") == 1
    assert lab.read("rank0")[3] == "1"
    for words, env in [
        (["--nproc-per-node=1"], two),
        ([], {"CUDA_VISIBLE_DEVICES": "1"}),
        ([], {}),
    ]:
        assert "nproc" not in launch(lab, "--no-check", *words, env=env).ends(0).err


def test_without_gpus_the_job_gets_what_torchrun_gives(lab, node):
    launch(lab, env={"CUDA_VISIBLE_DEVICES": "GPU-3f,GPU-1f"}).ends(0)
    assert lab.read("rank0") == ["GPU-3f,GPU-1f", None, "0", "1"] and node.touched == [3]
    launch(lab, "--nproc-per-node", "gpu").ends(0)
    assert lab.read("rank3") == [None, None, "3", "4"]


def test_a_card_that_we_may_not_open_moves_cudas_numbers(lab, node):
    node.fault("nvmlDeviceGetHandleByIndex_v2", 4, on=0)
    node.gpu(0, hidden_from_cuda=1)
    launch(lab, "--gpus", "1,3").ends(0)
    assert re.fullmatch("GPU-1f.*,GPU-3f.*", lab.read("rank0")[0]) and node.touched == [1, 3]
    assert "Insufficient Permissions" in launch(lab, "--gpus", "0").ends(125).err


def test_a_mig_slice_is_exported_by_uuid_and_not_probed(lab, node):
    node.gpu(1, slices=[{"uuid": "MIG-aaaa-1"}, {"uuid": "MIG-bbbb-2"}])
    assert "MIG slice" in launch(lab, "--gpus", "MIG-bbbb").ends(0).err
    assert lab.read("rank0")[0] == "MIG-bbbb-2" and node.touched == []


def test_a_mig_slice_has_its_cards_faults(lab, node):
    node.gpu(1, slices=[{"uuid": "MIG-aaaa-1"}, {"uuid": "MIG-bbbb-2"}], recovery=2)
    err = launch(lab, "--gpus", "MIG-aaaa,MIG-bbbb").ends(0).err
    assert err.count("GPU 1: the driver asks for a reboot") == 1


HOLDS_MEMORY = """
    import ctypes
    cuda = ctypes.CDLL("libcudart.so.13")
    assert cuda.cudaSetDevice(RANK) == 0
    assert cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 30)) == 0
    fork(f"child{RANK}", daemon=True)
    idle()
"""


def test_a_killed_jobs_memory_comes_back(lab, node):
    job = lab.ranks(2, HOLDS_MEMORY, "--gpus", "1,2", "--verbose")
    lab.kill(lab.rank_pids(2)[0])
    job.ends(137)
    assert "GPU 1's memory came back" in job.err and "GPU 2's memory came back" in job.err


def test_memory_that_stays_is_reported_but_a_newcomers_is_not(lab, node):
    job = lab.ranks(2, "note(f'rank{RANK}'); wait_for('go')", "--gpus", "1,2")
    lab.rank_pids(2)
    node.gpu(1, used=3 * GIB)
    node.gpu(2, processes=[{"pid": 4000000, "bytes": 5 * GIB}])
    lab.tell("go")
    assert "GPU 1's memory has not come back: 3 GiB in use" in job.ends(0).err
    assert "GPU 2's" not in job.err and "now in use by pid 4000000" in job.err


def test_a_driver_that_hangs_after_the_job_does_not_hold_the_launcher(lab, node):
    job = lab.ranks(
        1, "note('rank0'); wait_for('go')", "--gpus", "1", "--no-check", "--check-timeout", "5"
    )
    lab.rank_pids(1)
    node.fault("nvmlInit_v2", "hang")
    lab.tell("go")
    assert "could not confirm" in job.ends(0).err
