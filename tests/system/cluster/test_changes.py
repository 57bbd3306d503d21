"""Nodes that come, go or fail while the job is already changing."""

import signal

import pytest
from lab import SUSPENDABLE, state, wait_until
from nodes import MEMBER, Nodes, all_end

AT_ONCE = "--rdzv-conf=last_call_timeout=0"
STUBBORN = """
    signal.signal(signal.SIGTERM, lambda *_: note(f"told{RANK}"))
    note(f"{os.environ['NAME']}.0.of{os.environ['WORLD_SIZE']}", {"PID": os.getpid()})
"""


def test_a_stop_signal_while_the_job_forms_again_is_no_success(lab):
    nodes = Nodes(lab, "1:2", STUBBORN + "    wait_for('done')", AT_ONCE, backend="c10d")
    host = nodes.host()
    nodes.member(0, 1)
    newcomer = nodes.start(1)
    lab.read("told0")
    host.signal(signal.SIGTERM)
    newcomer.says("stopped by SIGTERM")
    lab.tell("done")
    newcomer.wait()
    host.ends(143)


def test_a_failure_is_still_named_when_a_node_is_lost_during_the_stop(lab):
    body = """
    if RANK == 0:
        wait_for("n1.0.of2")
        raise ValueError("the real bug")
    forever()
    """
    nodes = Nodes(lab, 2, STUBBORN + body)
    host, lost = nodes.start_all(2)
    lab.read("told1")
    lost.signal(signal.SIGKILL)
    assert host.wait() == 125
    assert "ValueError: the real bug" in nodes.report(0)["cause"]["message"]


def test_the_grace_runs_out_on_a_suspended_node(lab):
    body = STUBBORN + "    forever() if RANK else wait_for('fail')\n    sys.exit(7)"
    nodes = Nodes(lab, 2, body, "--shutdown-timeout=1")
    host, suspended = nodes.host(), nodes.start(1, **SUSPENDABLE)
    pid = nodes.member(1, 2)["PID"]
    suspended.signal(signal.SIGTSTP)
    wait_until(lambda: state(pid) == "T")
    lab.tell("fail")
    assert host.wait() == 7
    suspended.signal(signal.SIGCONT)
    suspended.ends(7)


def test_a_node_that_cannot_run_the_program_leaves_with_its_own_cause(lab):
    nodes = Nodes(lab, "1:2", MEMBER, AT_ONCE, "--max-restarts=1", backend="c10d")
    host = nodes.host()
    nodes.member(0, 1)
    nodes.forget()
    nodes.script = lab.write("train.sh", "#!/no/such/shell\n", executable=True)
    hopeless = nodes.start(1, "--no-python")
    hopeless.ends(127, alone=False)
    assert "its #! line" in nodes.report(1)["cause"]["message"]
    nodes.member(0, 1)
    lab.tell("done")
    host.ends(0)


def test_a_node_that_comes_near_the_end_is_told_why_it_waits(lab):
    nodes = Nodes(lab, "2:3", "RANK or wait_for('done')", AT_ONCE, backend="c10d")
    jobs = [nodes.host(), nodes.start(1)]
    jobs[1].says("ranks have finished")
    jobs.append(nodes.start(2))
    jobs[2].says("about to end")
    lab.tell("done")
    all_end(jobs, 0)


def test_ranks_are_told_the_endpoints_budget(lab):
    nodes = Nodes(lab, 2)
    jobs = [nodes.start(0, "--max-restarts=3"), nodes.start(1)]
    assert nodes.member(1, 2)["TORCHELASTIC_MAX_RESTARTS"] == "3"
    lab.tell("done")
    all_end(jobs, 0)


@pytest.mark.parametrize(("size", "backend"), [(2, "static"), ("1:2", "c10d")])
def test_one_nodes_time_limit_ends_the_job_without_a_restart(lab, size, backend):
    nodes = Nodes(lab, size, MEMBER, "--max-restarts=3", backend=backend)
    all_end([nodes.host(), nodes.start(1, "--time-limit=1")], 124)
    assert [nodes.report(n)["cause"]["kind"] for n in range(2)] == ["time-limit"] * 2
    assert nodes.report(0)["attempts"] == 1
