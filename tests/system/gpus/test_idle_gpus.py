"""--gpus auto, --wait, --min-free and reservations, on the stand-in NVML."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest
from clock import Clock
from fake_node import GIB, MIB
from lab import GPULAUNCH, wait_until
from server import PUBLIC, Server, own_uuids

SHOW = ("--no-check", "--nproc-per-node=1", "--no-python", "sh", "-c")
BUSY = {"processes": [{"pid": 4000000, "bytes": 10 * GIB}]}


@pytest.fixture
def node(node):
    return own_uuids(node)


def picked(lab, *args, **options):
    job = lab.launch(*args, *SHOW, "echo $CUDA_VISIBLE_DEVICES", **options)
    return job.ends(0, alone=False).out.strip()


def refused(lab, *args, code=125, **options):
    job = lab.launch(*args, *SHOW, "echo started", **options).ends(code, alone=False)
    assert job.out == ""
    return job.err


def hold(lab, *args):
    """A job that does not show in NVML, and ends when its standard input does."""
    return lab.launch(*args, *SHOW, "echo $CUDA_VISIBLE_DEVICES; cat", stdin=subprocess.PIPE)


def gpus_of(job):
    return wait_until(lambda: job.out.strip())


def release(job):
    job.process.communicate()
    job.ends(0, alone=False)


def test_auto_takes_idle_gpus_and_a_display_does_not_count(lab, node):
    node.gpu(0, **BUSY)
    node.gpu(1, used=3 * GIB)
    node.gpu(2, used=600 * MIB, display=590 * MIB)
    assert picked(lab, "--gpus", "auto") == "2"
    job = lab.launch("--gpus", "auto:2", "--report", "report.json", lab.script("pass")).ends(0)
    assert [rank["gpu"] for rank in lab.report["ranks"]] == [2, 3], job.err
    said = refused(lab, "--gpus", "auto:3")
    assert "needs 3 idle GPUs, and 2 are available" in said and "--wait" in said
    assert (
        "GPU 0 is in use by pid 4000000, 10 GiB" in said and "GPU 1 is in use by a process" in said
    )


@pytest.mark.parametrize("words", [["AUTO:2"], ["auto：２\r"], ["auto:", "2"], ["'auto:2'"]])
def test_auto_as_typed(lab, node, words):
    assert picked(lab, "--gpus", *words) == "0,1"


@pytest.mark.parametrize(
    "words",
    [["--gpus=auto:0"], ["--gpus=auto:x"], ["--gpus=1,auto"], ["--min-free=20"], ["--wait=soon"]],
)
def test_bad_values(lab, node, words):
    assert f"'{words[0].split('=')[1]}'" in refused(lab, *words, code=2)


def test_auto_stays_inside_the_inherited_set(lab, node):
    fence = {"CUDA_VISIBLE_DEVICES": "3,2"}
    assert picked(lab, "--gpus", "auto", env=fence) == "2"
    assert "'3,2' allows 2" in refused(lab, "--gpus", "auto:3", "--wait", env=fence)


def test_auto_prefers_nvlink_then_one_switch(lab, node):
    for gpu, switch in enumerate([0, 1, 2, 1]):
        node.gpu(gpu, switch=switch)
    assert picked(lab, "--gpus", "auto:2") == "1,3"
    node.gpu(2, nvlinks_up=4)
    node.gpu(3, nvlinks_up=4)
    assert picked(lab, "--gpus", "auto:2") == "2,3"
    assert picked(lab, "--gpus", "auto:3") == "1,2,3"


def test_auto_skips_unhealthy_gpus(lab, node):
    node.gpu(0, ecc=2)
    node.gpu(1, slices=[])
    node.fault("nvmlDeviceGetUUID", 15, on=3)
    assert picked(lab, "--gpus", "auto") == "2"
    said = refused(lab, "--gpus", "auto:2", "--wait")
    assert "GPU 0 is unhealthy (gpu.ecc)" in said and "MIG" in said and "GPU is lost" in said


def test_auto_takes_a_gpu_whose_memory_errors_were_contained(lab, node):
    node.gpu(0, ecc=2, recovery=0)
    assert picked(lab, "--gpus", "auto") == "0"


def test_just_after_a_boot_the_fabric_manager_is_waited_for(lab, node):
    node.gpu(0, fabric=[2, 2, 3])
    assert picked(lab, "--gpus", "auto:4") == "0,1,2,3"
    node.gpu(0, fabric=2)
    job = hold(lab, "--gpus", "auto:4", "--wait", "--verbose")
    job.says("GPU 0 has not yet been set up by the fabric manager")
    node.gpu(0, fabric=3)
    assert gpus_of(job) == "0,1,2,3"
    release(job)


def test_auto_without_a_driver(lab):
    assert "Driver Not Loaded" in refused(lab, "--gpus", "auto")


def test_check_and_dry_run_take_auto(lab, node):
    node.gpu(0, **BUSY)
    assert "CUDA_VISIBLE_DEVICES=1,2 " in picked(lab, "--gpus", "auto:2", "--dry-run", "--detach")
    check = lab.launch("check", "--gpus", "auto", "--no-python", "--json")
    check.wait()
    assert json.loads(check.out)["allreduce"]["gpus"] == [1]


def test_min_free_accepts_shared_cards_but_prefers_idle_ones(lab, node):
    for gpu, used in enumerate([10, 4, 2]):
        node.gpu(gpu, used=used * GIB)
    assert picked(lab, "--gpus", "auto", "--min-free", "8G") == "3"
    assert picked(lab, "--gpus", "auto:2", "--min-free", "8 GB") == "2,3"
    assert picked(lab, "--gpus", "1", "--wait", "--min-free", "8192MiB") == "1"
    assert "4 GPUs with 8 GiB free" in refused(lab, "--gpus", "auto:4", "--min-free", "8G")
    assert "only 16 GiB" in refused(lab, "--gpus", "auto", "--min-free", "20G", "--wait")


def test_min_free_shares_a_reserved_card_only_once_its_job_has_settled(lab, node):
    node.gpu(0, used=2 * GIB)
    seat = f"\0gpulaunch/gpu/{node.config['gpus'][0]['uuid']}/0"
    options = ("--gpus", "0", "--wait=0", "--min-free", "8G")
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as signature:
        first.bind(seat)
        signature.bind(f"{seat}/0/0badc0de/{time.time() - 600:.1f}")
        sharer = hold(lab, *options)
        assert gpus_of(sharer) == "0"
        assert "reserved by" in refused(lab, *options)
        release(sharer)


@pytest.mark.parametrize("how", ["auto:4", "0-3"])
def test_a_reservation_guides_auto_blocks_no_list_and_dies_with_its_job(lab, node, how):
    job = hold(lab, "--gpus", how)
    gpus_of(job)
    assert "GPU 3 is reserved by " in refused(lab, "--gpus", "auto")
    gpu = json.loads(lab.launch("ps", "--json").ends(0, alone=False).out)["gpus"][3]
    assert (gpu["idle"], gpu["state"], len(gpu["reservations"])) == (False, "reserved", 1)
    beside = hold(lab, "--gpus", "0")
    assert gpus_of(beside) == "0"
    job.signal(signal.SIGKILL)
    assert picked(lab, "--gpus", "auto:3", "--wait") == "1,2,3"
    release(beside)
    job.process.communicate()


def test_a_job_may_pick_from_what_its_outer_job_reserved(lab, node):
    inner = [GPULAUNCH, "--gpus", "auto:2", "--wait=0"]
    assert picked(lab, "exec", "--no-check", "--gpus", "1,3", *inner) == "1,3"


def test_wait_says_for_what_and_then_starts(lab, node):
    node.gpu(1, **BUSY)
    job = hold(lab, "--gpus", "2,1", "--wait", "--verbose")
    job.says("waiting: the job needs GPUs 2,1 to be idle.*\n.*GPU 1 is in use by pid 4000000")
    assert picked(lab, "--gpus", "auto:3") == "0,2,3"  # the waiter does not hold it
    assert job.out == ""
    node.gpu(1, processes=[])
    assert gpus_of(job) == "2,1"
    release(job)


def test_two_waiters_that_need_the_same_gpus_both_run(lab, node):
    first = hold(lab, "--gpus", "0,1")
    gpus_of(first)
    waiters = [hold(lab, "--gpus", "auto:3", "--wait") for _ in range(2)]
    for waiter in waiters:
        waiter.says("queued")
    release(first)
    while waiters:
        (running,) = wait_until(lambda: [waiter for waiter in waiters if waiter.out])
        release(running)
        waiters.remove(running)


def test_a_wait_can_expire_or_be_stopped(lab, node):
    node.gpu(0, **BUSY)
    assert "--wait gave up after 0.3 s" in refused(lab, "--gpus", "0", "--wait=0.3")
    job = lab.launch("--gpus", "0", *SHOW, "true", env={"GPULAUNCH_WAIT": "1"})
    job.says("queued")
    job.signal(signal.SIGINT)
    job.ends(130)
    assert "--wait=10m" in lab.launch("--gpus", "0", "--wait", "10m", "a.py").ends(127).err


def test_a_restart_keeps_the_gpus_that_auto_picked(lab, node):
    node.gpu(0, **BUSY)
    line = "echo $CUDA_VISIBLE_DEVICES; read line; test $TORCHELASTIC_RESTART_COUNT = 1"
    job = lab.launch("--gpus", "auto", "--max-restarts", "1", *SHOW, line, stdin=subprocess.PIPE)
    gpus_of(job)
    node.gpu(0, processes=[])
    release(job)
    assert job.out == "1\n1\n"


def test_racing_launchers_of_two_users_never_share_a_gpu(lab, node, is_whole):
    server = Server(lab, node)
    gate = ("sh", "-c", 'echo ready; read go; exec "$@"', "sh", f"{PUBLIC}/gpulaunch")
    rank = ("exec", "--no-check", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    quick = {"ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:verify_asan_link_order=0"}
    for turn in range(100 if is_whole else 30):
        counts = [(1, 1), (2, 2), (3, 2)][turn % 3] if turn % 10 else (1, 2, 2)
        racers = [
            server.spawn(
                *gate,
                *rank,
                env=quick | {"GPULAUNCH_GPUS": f"auto:{count}"},
                other_user=i == 1 and os.geteuid() == 0,
                **pipes,
            ).process
            for i, count in enumerate(counts)
        ]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.write(b"go\n")
        got = [racer.stdout.readline().decode().replace(",", " ").split() for racer in racers]
        taken = [gpu for gpus in got for gpu in gpus]
        assert len(taken) == len(set(taken)), got
        for racer, count, gpus in zip(racers, counts, got, strict=True):
            racer.communicate()
            assert (racer.returncode, len(gpus)) in [(0, count), (125, 0)]
            assert gpus or count > 4 - len(taken), f"refused although GPUs were idle: {got}"


def test_a_waiter_outlasts_a_driver_that_fails_for_a_while(lab, node):
    node.gpu(0, **BUSY)
    job = lab.launch("--gpus=0", "--wait", *SHOW, "echo started")
    job.says("queued")
    for call in ("nvmlInit_v2", "nvmlInitWithFlags"):
        node.fault(call, 999)
    job.says("still waiting, for up to")
    node.set(faults=[])
    node.gpu(0, processes=[])
    assert job.ends(0).out == "started\n"


def test_what_no_wait_would_fix_is_refused_before_it(lab, node):
    node.gpu(0, **BUSY)
    assert "only 16 GiB in total" in refused(lab, "--gpus=1", "--wait", "--min-free=40G")
    assert "--log-dir" in refused(lab, "--gpus=0", "--wait", "--log-dir=/proc/none", code=2)
    job = lab.launch("exec", "--gpus=0", "--wait", "--python=/no/python", "true")
    assert "/no/python" in job.ends(127).err


def test_many_waiters_together_ask_the_driver_seldom(lab, node, network):
    """On a machine of its own, since any other test's reservation makes the first waiter look."""
    node.gpu(0, **BUSY)
    command = (*network.add().prefix, GPULAUNCH, "--gpus=0", "--wait", *SHOW, "true")
    clock = Clock(lab)
    waiters = [lab.spawn(*command) for _ in range(16)]
    for waiter in waiters:
        waiter.says("queued")
    began, before = time.monotonic(), node.count("nvml-starts")

    def have_asked_24_times():
        if time.monotonic() - began > 6:  # the rest would take a minute
            clock.skip(0.1)
        return node.count("nvml-starts") >= before + 24

    wait_until(have_asked_24_times)
    assert time.monotonic() - began > 6  # a slow machine only makes it longer


def test_a_gpu_in_exclusive_mode_is_not_shared(lab, node):
    node.gpu(0, compute_mode=3, **BUSY)
    assert "GPU 0 is in use" in refused(lab, "--gpus=0", "--wait=0", "--min-free=1G")
