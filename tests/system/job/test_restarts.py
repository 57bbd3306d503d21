"""--max-restarts and --restart-args."""

import random
import signal

import pytest
from fake_node import GIB
from jobs import records
from lab import ROOT, state, wait_until
from nodes import Nodes, all_end

ATTEMPT = "attempt = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"


def test_each_attempt_has_its_own_logs_and_no_old_processes(lab):
    body = ATTEMPT + (
        "print(attempt, os.environ['MASTER_PORT'], os.environ['TORCHELASTIC_RUN_ID'])\n"
        "assert not attempt or not os.path.exists('/proc/' + open(f'daemon{attempt - 1}').read())\n"
        "if attempt < 2: fork(f'daemon{attempt}', daemon=True); sys.exit(3)"
    )
    job = lab.ranks(1, body, "--max-restarts", 5, "-r1", "--log-dir", "logs").ends(0)
    seen = [
        (lab.path / f"logs/latest/attempt_{i}/0/stdout.log").read_text().split() for i in range(3)
    ]
    assert seen == [[str(i), *seen[0][1:]] for i in range(3)]
    assert (lab.report["attempts"], lab.report["cause"]) == (
        3,
        None,
    ) and "restart 2 of 5" in job.err


def test_the_budget_ends(lab):
    lab.ranks(2, ATTEMPT + "sys.exit(10 + attempt)", "--max-restarts", 2).ends(12)
    assert lab.report["attempts"] == 3


def test_a_signal_ends_the_restarts(lab):
    job = lab.ranks(
        2, "ignore(signal.SIGTERM); note(f'rank{RANK}'); wait_for('go')", "--max-restarts", 9
    )
    lab.kill(lab.rank_pids(2)[0])
    job.says("waiting up to")
    job.signal(signal.SIGINT)
    job.says("Ctrl-C again")
    lab.tell("go")
    job.ends(137)
    assert lab.report["attempts"] == 1


def test_a_hung_attempt_is_restarted(lab):
    body = ATTEMPT + "if not attempt: os.utime(os.environ['GPULAUNCH_HEARTBEAT_FILE']); forever()"
    assert (
        "--hang-timeout ended"
        in lab.ranks(1, body, "--max-restarts", 1, "--hang-timeout", "0.3").ends(0).err
    )


def test_gpus_get_their_memory_back_and_are_checked_again(lab, node):
    job = lab.ranks(2, "idle()", "--gpus", "1,2", "--max-restarts", 1)
    first, second = lab.rank_pids(2)
    node.gpu(1, used=4 * GIB)
    node.fault("sum", 1, on=1)
    lab.kill(first)
    wait_until(lambda: not state(second))
    node.gpu(1, used=0)
    assert "GPU 1 failed while running the first all-reduce" in job.ends(125).err
    assert lab.report["attempts"] == 1


@pytest.mark.torch("newest", "1.13")
def test_a_late_rank_meets_a_fresh_store(lab):
    body = ATTEMPT + (
        "store = dist.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']), None, False)\n"
        "if RANK: note(f'seen{attempt}', store.add('visits', 1))\n"
        "dist.init_process_group('gloo'); dist.barrier()\n"
        "if not attempt: sys.exit(1)\n"
        "dist.destroy_process_group()"
    )
    lab.torch_ranks(2, body, "--max-restarts", 1).ends(0)
    assert lab.read("seen1") == 1


@pytest.mark.torch("newest", "1.13")
def test_training_killed_at_random_points_reaches_the_same_weights(lab):
    def train(name):
        options = (
            "--python",
            lab.torch,
            "--nproc-per-node",
            2,
            "--max-restarts",
            2,
            "--report",
            "report.json",
        )
        return lab.launch(*options, lab.script("""
            import runpy
            sys.path.insert(0, os.environ["SAMPLES"])
            from train_ddp import Trainer
            step, attempt = Trainer.step, os.environ["TORCHELASTIC_RESTART_COUNT"]
            def risky(self, number):
                if f"{attempt}:{RANK}:{number}" in os.environ["KILLS"].split():
                    import threading
                    threading.Timer(0.001, os.kill, (os.getpid(), 9)).start()
                return step(self, number)
            Trainer.step = risky
            runpy.run_module("resume_ddp", run_name="__main__")
        """), "--checkpoint", name, env={"SAMPLES": ROOT / "samples", "KILLS": kills if name == "hurt.pt" else ""})  # fmt: skip

    chance = random.Random(1)
    kills = f"0:{chance.randrange(2)}:{chance.randrange(30, 150)} 1:{chance.randrange(2)}:{chance.randrange(200, 330)}"
    train("calm.pt").ends(0)
    train("hurt.pt").ends(0)
    assert lab.report["attempts"] == 3
    compare = "import torch; a, b = (torch.load(n)['network'] for n in ('calm.pt', 'hurt.pt')); assert all(a[k].equal(b[k]) for k in a)"
    lab.spawn(lab.torch, "-c", compare).ends(0)


def test_restart_args_are_added_from_the_second_attempt_on(lab, node):
    body = ATTEMPT + "note(f'{attempt}.{RANK}', sys.argv[1:]); wait_for(f'{attempt}.{1 - RANK}')\n"
    script = lab.script(body + "sys.exit(attempt < 2)")
    added = "--resume 'a b' $(id) ${local_rank} --password hunter2hunter2"
    options = ("--gpus=1,2", "--max-restarts=2", "--name=a", "--restart-args", added, script, "x")
    dry = lab.launch("--dry-run", *options).ends(0)
    assert "resume" not in dry.out and "each command ends with --resume 'a b'" in dry.err
    job = lab.launch(*options).ends(0)
    later = ["x", "--resume", "a b", "$(id)", "1", "--password", "hunter2hunter2"]
    assert [lab.read(f"{attempt}.1") for attempt in range(3)] == [["x"], later, later]
    again = lab.launch("rerun", "a").ends(2)
    kept = "".join(file.read_text() for file in records(lab).iterdir())
    assert "hunter2" not in dry.err + job.err + again.out + kept and "(secret)" in again.out


def test_restart_args_that_cannot_work_say_so(lab):
    script = lab.script("pass")
    assert "without --max-restarts" in lab.launch("--restart-args", "--resume", script).ends(0).err
    assert "not closed" in lab.launch("--restart-args=it's", script).ends(2).err
    assert "does not take" in lab.launch("exec", "--restart-args=x", "true").ends(2).err


def test_a_node_that_joins_an_elastic_job_gets_the_restart_args_too(lab):
    body = """
        note(f"{os.environ['NAME']}.of{os.environ['WORLD_SIZE']}", sys.argv[1:])
        wait_for("done")
    """
    options = ("--restart-args=--resume", "--rdzv-conf=last_call_timeout=0")
    nodes = Nodes(lab, "1:2", body, *options, backend="c10d")
    first = nodes.host()
    assert lab.read("n0.of1") == []
    second = nodes.start(1)
    assert lab.read("n0.of2") == lab.read("n1.of2") == ["--resume"]
    lab.tell("done")
    all_end([first, second], 0)
    assert "does nothing" not in first.err
