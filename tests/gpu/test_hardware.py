import functools
import json
import os
import re
import signal
import sys
import time
import unittest

from machine import (
    ENV,
    GPULAUNCH,
    HERE,
    ONE_GPU_AS_TWO_NODES,
    OPTIONS,
    OUT,
    STAND_INS,
    checked,
    checked_launch,
    launch,
    memory_used,
    next_message,
    output_of,
    patience,
    start,
    start_helper,
)

GIB = 1 << 30


def start_probe(rank, request, gpu):
    env = ENV | ONE_GPU_AS_TWO_NODES | {"NCCL_HOSTID": f"node{rank}"}
    env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(gpu)}
    process, stream = start_helper("probe", env)
    print(json.dumps(request | {"rank": rank}), file=stream, flush=True)
    return process, stream


@functools.cache
def probe_one_gpu_twice():
    """Plays the supervisor, which itself never puts two probes on one GPU."""
    libraries = {name: checked()[name] for name in ("nccl", "cudart")}
    request = {"ranks": 2, "device": 0, "bytes": 64 << 20, **libraries}
    probes = [start_probe(rank, request, checked()["gpus"][0]) for rank in range(2)]
    try:
        while True:
            words = [next_message(stream) for _, stream in probes]
            assert not any("error" in word for word in words), words
            if "result" in words[0]:
                result = words[0]["result"]
                return result["bytes"], result["bytes"] / result["seconds"] / 1e9
            is_id = isinstance(words[0]["offer"], list)
            best = words[0] if is_id else max(words, key=lambda word: word["offer"])
            best["sum"] = sum(word["sum"] for word in words)
            for _, stream in probes:
                print(json.dumps(best), file=stream, flush=True)
    finally:
        for process, stream in probes:
            process.kill()
            process.wait()
            stream.close()


@functools.cache
def bandwidths():
    """Ours and PyTorch's: on all GPUs, or with two ranks on the only one."""
    if len(checked()["gpus"]) > 1:
        size, ours = checked()["bytes"], checked()["busbw_gbps"]
        out, _ = launch(
            "bandwidth", "--gpus", "all", "--no-check", HERE / "torch_bandwidth.py", size
        )
    else:
        size, ours = probe_one_gpu_twice()
        out = torch_on_one_gpu(size)
    theirs = float(re.search(r"^busbw (\S+)", out, re.MULTILINE)[1])
    line = f"bus bandwidth at {size} bytes: ours {ours:.2f} GB/s, PyTorch's {theirs:.2f} GB/s"
    with (OUT / "readings.txt").open("a") as readings:
        print(line, file=readings)
    return ours, theirs


@functools.cache
def torch_on_one_gpu(size):
    options = ("--gpus", checked()["gpus"][0], "--nproc-per-node", 2, "--no-check")
    return launch(
        "bandwidth",
        *options,
        HERE / "torch_bandwidth.py",
        size,
        "--one-gpu",
        env=ONE_GPU_AS_TWO_NODES,
    )[0]


class Hardware(unittest.TestCase):
    def test_the_check_passes_on_every_gpu(self):
        self.assertNotIn("gpulaunch: warning", checked_launch()[0])
        self.assertFalse(checked()["through_pytorch"])
        self.assertEqual(checked()["busbw_gbps"] is None, len(checked()["gpus"]) == 1)

    def test_the_deep_check_finds_no_failure_and_reads_the_cards(self):
        command = [GPULAUNCH, "check", *OPTIONS, "--deep", "--json", "--check-timeout", "60"]
        report = output_of(*command)
        (OUT / "check.json").write_text(report)
        findings = {finding["id"]: finding for finding in json.loads(report)["findings"]}
        for name, finding in findings.items():
            print(finding["status"], name, finding["summary"])
        self.assertTrue(json.loads(report)["ok"])
        needed = [
            "driver.runtime",
            "allreduce.sums",
            "deep.copies",
            "deep.compute",
            "deep.sustained",
        ]
        needed += ["allreduce.transport", "deep.pairs", "deep.collectives"] * (
            len(checked()["gpus"]) > 1
        )
        needed += ["gpu.slowdown", "gpu.compute-mode", "software.arch"] * (not STAND_INS)
        # A healthy machine gets no warning of speed. A stand-in has no speed of its own.
        slow = [
            name
            for name, finding in findings.items()
            if finding["status"] == "warn" and name.startswith(("deep.", "gpu.pcie", "allreduce."))
        ]
        self.assertTrue(STAND_INS or not slow, slow)
        self.assertTrue(STAND_INS or "products agreed" in findings["deep.compute"]["summary"])
        self.assertEqual([name for name in needed if findings[name]["status"] == "skip"], [])

    def test_two_probe_ranks_sum_on_one_gpu(self):
        self.assertGreater(probe_one_gpu_twice()[1], 0)

    def test_two_pytorch_ranks_sum_on_one_gpu(self):
        self.assertIn("busbw", torch_on_one_gpu(probe_one_gpu_twice()[0]))

    def test_our_bandwidth_is_pytorchs(self):
        ours, theirs = bandwidths()
        if STAND_INS:
            self.skipTest("a stand-in has no speed of its own")
        slack = 1.15 if len(checked()["gpus"]) > 1 else 2  # on one GPU, two processes take turns
        self.assertTrue(1 / slack < ours / theirs < slack, f"{ours} against {theirs}")

    def test_the_second_opinion_passes(self):
        broken = ("--nccl-lib", os.path.realpath(sys.executable))
        _, report = launch("second opinion", "--gpus", "all", *broken, HERE / "nothing.py")
        self.assertTrue(report["allreduce"]["through_pytorch"])

    def hold_memory(self):
        gpu = checked()["gpus"][0]
        before = memory_used(gpu)
        job = start(
            "--gpus", gpu, "--no-check", "--verbose", HERE / "hold_memory.py", checked()["cudart"]
        )
        self.addCleanup(job.communicate)
        self.addCleanup(job.kill)
        rank = int(job.stdout.readline())
        self.assertGreaterEqual(memory_used(gpu), before + 2 * GIB)
        return job, rank, lambda: memory_used(gpu) < before + GIB // 4

    def test_memory_comes_back_when_a_rank_is_killed(self):
        job, rank, returned = self.hold_memory()
        os.kill(rank, signal.SIGKILL)  # our own living grandchild, in our own namespace
        self.assertEqual(job.wait(patience()), 137)
        self.assertTrue(returned())
        self.assertIn("memory came back", job.stderr.read())

    def test_memory_comes_back_when_the_launcher_is_killed(self):
        job, _, returned = self.hold_memory()
        job.kill()
        deadline = time.monotonic() + patience()
        while not returned():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.1)

    def test_a_gpu_in_use_gets_no_test(self):
        self.hold_memory()
        _, report = launch("in use", "--gpus", checked()["gpus"][0], HERE / "nothing.py")
        self.assertIsNone(report["allreduce"])
