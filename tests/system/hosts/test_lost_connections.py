"""A connection that only drops does not end a job whose nodes still reach each other."""

import json
import signal

import pytest
from lab import wait_until

pytestmark = pytest.mark.needs("ssh")

# After "go" each rank writes more than the pipes and sockets on the way hold.
LINES = 40_000
TALKS = f"""
    print("first words of", RANK)
    note(f"rank{{RANK}}")
    wait_for("go")
    for n in range({LINES // 1000}):
        print(f"{{RANK}} {{'x' * 200}}\\n" * 1000, end="")
    print("last words of", RANK)
    note(f"done{{RANK}}")
"""


def start(lab, hosts, *options, listed="gpu1,gpu2"):
    hosts.start(2)
    job = hosts.launch(f"--hosts={listed}", *options, lab.script(TALKS))
    wait_until(lambda: job.out.count("first words") == 2 or not job.running)
    return job


def kept_on(host):
    return "".join(file.read_text() for file in host.files())


def is_whole(text, rank):
    return text.count(f"{rank} {'x' * 200}\n") == LINES and f"last words of {rank}" in text


@pytest.mark.parametrize("side", ["sshd", "ssh"])
def test_with_all_connections_lost_the_job_goes_on_as_if_detached(lab, hosts, side):
    job = start(lab, hosts)
    for host in hosts.all:
        for pid in host.named(side):
            host.kill(pid)
    assert "gpu1" in job.ends(125, alone=False).err
    lab.tell("go")
    hosts.become_idle()
    for rank, host in enumerate(hosts.remote):
        assert is_whole(hosts.run(0, "logs", on=host.number).out, rank)
        (record,) = json.loads(hosts.run(0, "ps", "--json", on=host.number).out)["jobs"]
        assert record["state"] == "succeeded"


def test_such_a_job_can_be_stopped_on_a_host(lab, hosts):
    job = start(lab, hosts, "--name=big")
    hosts[1].reset(), hosts[2].reset()
    job.ends(125, alone=False)
    hosts.run(0, "stop", "big", on=1)
    hosts.become_idle()


@pytest.mark.parametrize(("listed", "lost"), [("gpu1,gpu2", 1), ("gpu1,gpu2", 2), ("gpu0,gpu2", 2)])
def test_with_one_connection_lost_the_result_still_arrives(lab, hosts, listed, lost):
    job = start(lab, hosts, "--report=report.json", listed=listed)
    before = len(job.err)
    hosts[lost].reset()
    wait_until(lambda: f"gpu{lost}" in job.err[before:], "a word about the lost connection")
    lab.tell("go")
    job.ends(0, alone=False)
    hosts.become_idle()
    assert is_whole(kept_on(hosts[lost]), lost - 1) and is_whole(job.out, 2 - lost)
    assert lab.report["exit_code"] == 0


def test_a_stop_reaches_a_host_whose_connection_is_lost(lab, hosts):
    job = start(lab, hosts)
    hosts[1].reset()
    job.signal(signal.SIGTERM)
    job.ends(143, alone=False)
    hosts.become_idle()


def test_ranks_run_on_while_the_connections_hang_and_nothing_is_lost(lab, hosts):
    """As when a laptop sleeps. The job even ends meanwhile."""
    job = start(lab, hosts)
    hosts[1].hang(), hosts[2].hang()
    lab.tell("go")
    lab.read("done0"), lab.read("done1")
    wait_until(lambda: not hosts[1].named("python3") and not hosts[2].named("python3"))
    hosts[1].resume(), hosts[2].resume()
    out = job.ends(0).out
    assert is_whole(out, 0) and is_whole(out, 1)
    hosts.become_clean()


def test_output_that_was_under_way_is_kept_when_a_hung_connection_drops(lab, hosts):
    job = start(lab, hosts)
    hosts[2].hang()
    lab.tell("go")
    lab.read("done0"), lab.read("done1")
    wait_until(lambda: not hosts[2].named("python3"))
    hosts[2].reset()
    job.ends(0, alone=False)
    hosts.become_idle()
    assert is_whole(kept_on(hosts[2]), 1)


def test_ctrl_c_ends_the_command_although_a_connection_hangs(lab, hosts):
    job = start(lab, hosts)
    hosts[2].hang()
    job.signal(signal.SIGINT)
    wait_until(lambda: not hosts[1].named("python3") and not hosts[2].named("python3"))
    wait_until(lambda: not job.running or job.signal(signal.SIGINT))
    job.ends(130, alone=False)
    hosts[2].resume()
    hosts.become_idle()


def test_the_stop_after_sigkill_waits_for_a_connection_that_hangs(lab, hosts):
    job = start(lab, hosts)
    hosts[1].hang(), hosts[2].hang()
    supervisor = hosts.launcher(job)["gl-supervisor"]
    job.signal(signal.SIGKILL)
    wait_until(lambda: supervisor not in hosts[0].processes())
    hosts[1].resume(), hosts[2].resume()
    hosts.become_idle()
