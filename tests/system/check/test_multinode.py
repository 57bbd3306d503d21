"""The check between nodes, on the stand-in libraries."""

import json
import os

import pytest
import yaml
from checkup import FAKE_CLOCK, HEALTHY_CARD
from fake_node import ACROSS, FakeNode
from lab import FAKE_LIBRARIES, FAKES, GPULAUNCH, ROOT
from nodes import MEMBER, Nodes, all_end
from server import own_uuids


@pytest.fixture
def sites(lab):
    sites = [FakeNode(lab.path / f"site{number}", FAKES, count=2) for number in range(3)]
    for site in sites:
        site.env |= FAKE_CLOCK | {"FAKE_GPU_FABRIC": lab.path}
        site.set(busbw=100, network="IB")
        for gpu in range(2):
            site.gpu(gpu, minor=gpu, **HEALTHY_CARD)
    return sites


def launch(lab, sites, *options, size=3, **more):
    nodes = Nodes(lab, size, MEMBER, "--gpus=all", *FAKE_LIBRARIES, *options, **more)
    return nodes, [nodes.start(n, f"--node-rank={n}", env=s.env) for n, s in enumerate(sites)]


def check(lab, sites, code, *options):
    command = [GPULAUNCH, "check", "--json", "--no-python", *Nodes(lab, 3).options, *options]
    jobs = [lab.spawn(*command, f"--node-rank={n}", env=site.env) for n, site in enumerate(sites)]
    all_end(jobs, code)
    reports = [json.loads(job.out) for job in jobs]
    return [{finding["id"]: finding for finding in report["findings"]} for report in reports]


def test_the_all_reduce_spans_the_nodes_and_differences_are_named(lab, sites):
    sites[1].set(driver="550.54", nccl_version=22005)
    sites[2].env["NCCL_P2P_DISABLE"] = "1"
    sites[2].fault("speed", 7, on=1)  # one rank of six, which doubles their mean time
    lab.tell("done")
    nodes, jobs = launch(lab, sites)
    all_end(jobs, 0)
    for job in jobs:
        assert "the driver differs: 580.00 on nodes 0,2, 550.54 on node 1" in job.err
        assert "NCCL differs" in job.err
        assert "NCCL_P2P_DISABLE differs: unset on nodes 0,1, 1 on node 2" in job.err
    assert nodes.report(1)["cluster"]["nodes"] == 3
    assert nodes.report(1)["cluster"]["busbw_gbps"] == pytest.approx(50, rel=0.05)


@pytest.mark.parametrize(
    ("guilty", "call", "do", "options"),
    [
        (0, "ncclCommInitRank", 2, []),
        (1, "sum", 1, []),
        (2, "transfer", "hang", ["--check-timeout=5"]),
        (1, "speed", 20, ["--min-busbw=50"]),
    ],
)
def test_a_fault_is_narrowed_down_to_its_node(lab, sites, guilty, call, do, options):
    sites[guilty].fault(call, do, gpus=ACROSS)
    for number, site in enumerate(sites):
        site.env |= {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "NODE_NAME": f"n{number}"}
    nodes, jobs = launch(lab, sites, *options)
    all_end(jobs, 125)
    assert all(f"the fault is in node {guilty} " in job.err for job in jobs)
    assert {nodes.report(n)["cause"]["kind"] for n in range(3)} == {"check"}
    finding = "cluster.bandwidth" if call == "speed" else "cluster.sums"
    bad = {"host": os.uname().nodename, "scheduler_name": f"n{guilty}", "finding": finding}
    assert [nodes.report(n)["bad_nodes"] for n in range(3)] == [[bad | {"gpus": [0, 1]}]] * 3
    assert all(job.err.endswith(f"kubectl cordon n{guilty}\n") for job in jobs)
    assert list(lab.path.glob("n*.of*")) == []


def test_a_node_that_fails_its_own_check_tells_the_others(lab, sites):
    sites[2].fault("sum", 1)
    _, jobs = launch(lab, sites)
    all_end(jobs, 125)
    assert all("wrong sum" in job.err for job in jobs)
    assert "node 2 (" in jobs[0].err


def test_all_nodes_that_fail_their_own_check_are_named(lab, sites):
    for number in (0, 2):
        sites[number].fault("sum", 1, on=1)  # it then looks for another GPU, in vain
        sites[number].env |= {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "NODE_NAME": f"n{number}"}
    nodes, jobs = launch(lab, map(own_uuids, sites), "--gpus=auto:2")
    all_end(jobs, 125)
    for number in range(3):
        assert {bad["scheduler_name"] for bad in nodes.report(number)["bad_nodes"]} == {"n0", "n2"}


def test_wrong_sums_between_nodes_stop_a_job_on_slurms_gpus(lab, sites):
    sites[1].fault("sum", 1, gpus=ACROSS)
    options = [*Nodes(lab, 3).options, "--scheduler=slurm", *FAKE_LIBRARIES]
    jobs = [
        lab.launch(*options, f"--node-rank={n}", lab.script(""), env=site.env | {"SLURM_JOB_ID": 1})
        for n, site in enumerate(sites)
    ]
    all_end(jobs, 125)
    assert "the fault is in node 1" in jobs[0].err


