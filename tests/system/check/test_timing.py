"""How the probes time their all-reduce."""

import pytest
from checkup import FAKE_CLOCK
from cuda_torch import ARITHMETIC
from lab import FAKE_LIBRARIES


def measure_while_preempted(lab, node, *options, env):
    node.set(busbw=120)
    node.fault("preempted", 30)
    lab.launch("exec", "--report=report.json", "--gpus=0,1", *options, "true", env=env).ends(0)
    return lab.report["allreduce"]


def test_a_preempted_probe_reports_the_bandwidth_of_the_gpus(lab, node):
    measured = measure_while_preempted(lab, node, env=FAKE_CLOCK)
    assert measured["busbw_gbps"] == pytest.approx(120, rel=0.001)


def test_the_time_is_the_mean_of_the_ranks_as_in_nccl_tests(lab, node):
    node.fault("speed", 3, on=1)
    measured = measure_while_preempted(lab, node, env=FAKE_CLOCK)
    assert measured["busbw_gbps"] == pytest.approx(60, rel=0.001)


@pytest.mark.torch
@pytest.mark.needs("idle-machine")  # torch's timed waits may spin on the imaginary clock
def test_so_does_the_probe_through_pytorch(lab, node):
    node.fault("cudaStreamQuery", 1)  # which only our own probe calls
    env = ARITHMETIC | {"LD_PRELOAD": f"{FAKE_CLOCK['LD_PRELOAD']} {ARITHMETIC['LD_PRELOAD']}"}
    measured = measure_while_preempted(lab, node, "--python", lab.torch, *FAKE_LIBRARIES, env=env)
    assert measured["through_pytorch"] and measured["busbw_gbps"] == pytest.approx(120, rel=0.001)
