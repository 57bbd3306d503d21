"""How often the driver is started and asked, on the stand-in libraries."""

import pytest
from checkup import check
from clock import Clock
from fake_node import GIB
from lab import proc_file, wait_until
from server import Server, own_uuids

SHELL = ("--nproc-per-node=1", "--no-python", "sh", "-c")
TRUE = ("--no-check", "--no-python", "true")


@pytest.fixture
def node(node):
    return own_uuids(node)


def every_gpu(node, **values):
    for gpu in range(4):
        node.gpu(gpu, **values)


def readers(lab):
    return [pid for pid in lab.processes() if "helper=inventory" in proc_file(pid, "cmdline")]


def await_readings(node, count):
    before = node.count("nvml-starts")
    wait_until(lambda: node.count("nvml-starts") >= before + count)


def test_a_launch_with_a_restart_starts_each_gpu_once_and_so_does_check(lab, node):
    every_gpu(node, persistence=0)
    job = lab.launch(
        "--gpus=1,2", "--max-restarts=1", *SHELL, "test $TORCHELASTIC_RESTART_COUNT = 1"
    )
    assert "restarting" in job.ends(0).err and node.count("gpu-starts") == 4
    check(lab, "--no-python", code=0)
    assert node.count("gpu-starts") == 8


def test_a_wait_starts_each_gpu_once_and_reads_the_links_once(lab, node):
    for gpu, switch in enumerate([0, 1, 2, 1]):
        node.gpu(gpu, switch=switch, persistence=0, used=GIB)
    job = lab.launch("--gpus=auto:2", "--wait", "--no-check", *SHELL, "echo $CUDA_VISIBLE_DEVICES")
    job.says("queued")
    await_readings(node, 2)
    for card in node.config["gpus"]:
        card["used"] = 0
    node.save()
    assert job.ends(0).out == "1,3\n"
    assert node.count("gpu-starts") == 4 and node.count("link-reads") == 16


def test_only_the_first_waiter_keeps_the_gpus_open_and_not_if_one_needs_a_reset(lab, node):
    every_gpu(node, persistence=0, used=GIB)
    for _ in range(3):
        lab.launch("--gpus=0", "--wait", *TRUE).says("queued")
    wait_until(lambda: len(readers(lab)) <= 1)
    assert node.count("gpu-starts") == 4
    node.gpu(3, recovery=1)
    wait_until(lambda: node.count("gpu-starts") > 4)


@pytest.mark.parametrize(("persistence", "visible", "kept"), [(0, "1", 1), (1, "1", 0), (0, "", 0)])
def test_a_helper_is_kept_only_where_it_saves_a_start(lab, node, persistence, visible, kept):
    every_gpu(node, persistence=persistence)
    body = "note('rank0'); wait_for('go')"
    job = lab.ranks(1, body, "--no-check", env={"CUDA_VISIBLE_DEVICES": visible})
    lab.rank_pids(1)
    assert len(readers(lab)) == kept
    for pid in readers(lab):
        assert "libcuda.so" not in proc_file(pid, "maps")
        lab.kill(pid)
    lab.tell("go")
    assert "warning" not in job.ends(0).err


def test_our_helpers_are_not_suspected_of_holding_memory(lab, node):
    every_gpu(node, persistence=0)
    server = Server(lab, node)
    server.launch("--gpus=1", "--no-check", lab.script("forever()"))
    wait_until(lambda: node.count("event-waits"))
    node.gpu(0, used=9 * GIB)
    assert server.ps()["gpus"][0]["processes"] == []


@pytest.mark.parametrize(
    ("words", "visible", "card", "asks"),
    [
        ("--gpus=all", None, {}, False),
        ("--gpus=auto:4", None, {}, False),
        ("--nproc-per-node=4", "3,2,1,0", {}, False),
        ("--nproc-per-node=1", "GPU-", {}, False),
        ("--nproc-per-node=3", None, {}, True),
        ("--gpus=auto:3", None, {}, True),
        ("--gpus=all", None, {"name": "Another model"}, True),
        ("--gpus=all", None, {"slices": []}, True),
    ],
)
def test_cuda_is_asked_for_its_order_only_where_that_matters(lab, node, words, visible, card, asks):
    node.gpu(2, **card)
    node.fault("cuInit", {"until": str(lab.path)})
    if visible == "GPU-":
        visible = node.config["gpus"][1]["uuid"]
    lab.launch(words, *TRUE, env={"CUDA_VISIBLE_DEVICES": visible}).ends(0)
    assert node.fault_played == asks


def test_other_jobs_gpus_are_read_less_and_less_often(lab, node):
    clock = Clock(lab)
    node.fault("nvmlEventSetWait_v2", 10)  # it times out at once, so only the clock ends a wait
    job = lab.ranks(1, "note('rank0'); wait_for('go')", "--gpus=1", "--no-check")
    lab.rank_pids(1)
    wait_until(lambda: clock.skip(1) or node.count("lists.1") > 30)
    assert 1 < node.count("lists.0") < node.count("lists.1") - 10
    lab.tell("go")
    job.ends(0)
