"""One job on several shared servers: --wait, --gpus auto, --detach and the job commands."""

import json
import signal

import pytest
from fake_node import GIB, FakeNode
from lab import FAKES, SUSPENDABLE, state, wait_until
from nodes import MEMBER, Nodes, all_end
from server import own_uuids

AUTO = ("--gpus=auto", "--no-check")


@pytest.fixture
def servers(lab):
    return [own_uuids(FakeNode(lab.path / f"server{n}", FAKES, count=1)) for n in range(2)]


RELEASED = "this node's GPUs are free for other jobs"
BACKENDS = pytest.mark.parametrize(
    ("backend", "size"), [("static", 2), ("c10d", 2), ("c10d", "2:3")]
)


def waiting_nodes(lab, servers, backend="static", size=2, body=MEMBER):
    nodes = Nodes(lab, size, body, *AUTO, "--wait", "--verbose", backend=backend)
    if backend == "static":
        return nodes, [nodes.host(env=servers[0].env), nodes.start(1, env=servers[1].env)]
    conf = "--rdzv-conf=last_call_timeout=0,is_host="
    return nodes, [nodes.start(n, f"{conf}{1 - n}", env=servers[n].env) for n in range(2)]


def occupy(lab, server, name):
    """A job with --wait that runs until it is told NAME.done."""
    line = f"touch {name}; until [ -e {name}.done ]; do sleep 0.01; done"
    job = lab.launch(*AUTO, "--wait", "--no-python", "sh", "-c", line, env=server.env)
    wait_until(lambda: lab.has(name))
    return job


@BACKENDS
def test_no_node_keeps_idle_gpus_while_another_waits(lab, servers, backend, size):
    servers[0].gpu(0, used=GIB)
    nodes, jobs = waiting_nodes(lab, servers, backend, size)
    jobs[0].says("waiting: the job needs 1 idle GPU")
    jobs[1].says(RELEASED)
    first = occupy(lab, servers[1], "first")
    servers[0].gpu(0, used=0)
    jobs[1].says("reserved by")
    jobs[0].says(RELEASED)
    second = occupy(lab, servers[0], "second")
    lab.tell("first.done")
    jobs[1].says("keeps these for about 6")
    jobs[0].says("reserved by")
    assert not lab.has("n1.0.of2")
    lab.tell("second.done")
    nodes.member(1, 2)
    lab.tell("done")
    all_end([first, second, *jobs], 0)


def test_an_idle_host_beside_a_busy_one_never_keeps_its_gpus(lab, servers):
    servers[1].gpu(0, used=GIB)
    _, jobs = waiting_nodes(lab, servers, body="pass")
    jobs[0].says(RELEASED)
    lab.launch(*AUTO, "--wait=0", "--no-python", "true", env=servers[0].env).ends(0, alone=False)
    servers[1].gpu(0, used=0)
    all_end(jobs, 0)
    assert "keeps these" not in jobs[0].err


def test_a_wait_for_gpus_does_not_count_against_the_join_timeout(lab, servers):
    servers[1].gpu(0, used=GIB)
    nodes = Nodes(lab, 2, "pass", *AUTO, "--wait", "--rdzv-conf=join_timeout=2")
    jobs = [nodes.start(n, env=server.env) for n, server in enumerate(servers)]
    jobs[0].says(RELEASED)
    servers[1].gpu(0, used=0)
    all_end(jobs, 0)


def test_a_node_that_gives_up_its_wait_tells_the_others(lab, servers):
    servers[1].gpu(0, used=GIB)
    nodes = Nodes(lab, 2, MEMBER, *AUTO)
    jobs = [
        nodes.host("--wait", env=servers[0].env),
        nodes.start(1, "--wait=1", env=servers[1].env),
    ]
    all_end(jobs, 125)
    assert all("--wait gave up" in job.err for job in jobs)


def test_a_waiting_static_node_that_is_stopped_ends_the_job(lab, servers):
    for server in servers:
        server.gpu(0, used=GIB)
    _, jobs = waiting_nodes(lab, servers)
    jobs[0].says("queued .*: place 1")
    servers[0].gpu(0, used=0)
    jobs[0].says(RELEASED)
    jobs[1].says("queued .*: place 1")
    jobs[1].signal(signal.SIGTERM)
    assert jobs[0].wait() == 125
    assert "was stopped by SIGTERM" in jobs[0].err
    jobs[1].wait()


