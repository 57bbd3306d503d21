"""A job on several hosts is one job, from the machine where it was typed."""

import json
import os
import re
import signal

import pytest
from lab import wait_until

pytestmark = pytest.mark.needs("ssh")

# Whether the user's machine is a node.
EITHER_WAY = pytest.mark.parametrize("listed", ["--hosts=gpu1,gpu2", "--hosts=gpu0,gpu2"])
SAVES = """
    def save(number, _):
        time.sleep(0.2)
        print("saved", RANK, number)
        sys.exit(128 + number)
    fork(f"daemon{RANK}", lambda: os.execve("/bin/sleep", ["sleep", "999"], {}), daemon=True)
    signal.signal(signal.SIGINT, save), signal.signal(signal.SIGTERM, save)
    idle()
"""


def jobs(hosts):
    return json.loads(hosts.run(0, "ps", "--json", "--all").out)["jobs"]


def test_output_comes_in_whole_lines_and_none_is_lost(lab, hosts):
    """The reader starts late, when the ranks have written more than all the pipes hold."""
    hosts.start(2)
    script = lab.script("""
        note(f"rank{RANK}")
        wait_for("rank0", "rank1", "rank2")
        for n in range(1500):
            os.write(1, b"%d %d " % (RANK, n))
            os.write(1, b"\\xff\\0x" * (n % 2000 if n else 9000) + b"\\n")
        os.write(2, b"error %d\\n" % RANK)
        RANK == 2 and os.write(2, b"no line end")
        note(f"done{RANK}")
    """)
    job = hosts.launch("--hosts=gpu[0-2]", "--quiet", script, stdout=-1)
    for rank in range(3):
        lab.read(f"done{rank}")
    with job.process.stdout as pipe:
        lines = pipe.read().splitlines()
    job.ends(0)
    for rank in range(3):
        wanted = [b"%d %d " % (rank, n) + b"\xff\0x" * (n or 9000) for n in range(1500)]
        assert [line for line in lines if line.startswith(b"%d " % rank)] == wanted
        assert f"error {rank}\n" in job.err
    assert len(lines) == 4500 and "no line end" in job.err
    hosts.become_clean()


@EITHER_WAY
def test_a_failure_restarts_all_and_is_reported_once(lab, hosts, listed):
    hosts.start(2)
    script = lab.script("""
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        note(f"rank{RANK}.{attempt}")
        wait_for(f"rank0.{attempt}")
        sys.exit(7) if RANK else forever()
    """)
    notify = "--notify=(hostname; cat) >>events"
    job = hosts.launch(listed, "--max-restarts=1", "--report=report.json", notify, script).ends(7)
    cause = lab.report["cause"]
    assert (cause["rank"], lab.report["exit_code"], lab.report["attempts"]) == (1, 7, 2)
    assert cause["host"] in ("m2", "gpu2") and len(list(lab.path.glob("report*"))) == 1
    assert [rank["rank"] for rank in lab.report["ranks"]] == [0, 1]
    # Once for each attempt at most.
    assert 1 <= job.err.count(cause["message"].splitlines()[0].removeprefix("gpulaunch: ")) <= 2
    events = (lab.path / "events").read_text().splitlines()
    assert events[::2] == ["m0", "m0"]
    assert [json.loads(line)["event"] for line in events[1::2]] == ["restart", "end"]
    assert [(job["state"], job["exit_code"]) for job in jobs(hosts)] == [("failed", 7)]
    hosts.become_clean()


@EITHER_WAY
def test_ctrl_c_reaches_each_rank_once_and_it_can_save(lab, hosts, listed):
    """A terminal signals the whole process group."""
    hosts.start(2)
    job = hosts.launch(listed, "--linger=0", lab.script(SAVES))
    lab.rank_pids(2)
    os.killpg(job.pid, signal.SIGINT)
    assert sorted(job.ends(130).out.splitlines()) == ["saved 0 2", "saved 1 2"]
    hosts.become_clean()


