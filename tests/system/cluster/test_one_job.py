"""Nodes live and die as one, on loopback."""

import os
import signal

import pytest
from lab import SUSPENDABLE, state, wait_until
from nodes import BRISK, MEMBER, Nodes, all_end


def same_cause(nodes, count):
    causes = [nodes.report(number)["cause"] for number in range(count)]
    assert causes == causes[:1] * count
    return causes[0]


def supervisor_of(lab, member):
    """The parent of one of its ranks."""
    pid = int(open(f"/proc/{member['PID']}/stat").read().rpartition(") ")[2].split()[1])  # noqa: SIM115
    assert lab.owns(pid)
    return pid


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_a_failure_ends_every_node_with_the_same_cause(lab, backend):
    body = """
        if RANK == 3:
            wait_for(*(f"rank{rank}" for rank in (0, 1, 2, 4, 5)))
            raise ValueError("shard 17 is empty")
        idle()
    """
    nodes = Nodes(lab, 3, body, "--nproc-per-node=2", backend=backend)
    jobs = [nodes.start(n, f"--node-rank={n}") for n in range(3)]
    all_end(jobs, 1)
    cause = same_cause(nodes, 3)
    assert (cause["kind"], cause["rank"]) == ("exception", 3)
    assert "ranks 0,1,2,4,5: stopped by gpulaunch" in cause["message"]
    assert all("ValueError: shard 17 is empty" in job.err for job in jobs)
    assert [rank["role"] for rank in nodes.report(1)["ranks"]] == ["stopped", "cause"]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("failure", "code", "kind"),
    [
        ("atexit.register(time.sleep, 100); raise ValueError('late')", 1, "exception"),
        ("time.sleep(1000)", 124, "hang"),
    ],
)
def test_the_cause_is_found_when_a_rank_on_another_node_dies_first(lab, failure, code, kind):
    body = f"""
        import atexit, datetime
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        dist.barrier()
        try:
            if RANK == 0:
                {failure}
            dist.all_reduce(torch.ones(1), group=group)
        finally:
            dist.destroy_process_group()
    """
    nodes = Nodes.torch(lab, 2, body)
    all_end(nodes.start_all(2), code)
    cause = same_cause(nodes, 2)
    assert (cause["kind"], cause["rank"]) == (kind, 0)


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.parametrize(("budget", "code"), [(3, 0), (2, 9)])
def test_the_job_has_one_restart_count_and_budget(lab, backend, budget, code):
    body = """
        count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        note(f"{count}.{RANK}")
        wait_for(f"{count}.0", f"{count}.1")
        if count < 3:
            sys.exit(9) if RANK == count % 2 else forever()
    """
    nodes = Nodes(lab, 2, body, f"--max-restarts={budget}", backend=backend)
    all_end(nodes.start_all(2), code)
    assert [nodes.report(n)["attempts"] for n in range(2)] == [budget + 1] * 2


def test_no_node_restarts_before_all_have_killed_their_ranks(lab):
    body = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            sys.exit(os.path.exists(f"/proc/{open('rank1').read()}"))
        if RANK == 1:
            ignore(signal.SIGTERM)
            idle()
        wait_for("rank1")
        sys.exit(3)
    """
    all_end(Nodes(lab, 2, body, "--max-restarts=1", "--shutdown-timeout=1").start_all(2), 0)


@pytest.mark.torch
def test_the_store_serves_on_after_node_0_has_finished_and_after_a_restart(lab):
    body = """
        dist.init_process_group("gloo")
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(RANK)
        if RANK == 1:
            wait_for("done")
            dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).set("a", "b")
        os._exit(0)
    """
    jobs = Nodes.torch(lab, 2, body, "--max-restarts=1").start_all(2)
    jobs[0].says("(?s)restarting.*ranks have finished; waiting for the other nodes")
    lab.tell("done")
    all_end(jobs, 0)


def test_a_node_that_has_finished_may_go(lab):
    nodes = Nodes(lab, 2, "RANK or wait_for('done')")
    host, early = nodes.start_all(2)
    early.says("ranks have finished")
    early.signal(signal.SIGKILL)
    host.says("(closed|lost) its connection")  # a reset, if it died with a pong unread
    lab.tell("done")
    host.ends(0)


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_losing_a_node_ends_the_job_everywhere(lab, backend, victim, number):
    nodes = Nodes(lab, 3, backend=backend)
    jobs = [nodes.host(), nodes.start(1, "--node-rank=1"), nodes.start(2, "--node-rank=2")]
    for n in range(3):
        nodes.member(n, 3)
    lost = jobs.pop(victim)
    lost.signal(number)
    assert lost.wait() == (143 if number == signal.SIGTERM else -9)
    for job in jobs:
        job.wait()
    wait_until(lambda: not lab.processes())
    all_end(jobs, 125)
    assert nodes.report(1)["cause"]["kind"] == "node"
    words = "was stopped by SIGTERM" if number == signal.SIGTERM else "connection"
    assert all(words in job.err for job in jobs)


def test_ctrl_z_keeps_the_links_alive(lab):
    nodes = Nodes(lab, "2:3", MEMBER, f"--rdzv-conf={BRISK},last_call_timeout=0", backend="c10d")
    jobs = [nodes.host(**SUSPENDABLE), nodes.start(1, **SUSPENDABLE)]
    pids = [nodes.member(n, 2)["PID"] for n in range(2)]
    jobs[1].signal(signal.SIGTSTP)
    wait_until(lambda: state(pids[1]) == "T")
    with pytest.raises(Exception, match="timed out"):
        jobs[1].process.wait(4.5)  # longer than the links may be silent
    jobs[1].signal(signal.SIGCONT)
    lab.tell("done")
    all_end(jobs, 0)
    assert not any("has not answered" in job.err for job in jobs)


TOUCHING = """
    note(f"{os.environ['NAME']}.0.of2", {"PID": os.getpid()})
    while not os.path.exists("done"):
        if not os.path.exists(f"stall{RANK}"):
            os.utime(os.environ["GPULAUNCH_HEARTBEAT_FILE"])
        time.sleep(0.02)
