"""`gpulaunch show`, and the jobs of `ps`."""

import json
import re
import shutil
import signal
import time

import pytest
from clock import SKIP_IN_SHELL, Clock
from jobs import detach, jobs, records, run, screen, sentences, show
from lab import ROOT, wait_until
from nodes import Nodes, all_end

SLOWED = ROOT / "tests/programs/slowed.py"
USES = ["queued", "checking", "starting", "training", "stalled", "restarting"]


def test_attempts_and_time_are_the_same_in_the_report(lab):
    body = "assert not RANK or os.environ['TORCHELASTIC_RESTART_COUNT'] == '2', 'shard 17 is empty'"
    before = time.time()
    job = lab.ranks(2, body, "--max-restarts=2", "--name=base").ends(0)
    shown, report = show(lab), lab.report
    assert shown == {key: report[key] for key in shown}
    assert (shown["command"], shown["folder"]) == (["train.py"], str(lab.path))
    assert shown["python"] == str(lab.python) and shown["performance"] is None
    history = shown["history"]
    assert [attempt["attempt"] for attempt in history] == [0, 1, 2]
    assert [attempt["cause"] and attempt["cause"]["rank"] for attempt in history] == [1, 1, None]
    moments = [attempt[key] for attempt in history for key in ("started", "ended")]
    assert [before, *moments] == sorted([before, *moments]) and any(t % 1 for t in moments)
    assert shown["time"]["total"] == pytest.approx(sum(shown["time"][use] for use in USES))
    assert shown["time"]["restarting"] > 0 and "in all" not in job.err
    said = sentences(lab, "base")
    assert said.count(", rank 1: AssertionError: shard 17 is empty") == 2
    assert "Not measured: steps and what holds it back" in said
    assert "(2 restarts)" in run(lab, 0, "ps").out and jobs(lab)[0]["attempts"] == 3


def test_a_crash_loop_keeps_its_first_and_last_attempts(lab):
    Clock(lab)
    lab.launch("--max-restarts=104", "--no-python", "sh", "-c", f"{SKIP_IN_SHELL}; false").ends(1)
    history = show(lab)["history"]
    assert [attempt["attempt"] for attempt in history] == [0, *range(6, 105)]
    whole = [attempt["attempt"] for attempt in history if "\n" in attempt["cause"]["message"]]
    assert whole == [0, *range(100, 105)]
    assert "before these" in screen(lab) and "Attempt 104" in screen(lab)


def test_a_queued_job_and_one_that_never_started(lab, node):
    first = detach(lab, "idle()", "--gpus=0", "--no-check")
    lab.rank_pids(1)
    second = detach(lab, "pass", "--gpus=0", "--no-check", "--wait")
    wait_until(lambda: show(lab, second)["time"]["queued"] > 0.5)
    assert "queued, waits for" in screen(lab, second) and show(lab, second)["history"] == []
    assert show(lab)["id"] == first
    assert "show takes one job" in run(lab, 2, "show", first, second).err
    run(lab, 0, "stop", second)
    assert (
        screen(lab, second).startswith("Stopped after")
        and show(lab, second)["time"]["training"] == 0
    )
    lab.launch("stop", first).ends(0)


def test_the_load_and_memory_of_a_job_without_torch(lab, node):
    node.gpu(1, load=[30, 30, 90, 30], used=3 << 30)
    body = "kept = b'x' * (200 << 20); note('rank0'); wait_for('go'); del kept; forever()"
    job = detach(lab, body, "--gpus=1", "--no-check")

    def usage(kind):
        return (show(lab)["usage"][kind] or [{}])[0]

    wait_until(lambda: (usage("ranks").get("memory") or 0) > 200 << 20)
    lab.tell("go")
    wait_until(lambda: usage("ranks")["memory"] < 100 << 20 and usage("gpus")["load_peak"] == 90)
    lab.launch("stop", job).ends(0)
    assert usage("ranks")["memory_peak"] > 200 << 20 and 30 <= usage("gpus")["load"] < 90
    assert "% (90%) 3.0 (3.0) 0.0 (0.2)" in sentences(lab)


