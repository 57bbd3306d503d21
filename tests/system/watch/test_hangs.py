"""Silent ranks and jobs that make no progress, with unchanged scripts."""

import re
import signal
import subprocess
import time

import pytest
from lab import SUSPENDABLE, state, wait_until

JOINED = """
        dist.init_process_group("gloo")
        dist.barrier()
"""
TOUCHES = """
    while not os.path.exists("go"):
        os.utime(os.environ["GPULAUNCH_HEARTBEAT_FILE"])
        note(f"rank{RANK}")
        time.sleep(0.02)
"""


def outlast(limit):
    """That a limit does not strike can be shown only by letting it pass."""
    time.sleep(limit + 1)


@pytest.mark.torch("newest", "1.13")
def test_a_frozen_rank(lab):
    body = (
        JOINED
        + """
        while True:
            note(f"rank{RANK}")
            dist.all_reduce(torch.ones(1))
            time.sleep(0.1)
    """
    )
    job = lab.torch_ranks(2, body, "--heartbeat-timeout", "5")
    frozen = lab.rank_pids(2)[1]
    lab.kill(frozen, signal.SIGSTOP)
    job.ends(124)
    assert (lab.report["cause"]["kind"], lab.report["cause"]["rank"]) == ("heartbeat", 1)
    assert re.search(
        rf"rank 1 \(pid {frozen}\) has sent no heartbeat .* paused by a signal", job.err
    )
    assert "rank 0: waiting in all_reduce" in job.err


@pytest.mark.torch("newest", "1.13")
def test_a_skipped_collective(lab):
    body = (
        JOINED
        + """
        if RANK != 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """
    )
    job = lab.torch_ranks(3, body, "--hang-timeout", "8").ends(124)
    assert (lab.report["cause"]["kind"], lab.report["cause"]["rank"]) == ("hang", 1)
    assert re.search(
        r"ranks 0,2: waiting in all_reduce\n.*train.py:\d+ in <module>: dist.all_reduce", job.err
    )
    assert "rank 1: waiting in barrier" in job.err


@pytest.mark.torch("newest", "1.13")
def test_a_stuck_data_loader(lab):
    body = (
        JOINED
        + """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 10
            def __getitem__(self, i):
                return forever() if (RANK, i) == (1, 3) else torch.ones(1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1):
            model(batch).sum().backward()
    """
    )
    job = lab.torch_ranks(2, body, "--hang-warn", "2")
    job.says(
        r"are waiting for rank 1 .*\n.*rank 0: waiting in backward\n(.*\n)+?.*rank 1: waiting for a DataLoader worker\n.*: for batch in(.*\n)+.*in __getitem__"
    )
    job.signal(signal.SIGTERM)
    job.ends(143)


@pytest.mark.torch("newest", "1.13")
def test_a_slow_rank_is_reported_and_survives(lab):
    body = (
        JOINED
        + """
        if RANK == 0:
            wait_for("go")  # only be saving a checkpoint
        while not os.path.exists("enough"):
            dist.barrier()
            time.sleep(0.05)
        os._exit(0)
    """
    )
    job = lab.torch_ranks(1, body, "--hang-warn", "1")
    job.says(
        r"no rank has made progress .*\n.*rank 0: not in a collective\n.*only be saving a checkpoint"
    )
    lab.tell("go")
    job.says("progress has resumed")
    lab.tell("enough")
    job.ends(0)


@pytest.mark.torch("newest", "1.13")
def test_a_rank_that_never_joins(lab):
    # Rank 1 is slow to exit, so the store reports meanwhile that rank 0 waits no longer.
    script = """
        if RANK == 0:
            dist.init_process_group("gloo")
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2), os._exit(0)))
        forever()
    """
    job = lab.torch_ranks(2, script, "--hang-timeout", "2").ends(124)
    assert lab.report["cause"]["rank"] == 1 and "rank 0: waiting in init_process_group" in job.err