"""


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_silent_link_ends_a_fixed_job_only_without_progress(lab, frozen):
    nodes = Nodes(lab, 2, TOUCHING, f"--rdzv-conf={BRISK},link_timeout=2")
    jobs = nodes.start_all(2)
    other = jobs[1 - frozen]
    supervisor = supervisor_of(lab, nodes.member(frozen, 2))
    os.kill(supervisor, signal.SIGSTOP)
    other.says("has not answered for")
    with pytest.raises(Exception, match="timed out"):
        other.process.wait(1.5)
    for rank in range(2):
        lab.tell(f"stall{rank}")
    assert other.wait() == 125
    os.kill(supervisor, signal.SIGCONT)
    all_end(jobs, 125)


def test_progress_on_any_node_is_the_jobs_progress(lab):
    nodes = Nodes(lab, 2, TOUCHING, "--hang-timeout=2", "--hang-warn=1")
    jobs = nodes.start_all(2)
    nodes.member(0, 2), nodes.member(1, 2)
    with pytest.raises(Exception, match="timed out"):
        jobs[0].process.wait(0.3)
    lab.tell("stall0")
    with pytest.raises(Exception, match="timed out"):
        jobs[0].process.wait(3.5)
    lab.tell("stall1")
    all_end(jobs, 124)
    assert same_cause(nodes, 2)["kind"] == "hang"


@pytest.mark.torch
def test_a_hang_report_spans_the_nodes(lab):
    body = """
        dist.init_process_group("gloo")
        dist.barrier()
        note(f"rank{RANK}")
        if RANK == 1:
            wait_for("done")  # only be saving a checkpoint
        dist.all_reduce(torch.ones(1))
        os._exit(0)
    """
    jobs = Nodes.torch(lab, 2, body, "--hang-warn=2").start_all(2)
    for job in jobs:
        job.says(
            r"are waiting for rank 1 \(pid \d+\) on \S+\n.*rank 0: waiting in all_reduce"
            r"(?s:.*)rank 1: not in a collective(?s:.*)only be saving a checkpoint"
        )
    lab.tell("done")
    all_end(jobs, 0)


def test_an_elastic_job_grows_shrinks_and_promotes_a_spare_without_a_restart(lab):
    nodes = Nodes(lab, "2:3", MEMBER, "--rdzv-conf=last_call_timeout=0", backend="c10d")
    jobs = [nodes.host(), nodes.start(1)]
    nodes.member(0, 2), nodes.member(1, 2)
    jobs.append(nodes.start(2))
    assert [nodes.member(n, 3)["RANK"] for n in range(3)] == ["0", "1", "2"]
    jobs += [nodes.start(3)]
    jobs[3].says("waits as a spare")
    nodes.forget()
    jobs[1].signal(signal.SIGKILL)
    assert [nodes.member(n, 3)["RANK"] for n in (0, 2, 3)] == ["0", "1", "2"]
    jobs[2].signal(signal.SIGTERM)
    jobs[2].ends(143, alone=False)
    assert nodes.member(3, 2)["TORCHELASTIC_RESTART_COUNT"] == "0"
    nodes.forget()
    jobs[3].signal(signal.SIGINT)
    jobs[0].says("missing: 1 more node")
    jobs.append(nodes.start(4))
    assert nodes.member(4, 2)["RANK"] == "1"
    lab.tell("done")
    all_end([jobs[0], jobs[4]], 0)


def test_a_spare_ends_with_the_job(lab):
    nodes = Nodes(lab, 2, backend="c10d")
    jobs = nodes.start_all(2)
    nodes.member(1, 2)
    jobs.append(nodes.start(2))
    jobs[2].says("spare")
    lab.tell("done")
    all_end(jobs, 0)
    assert nodes.report(2)["attempts"] == 0


def test_a_fixed_c10d_job_spends_a_restart_on_a_lost_node(lab):
    nodes = Nodes(lab, 2, MEMBER, "--max-restarts=1", backend="c10d")
    host, lost = nodes.host(), nodes.start(1)
    nodes.member(1, 2)
    lost.signal(signal.SIGTERM)
    host.says("missing: 1 more node")
    again = nodes.start(2)
    assert nodes.member(2, 2)["TORCHELASTIC_RESTART_COUNT"] == "1"
    lab.tell("done")
    all_end([host, again], 0)
