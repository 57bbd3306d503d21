"""The trainers that the command of `exec` starts."""

import pytest
from fake_node import GIB
from lab import wait_until
from server import Server


@pytest.fixture
def server(lab, node):
    return Server(lab, node)


def trainer(lab, name, gpu, then, memory=0):
    body = f"from gpu_user import *\nhold({gpu}, memory={memory}); note({name!r})\n{then}"
    return f"python3 {lab.script(body, name + '.py')}"


@pytest.mark.parametrize(("end", "code"), [("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)])
def test_a_trainer_that_fails_fails_the_job_and_stops_no_other(lab, server, end, code):
    bad = trainer(lab, "bad", 0, f"wait_for('go'); {end}")
    good = trainer(lab, "good", 1, "wait_for('done'); note('finished')")
    line = f"{bad} & {good} & until [ -e bad -a -e good ]; do sleep 0.01; done"
    job = server.launch("exec", "--no-check", "--report=report.json", "sh", "-c", line)
    job.says("the command is done")
    lab.tell("go")
    job.says(r"bad.py\), which the command left in the background and which held a GPU")
    lab.tell("done")
    job.ends(code, alone=False)
    assert lab.has("finished") and "bad.py" in lab.report["cause"]["message"]


def test_a_trainer_that_the_user_has_stopped_is_no_failure(lab, server):
    job = server.launch("exec", "--no-check", "sh", "-c", trainer(lab, "t", 0, "forever()") + " &")
    job.says("the command is done")
    server.shell(f"kill {lab.read('t')}")
    assert "warning" not in job.ends(0, alone=False).err


@pytest.mark.parametrize("nvml_shows_it", [True, False])
def test_a_gpu_outside_the_jobs_own_is_named(lab, server, nvml_shows_it):
    own = trainer(lab, "own", 2, "wait_for('go')", GIB)
    astray = [trainer(lab, f"astray{n}", n, "wait_for('go')", GIB * nvml_shows_it) for n in (0, 1)]
    line = f"{own} & export CUDA_VISIBLE_DEVICES=0,1; {' & '.join(astray)}; wait"
    job = server.launch("exec", "--no-check", "--gpus=2,3", "sh", "-c", line)
    job.says(
        r"astray(.).py\) has taken GPU \1, but the job has only GPUs 2,3\n.*changed .* to '0,1'; DeepSpeed"
    )
    wait_until(lambda: lab.has("astray0") and lab.has("astray1"))
    lab.tell("go")
    assert job.ends(0, alone=False).err.count("has taken") == 1


def test_a_rank_that_takes_another_gpu_is_named_and_a_neighbour_is_not(lab, server):
    server.spawn(*trainer(lab, "neighbour", 1, "forever()", GIB).split())
    wait_until(lambda: lab.has("neighbour"))
    job = server.launch(
        "--no-check", "--gpus=2", trainer(lab, "r", 3, "wait_for('go')", GIB).split()[1]
    )
    job.says(r"r.py\) has taken GPU 3.*\n.*its script probably sets")
    lab.tell("go")
    assert job.ends(0, alone=False).err.count("has taken") == 1


def test_a_server_that_answers_the_commands_kill_with_an_error_is_no_failure(lab, server):
    then = "signal.signal(signal.SIGTERM, lambda *_: (wait_for('go'), sys.exit(1))); note('up'); forever()"
    line = f"{trainer(lab, 's', 0, then)} & until [ -e up ]; do sleep 0.01; done; kill $!"
    job = server.launch("exec", "--no-check", "sh", "-c", line)
    job.says("the command is done")
    lab.tell("go")
    assert "exited with code 1" in job.ends(0, alone=False).err


def test_a_server_that_gets_sigkill_soon_after_sigterm_is_no_failure(lab, server):
    then = "signal.signal(signal.SIGTERM, lambda *_: None); note('up'); forever()"
    line = f"{trainer(lab, 's', 0, then, GIB)} & until [ -e done ]; do sleep 0.01; done; kill $!"
    job = server.launch("exec", "--no-check", "--gpus=2", "sh", "-c", line)
    job.says("has taken GPU 0")
    wait_until(lambda: lab.has("up"))
    lab.tell("done")
    job.says("the command is done")
    server.kill(lab.read("s"))
    job.ends(0, alone=False)


def test_a_server_that_the_command_kills_as_it_ends_is_no_failure(lab, server):
    then = "big = bytearray(b'x') * 2**28; note('up'); forever()"
    line = f"{trainer(lab, 's', 0, then)} & until [ -e up ]; do sleep 0.01; done; kill -9 $!"
    job = server.launch("exec", "--no-check", "sh", "-c", line)
    assert "warning" not in job.ends(0, alone=False).err


def test_a_trainer_that_the_oom_killer_ends_while_the_command_runs_fails_the_job(lab, server):
    vmstat = lab.write("vmstat", "nr_free_pages 1\noom_kill 0\n")
    server.shell("mount --bind vmstat /proc/vmstat && mount -t tmpfs none /sys/fs/cgroup")
    bad = trainer(lab, "bad", 0, "forever()", GIB)
    line = f"(CUDA_VISIBLE_DEVICES=0 {bad} &); until [ -e done ]; do sleep 0.01; done"
    job = server.launch("exec", "--no-check", "--gpus=2", "sh", "-c", line)
    job.says("has taken GPU 0")
    vmstat.write_text("nr_free_pages 1\noom_kill 1\n")
    server.kill(lab.read("bad"))
    job.says("held a GPU, was killed by SIGKILL")
    lab.tell("done")
    job.ends(137, alone=False)