def test_an_elastic_job_continues_without_the_faulty_node(lab, sites):
    sites[2].fault("sum", 1, gpus=ACROSS)
    nodes = Nodes(lab, "2:3", MEMBER, "--gpus=all", *FAKE_LIBRARIES, backend="c10d")
    jobs = [nodes.host("--rdzv-conf=last_call_timeout=0", env=sites[0].env)]
    jobs.append(nodes.start(1, env=sites[1].env))
    nodes.member(1, 4)
    nodes.forget()
    assert "the fault is in node 2" in nodes.start(2, env=sites[2].env).ends(125, alone=False).err
    assert nodes.member(1, 4)["TORCHELASTIC_RESTART_COUNT"] == "0"
    lab.tell("done")
    all_end(jobs, 0)


def test_a_busy_gpu_keeps_its_node_out_of_the_all_reduce(lab, sites):
    for gpu in range(2):
        sites[1].gpu(gpu, processes=[{"pid": 1, "bytes": 1 << 30}])
    lab.tell("done")
    _, jobs = launch(lab, sites)
    all_end(jobs, 0)
    assert "no all-reduce was run across the nodes" in jobs[0].err
    assert sites[1].touched == []


def test_the_links_interface_is_tried_when_the_all_reduce_fails(lab, network, sites):
    nodes = Nodes(lab, 2, MEMBER, "--gpus=all", *FAKE_LIBRARIES, host="10.7.0.1")
    for number in range(2):
        network.add()
        network.plug(number, "fast", "ib0", f"10.8.0.{number + 1}/24")
        sites[number].fault("ncclCommInitRank", 2, gpus=ACROSS, unless="NCCL_SOCKET_IFNAME=lan0")
    lab.tell("done")
    machines = enumerate(network.machines)
    all_end([nodes.start(n, env=sites[n].env, prefix=m.prefix) for n, m in machines], 0)
    assert nodes.member(0, 4)["NCCL_SOCKET_IFNAME"] == "lan0"


def test_check_passes_a_healthy_cluster(lab, sites):
    for findings in check(lab, sites, 0):
        for name in ("join", "nodes", "match", "sums", "transport", "bandwidth", "outliers"):
            assert findings[f"cluster.{name}"]["status"] == "pass"


def test_check_finds_a_slow_node_without_a_floor(lab, sites):
    sites[1].fault("speed", 30, gpus=ACROSS)
    for findings in check(lab, sites, 0):
        assert findings["cluster.bandwidth"]["status"] == "warn"
        assert "the fault is in node 1" in findings["cluster.bandwidth"]["summary"]


def test_check_fails_everywhere_for_one_nodes_fault(lab, sites):
    sites[1].gpu(0, ecc=3, recovery=1)
    for findings in check(lab, sites, 1):
        assert "gpu.ecc" in findings["cluster.nodes"]["summary"]


def test_check_reports_nodes_that_do_not_come(lab, sites):
    (findings,) = check(lab, sites[:1], 1, "--rdzv-conf=timeout=1")
    assert "missing: nodes 1,2" in findings["cluster.join"]["summary"]
    assert findings["cluster.sums"]["status"] == "skip"


def test_the_kubernetes_samples_command_forms_a_job(lab, network, sites):
    _, job = yaml.safe_load_all((ROOT / "samples/cluster/indexed-job.yml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    index, secret, _ = (variable["name"] for variable in container["env"])
    lab.script("note(f'rank{RANK}', os.environ['WORLD_SIZE'])")
    pods = [network.add(hosts="10.7.0.1 train-0.train") for _ in range(job["spec"]["completions"])]
    command = [GPULAUNCH, *container["command"][1:]]
    jobs = [
        lab.spawn(*pod.prefix, *command, env=sites[n].env | {index: n, secret: "s"})
        for n, pod in enumerate(pods)
    ]
    all_end(jobs, 0)
    assert lab.read("rank3") == "4"


@pytest.mark.parametrize("demand", ["--strict", "--min-busbw=10"])
def test_a_newcomer_that_misses_the_jobs_demands_leaves_alone(lab, sites, demand):
    sites[2].set(driver="550.54")
    for gpu in range(2 * (demand != "--strict")):
        sites[2].gpu(gpu, processes=[{"pid": 1, "bytes": 1 << 30}])
    options = ("--gpus=all", *FAKE_LIBRARIES, "--rdzv-conf=last_call_timeout=0")
    nodes = Nodes(lab, "2:3", MEMBER, *options, backend="c10d")
    jobs = [nodes.host(demand, env=sites[0].env), nodes.start(1, demand, env=sites[1].env)]
    for rank in range(4):
        nodes.member(rank // 2, 4, rank % 2)
    nodes.forget()
    nodes.start(2, env=sites[2].env).ends(125, alone=False)
    nodes.member(1, 4)
    lab.tell("done")
    all_end(jobs, 0)