@pytest.mark.parametrize(
    ("option", "kind"), [("--heartbeat-timeout", "heartbeat"), ("--hang-timeout", "hang")]
)
def test_the_heartbeat_file_in_any_language(lab, option, kind):
    line = 'touch "$GPULAUNCH_HEARTBEAT_FILE"; sleep 1000'
    lab.launch(option, "0.5", "--report", "report.json", "--no-python", "sh", "-c", line).ends(124)
    assert (lab.report["cause"]["kind"], lab.report["cause"]["rank"]) == (kind, 0)


def test_a_rank_that_never_reported_is_not_judged(lab):
    job = lab.ranks(
        1, "note('rank0'); wait_for('go')", "--heartbeat-timeout", "0.1", "--hang-timeout", "0.1"
    )
    lab.rank_pids(1)
    outlast(0.1)
    lab.tell("go")
    job.ends(0)


@pytest.mark.torch("newest", "1.13")
def test_exec_disarms_the_heartbeat_even_beside_a_forked_child(lab):
    body = (
        JOINED
        + """
        fork("child", lambda: wait_for("go"))
        os.execv("/bin/sh", ["sh", "-c", "echo 1 >rank0; until [ -e go ]; do sleep 0.1; done"])
    """
    )
    job = lab.torch_ranks(1, body, "--heartbeat-timeout", "3")
    wait_until(lambda: lab.has("rank0"))
    outlast(3)
    lab.tell("go")
    job.ends(0)


@pytest.mark.parametrize("how", ["ctrl-z", "frozen"])
def test_time_in_suspension_does_not_count(lab, how):
    job = lab.ranks(
        2,
        TOUCHES,
        "--heartbeat-timeout",
        "3",
        "--hang-timeout",
        "3",
        **SUSPENDABLE,
    )
    ranks = lab.rank_pids(2)
    outlast(0)
    everyone = [lab.named("gl-supervisor"), *ranks] if how == "frozen" else []
    for pid in everyone:
        lab.kill(pid, signal.SIGSTOP)
    if how == "ctrl-z":
        job.signal(signal.SIGTSTP)
    wait_until(lambda: all(state(pid) == "T" for pid in ranks))
    outlast(3)
    for pid in everyone:  # the launcher wakes first, and finds the ranks still silent
        lab.kill(pid, signal.SIGCONT)
        time.sleep(0.3)
    job.signal(signal.SIGCONT)
    lab.tell("go")
    job.ends(0)


@pytest.mark.torch("newest", "1.13")
def test_time_in_a_debugger_does_not_count(lab):
    body = (
        JOINED
        + """
        import pdb
        breakpoint()
        os._exit(0)
    """
    )
    job = lab.torch_ranks(1, body, "--hang-timeout", "4", stdin=subprocess.PIPE)
    wait_until(lambda: "(Pdb)" in job.out)
    outlast(4)
    job.process.communicate(b"continue\n")
    job.ends(0)


def test_pdb_before_any_process_group(lab):
    body = "os.utime(os.environ['GPULAUNCH_HEARTBEAT_FILE']); breakpoint()\nos._exit(0)"
    job = lab.ranks(1, body, "--heartbeat-timeout", "3", stdin=subprocess.PIPE)
    wait_until(lambda: "(Pdb)" in job.out)
    outlast(3)
    job.process.communicate(b"continue\n")
    job.ends(0)


@pytest.mark.torch("newest", "1.13")
def test_a_job_whose_group_could_not_be_formed_is_not_judged(lab):
    body = """
        try:
            dist.init_process_group("none-such")
        except Exception:
            note("rank0")
        wait_for("go")
    """
    job = lab.torch_ranks(1, body, "--hang-timeout", "2")
    lab.rank_pids(1)
    outlast(2)
    lab.tell("go")
    job.ends(0)


@pytest.mark.torch
def test_a_rank_with_fewer_batches(lab):
    body = (
        JOINED
        + """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(26 - RANK):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
        dist.barrier()
    """
    )
    job = lab.torch_ranks(2, body, "--hang-warn", "2")
    job.says(
        r"rank 1 went to barrier after 25 steps, and rank 0 wants another\n"
        r".*rank 0: waiting in backward, after 25 steps\n.*backward\(\)\n"
        r".*rank 1: waiting in barrier, after 25 steps\n.*\n.*same number of batches"
    )
    job.signal(signal.SIGTERM)
    job.ends(143)