def test_a_second_ctrl_c_kills(lab, hosts):
    hosts.start(2)
    body = "signal.signal(signal.SIGINT, lambda *_: note(f'told{RANK}')); ignore(signal.SIGTERM); idle()"
    job = hosts.launch("--hosts=gpu1,gpu2", "--shutdown-timeout=1h", lab.script(body))
    lab.rank_pids(2)
    os.killpg(job.pid, signal.SIGINT)
    lab.read("told0"), lab.read("told1")
    wait_until(lambda: not job.running or os.killpg(job.pid, signal.SIGINT))
    job.ends(130)
    hosts.become_clean()


@pytest.mark.parametrize(("listed", "shared_home"), [("gpu1,gpu2", False), ("gpu0,gpu2", True)])
def test_the_commands_work_on_a_detached_job(lab, hosts, listed, shared_home):
    hosts.start(2, shared_home=shared_home)
    script = lab.script("""
        print("words of", RANK, os.environ["A"], *sys.argv[1:])
        note(f"rank{RANK}")
        wait_for("go")
    """)
    words = [f"--hosts={listed}", "--detach", "--name=big", "--env=A=1", script, "x"]
    id = hosts.run(0, *words).out.strip()
    lab.rank_pids(2)
    wait_until(lambda: [(job["id"], job["state"]) for job in jobs(hosts)] == [(id, "running")])
    wait_until(lambda: all(f"words of {n} 1 x" in hosts.run(0, "logs", id).out for n in (0, 1)))

    def measured_ranks():
        shown = json.loads(hosts.run(0, "show", "--json", "big").out)
        return [rank["rank"] for rank in (shown["usage"] or {"ranks": []})["ranks"]]

    wait_until(lambda: measured_ranks() == [0, 1])
    assert "big" in hosts.run(0, "show").out
    stacks = hosts.run(0, "stacks").out
    assert all(f"pid {pid} " in stacks for pid in lab.rank_pids(2))
    waiter = hosts.launch("wait", id)
    hosts.run(0, "stop", "big")
    assert not [host for host in hosts.all if host.named("python3")]
    waiter.ends(143, alone=False)
    hosts.become_clean()

    lab.tell("go")
    again = hosts.run(0, "rerun", "big").out.strip()
    hosts.run(0, "wait", again)
    assert all(f"words of {n} 1 x" in hosts.run(0, "logs", again).out for n in (0, 1))
    assert hosts[2].logins == 2 and sorted(job["exit_code"] for job in jobs(hosts)) == [0, 143]


def test_detach_fails_in_the_foreground_if_a_host_cannot_take_part(lab, hosts):
    hosts.start(1)
    job = hosts.run(125, "--hosts=gpu1,nowhere", "--detach", lab.script("note('started')"))
    assert "nowhere" in job.err and not lab.has("started")
    hosts.become_clean()


def test_two_jobs_on_the_same_hosts_leave_each_other_alone(lab, hosts):
    hosts.start(2)
    script = lab.script("note(f'{sys.argv[1]}{RANK}'); wait_for('go')")
    first, second = (hosts.launch("--hosts=gpu1,gpu2", script, name) for name in "ab")
    for name in ("a0", "a1", "b0", "b1"):
        lab.read(name)
    first.signal(signal.SIGTERM)
    first.ends(143, alone=False)
    lab.tell("go")
    second.ends(0)


@pytest.mark.parametrize("victim", ["gpulaunch", "gl-warden", "gl-supervisor", "process group"])
def test_nothing_stays_after_sigkill(lab, hosts, victim):
    hosts.start(2)
    listed = "gpu0,gpu2" if victim == "gl-supervisor" else "gpu1,gpu2"
    job = hosts.launch("--hosts", listed, lab.script(SAVES))
    lab.rank_pids(2)
    if victim == "process group":
        os.killpg(job.pid, signal.SIGKILL)
    else:
        lab.kill(hosts.launcher(job)[victim])
    assert job.wait() != 0
    hosts.become_idle()


def test_the_job_fails_when_a_hosts_launcher_is_killed(lab, hosts):
    hosts.start(2)
    job = hosts.launch("--hosts=gpu1,gpu2", "--linger=0", lab.script(SAVES))
    lab.rank_pids(2)
    hosts[1].kill(*hosts[1].named("gl-supervisor"))
    assert re.search(r"\b(m|gpu)1\b", job.ends(125, alone=False).err)
    hosts.become_idle()