def test_a_c10d_job_can_be_queued_behind_one_with_the_same_endpoint(lab, servers):
    nodes, first = waiting_nodes(lab, servers, "c10d")
    nodes.member(0, 2), nodes.member(1, 2)
    second = [nodes.start(2 + n, env=server.env) for n, server in enumerate(servers)]
    for job in second:
        job.says("queued .*: place 1")
    lab.tell("done")
    all_end([*first, *second], 0)
    assert lab.has("n2.0.of2") and lab.has("n3.0.of2")


def test_nodes_that_met_before_their_wait_meet_again_for_a_restart(lab, servers):
    body = "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    nodes = Nodes(lab, 2, body, *AUTO, "--wait", "--max-restarts=1")
    all_end([nodes.start(n, env=server.env) for n, server in enumerate(servers)], 0)
    assert nodes.report(0)["attempts"] == 2


def test_a_suspended_node_does_not_stop_the_queue_of_another_host(lab, servers):
    servers[0].gpu(0, used=GIB)
    nodes = Nodes(lab, 2, "pass", *AUTO, "--wait")
    jobs = [nodes.start(n, env=server.env, **SUSPENDABLE) for n, server in enumerate(servers)]
    jobs[1].says(RELEASED)
    jobs[1].signal(signal.SIGTSTP)
    wait_until(lambda: state(jobs[1].pid) == "T")
    servers[0].gpu(0, used=0)
    jobs[0].says("got the GPUs")
    lab.launch(*AUTO, "--wait", "--no-python", "true", env=servers[0].env).ends(0, alone=False)
    jobs[1].signal(signal.SIGCONT)
    all_end(jobs, 0)


def test_two_jobs_that_wait_for_the_same_servers_both_run(lab, servers):
    both = [Nodes(lab, 2, "pass", *AUTO, "--wait") for _ in range(2)]
    jobs = [both[job].host(env=servers[job].env) for job in range(2)]
    jobs += [both[job].start(1, env=servers[1 - job].env) for job in range(2)]
    all_end(jobs, 0)


def test_a_node_without_wait_may_join_one_that_waits(lab, servers):
    servers[0].gpu(0, used=GIB)
    nodes = Nodes(lab, 2, "pass", *AUTO)
    jobs = [nodes.host("--wait", env=servers[0].env), nodes.start(1, env=servers[1].env)]
    jobs[0].says("queued .*: place 1")
    servers[0].gpu(0, used=0)
    all_end(jobs, 0)


def test_a_node_with_no_idle_gpu_tells_the_others(lab, servers):
    servers[1].gpu(0, used=GIB)
    nodes = Nodes(lab, 2, MEMBER, *AUTO)
    jobs = [nodes.start(n, env=server.env) for n, server in enumerate(servers)]
    all_end(jobs, 125)
    assert all("needs 1 idle GPU" in job.err for job in jobs)


def test_the_nodes_can_be_detached_one_after_the_other(lab):
    def listed(job):
        jobs = json.loads(lab.launch("ps", "--json").ends(0, alone=False).out)["jobs"]
        return next((each["state"], each["waits_for"]) for each in jobs if each["id"] == job)

    nodes = Nodes(lab, 2, MEMBER, "--detach")
    first = nodes.start(0).ends(0, alone=False).out.strip()
    assert listed(first) == ("queued", "the other nodes")
    nodes.start(1).ends(0, alone=False)
    wait_until(lambda: listed(first) == ("running", None))
    assert "1 more rank on other nodes" in lab.launch("stacks", first).ends(0, alone=False).out
    lab.tell("done")
    wait_until(lambda: not lab.processes())
    assert listed(first) == ("succeeded", None)


def test_the_time_limit_holds_while_a_lost_node_is_awaited(lab):
    nodes = Nodes(lab, 2, MEMBER, "--max-restarts=1", backend="c10d")
    host, lost = nodes.host("--time-limit=4"), nodes.start(1)
    nodes.member(1, 2)
    lost.signal(signal.SIGTERM)
    assert host.wait() == 124
    assert nodes.report(0)["cause"]["kind"] == "time-limit"


def test_a_node_that_joins_late_counts_its_own_attempts(lab):
    nodes = Nodes(lab, "1:2", MEMBER, "--rdzv-conf=last_call_timeout=0", backend="c10d")
    first = nodes.host()
    nodes.member(0, 1)
    late = nodes.start(1)
    nodes.member(1, 2), nodes.member(0, 2)
    lab.tell("done")
    all_end([first, late], 0)
    assert [nodes.report(n)["attempts"] for n in range(2)] == [2, 1]
