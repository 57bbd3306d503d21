"""--hosts among a user's own settings, queues and log folders."""

import json
import re

import pytest

pytestmark = pytest.mark.needs("ssh")


def test_settings_for_a_login_do_no_harm(lab, hosts):
    """If our ssh became the master, the user's other sessions would end with the job."""
    hosts.start(2)
    hosts.configure(
        f"Host *\nRemoteCommand tmux\nRequestTTY force\nControlMaster auto\n"
        f"ControlPath {lab.path}/tmp/%n\nLocalForward 8888 localhost:8888\nExitOnForwardFailure yes"
    )
    job = hosts.launch("--hosts=gpu1,gpu2", lab.script("note(f'rank{RANK}'); wait_for('go')"))
    lab.rank_pids(2)
    assert not list(hosts[0].tmp.glob("gpu[12]")) and hosts[1].named("gpulaunch")
    lab.tell("go")
    assert job.ends(0).err.count("starting") == 1 and "starting 2 ranks on 2 hosts" in job.err


def test_logs_prints_the_ranks_files_or_names_their_hosts(lab, hosts):
    hosts.start(1)
    options = ["--hosts=gpu0,gpu1", "--redirects=3", lab.script("print('words of', RANK)")]
    hosts.launch("--log-dir=logs", *options).ends(0)
    assert sorted(re.findall("words of (.)", hosts.run(0, "logs").out)) == ["0", "1"]
    hosts.launch("--log-dir=tmp/logs", *options).ends(0)
    logs = hosts.run(1, "logs")
    assert "words of 0" in logs.out and f"gpu1:{lab.path}/tmp/logs/" in logs.err
    assert "gpu0:" not in logs.err


def test_a_job_that_waits_for_one_host_says_so_under_its_own_id(lab, hosts):
    hosts.start(2, gpus=1)
    script = lab.script("note(sys.argv[1]); wait_for('go')")
    first = hosts.launch("--no-check", "--gpus=0", script, "first", on=2)
    lab.read("first")
    options = ["--hosts=gpu1,gpu2", "--no-check", "--gpus=0", "--wait"]
    second = hosts.run(0, *options, "--detach", script, "second")
    id = second.out.strip()
    assert f"gpu2: queued {id}" in second.err
    jobs = json.loads(hosts.run(0, "ps", "--json").out)["jobs"]
    assert [(job["id"], job["state"]) for job in jobs] == [(id, "queued")]
    lab.tell("go")
    first.ends(0, alone=False), hosts.run(0, "wait", id)
    hosts.become_idle()


def test_a_failure_is_reported_before_its_restart(lab, hosts):
    hosts.start(2)
    script = lab.script("sys.exit(7) if RANK else forever()")
    err = hosts.launch("--hosts=gpu1,gpu2", "--max-restarts=1", script).ends(7).err
    assert err.count("failed first") == 2 and "failed first" in err.rpartition("restarting")[0]


def test_a_dry_run_shows_the_hosts_in_order(lab, hosts):
    hosts.start(1)
    out = hosts.launch("--dry-run", "--hosts=gpu1,gpu0", lab.script("pass")).ends(0).out
    assert re.findall(r"(?m)^# on (\w+)|\bGROUP_RANK=(\d)", out) == [
        ("gpu1", ""),
        ("", "0"),
        ("gpu0", ""),
        ("", "1"),
    ]


def test_notify_does_not_call_a_job_failed_that_is_only_out_of_reach(lab, hosts):
    hosts.start(1)
    script = lab.script("note('rank0'); wait_for('go')")
    job = hosts.launch("--hosts=gpu1", "--notify=cat >event", script)
    lab.read("rank0")
    hosts[1].reset()
    job.ends(125, alone=False)
    assert "is out of reach" in lab.read("event")["summary"]
    lab.tell("go")
    hosts.become_idle()