def test_a_frozen_job_and_a_lost_one_show_their_records(lab):
    job = detach(lab, "idle()")
    lab.rank_pids(1)
    supervisor = lab.named("gl-supervisor")
    lab.kill(supervisor, signal.SIGSTOP)
    assert show(lab)["state"] == "running"
    lab.kill(supervisor)
    wait_until(lambda: not lab.processes())
    assert f"{job}: lost" in screen(lab) and show(lab)["history"][0]["ended"] is None


def test_a_record_of_the_first_release(lab):
    shutil.copy(ROOT / "tests/system/records/schema-1.json", records(lab) / "5c1e07aa.json")
    said, shown = sentences(lab, "baseline"), show(lab, "5c1e")
    for part in (
        "train.py --launcher pytorch",
        "/home/ann/detector",
        "1,2 on gpu-server",
        "60 min",
    ):
        assert part in said
    assert "Failed after 60 min. rank 1" in said and "an earlier release" in said
    assert (shown["history"], shown["performance"], shown["attempts"]) == ([], None, None)
    assert shown["time"] == {"total": 3604.5} | dict.fromkeys(USES)


def test_a_crowded_job_with_odd_texts_fits_one_screen(lab):
    folder = lab.path / ("folder\x1b[2J" + "x" * 150)
    folder.mkdir()
    body = "time.sleep(1.2); raise ValueError('\\x1b[31m' + 'long ' * 99)"
    options = ("--nproc-per-node=12", "--max-restarts=1", "--name", "n" * 60)
    lab.launch(*options, lab.path / lab.script(body), *["a\nb"] * 99, cwd=folder).ends(1)
    assert "\x1b" not in screen(lab) and screen(lab).count("ValueError") >= 2


def test_the_error_comes_first_and_whole(lab):
    error = " ".join(f"word{number}" for number in range(80))
    body = f"""
        import atexit
        atexit.register(lambda: (note(f"raised{{RANK}}"), wait_for("raised0", "raised1"), time.sleep(0.5)))
        def main():
            raise ValueError({error!r})
        main()
    """
    lab.ranks(2, body).ends(1)
    assert re.match(r"Failed after .*\. Both ranks raised\n  ValueError: word0 ", screen(lab))
    assert re.search(rf"{error} train.py:\d+ in main: raise", sentences(lab))


def test_a_crash_before_the_first_step_has_no_speed_and_no_leak(lab):
    record = json.loads((ROOT / "tests/system/records/schema-1-measured.json").read_text())
    measured = record["measured"]
    measured["performance"] |= {"steps": None, "plot": None, "bottleneck": None}
    measured["time"]["training"] = 0
    measured["usage"]["ranks"][0] |= {"memory_growth": 1 << 20, "memory_limit": 1 << 30}
    (records(lab) / f"{record['id']}.json").write_text(json.dumps(record))
    said = sentences(lab)
    assert ", before the first step." in said
    assert not re.search("RAM of|holds it back|Not measured|Steps", said)


def test_a_rank_that_has_not_used_cuda_shares_a_row_with_its_gpu(lab):
    record = json.loads((ROOT / "tests/system/records/schema-1-measured.json").read_text())
    usage = record["measured"]["usage"]
    rank = usage["ranks"][0]
    usage["ranks"] = [rank | {"rank": number, "gpu": None} for number in (0, 1)]
    for indexes, rows in ((4, 6), ["0 4", "1 6"]), ((4,), ["0 -", "1 -", "- 4"]):
        usage["gpus"] = [{"host": rank["host"], "index": index} for index in indexes]
        (records(lab) / f"{record['id']}.json").write_text(json.dumps(record))
        table = screen(lab).partition("\nRANK")[2].splitlines()[1:]
        assert [" ".join(line.split()[:2]) for line in table] == rows


def test_a_job_on_several_hosts_that_is_out_of_reach(lab):
    lab.launch("--name=far", "--no-python", "false").ends(1)
    (file,) = records(lab).glob("*.json")
    changes = {"state": "unknown", "hosts": ["gpu1", "gpu2"], "gpus": []}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert " 2 hosts " in run(lab, 0, "ps").out and "Hosts gpu1, gpu2" in sentences(lab, "far")
    for command in "stop", "stacks":
        assert "exited with code 1" in run(lab, 125, command, "far").err


def test_ps_fits_the_screen_and_drops_old_jobs_first(lab, node):
    node.gpu(0, used=1 << 30)
    old = json.loads((ROOT / "tests/system/records/schema-1.json").read_text())
    for number in range(10):
        old["id"] = f"{number:08x}"
        (records(lab) / f"{old['id']}.json").write_text(json.dumps(old))
    sweep = ("--gpus=0", "--wait", "--detach", "--no-check", "--name=lr", lab.script("pass"))
    for rate in "0.1", "0.003":
        run(lab, 0, *sweep, "--config", "configs/resnet50_imagenet.yaml", "--lr", rate)
    size = {"COLUMNS": 80, "LINES": 14}
    out = run(lab, 0, "ps", env=size).out
    assert out.count("\n") == 13 and max(map(len, out.splitlines())) <= 80, out
    assert re.search(r" lr +queued #2 .* s +--lr 0.003\n", out) and "which --all lists" in out
    assert run(lab, 0, "ps", "--all", env=size).out.count("baseline") == 10
    assert run(lab, 0, "ps", env={"COLUMNS": 130}).out.count("(waits for GPU 0") == 2
    run(lab, 0, "stop", "--all")


def test_a_sweep_takes_a_line_for_each_job_at_80_columns(lab):
    script = lab.script("assert 'lr2' not in sys.argv[2], 'loss is nan'", "tools/job.py")
    for rate in 1, 2, 3:
        config = f"configs/resnet/resnet50_8xb32_imagenet_lr{rate}_cosine.py"
        lab.launch("--name=sweep", script, "--config", config, "--amp").wait()
    lines = run(lab, 0, "ps", env={"COLUMNS": 80}).out.partition("\nJOB")[2].splitlines()[1:]
    assert len(lines) == 3 and max(map(len, lines)) <= 80
    for rate, line in zip((3, 2, 1), lines, strict=True):
        assert f"lr{rate}" in line, lines
    assert "(AssertionError: loss is nan)" in lines[1]


def test_a_named_job_with_restarts_keeps_room_for_its_error(lab, node):
    script = lab.script("raise ValueError('shard 17 is empty')")
    options = ("--gpus=0,2", "--no-check", "--max-restarts=1", "--name=resnet50-sweep-lr0.01")
    lab.launch(*options, script, "--config=configs/resnet50_lr0.01.yaml").ends(1)
    assert "(ValueError: shard 17" in run(lab, 0, "ps", env={"COLUMNS": 80}).out
    wide = run(lab, 0, "ps").out
    assert "lr0.01.yaml (rank " in wide and "shard 17 is empty; 1 restart)" in wide


@pytest.mark.torch
def test_one_starved_rank_is_named_on_both_nodes_while_it_trains(lab, node):
    """The peer's GPU reads as busy, as it does in NCCL's wait."""
    node.gpu(0, load=100)
    node.gpu(1, load=20)
    plan = json.dumps({"cause": "data", "ranks": [1], "share": 0.9})
    body = f"import runpy; sys.argv[1:] = [{plan!r}]; runpy.run_path('{SLOWED}')"
    nodes = Nodes(lab, 2, body, "--python", lab.torch, "--no-check")
    launchers = [nodes.start(n, f"--gpus={n}", f"--name=node{n}") for n in range(2)]
    lab.rank_pids(2)
    wait_until(lambda: time.sleep(0.5) or show(lab, "node0")["performance"]["bottleneck"])
    said = sentences(lab, "node0")
    assert "Rank 1 spends" in said and "waiting for data. Try more DataLoader workers" in said
    assert "100% (100%)" in said and "20% (20%)" in said and "one of 2 nodes" in said
    assert all(job["steps_per_second"] > 0 for job in jobs(lab))
    lab.tell("done")
    all_end(launchers, 0)
    for performance in (nodes.report(n)["performance"] for n in range(2)):
        assert (performance["bottleneck"]["cause"], performance["bottleneck"]["ranks"]) == (
            "data",
            [1],
        )
        assert performance["steps"] == lab.read("steps0")
