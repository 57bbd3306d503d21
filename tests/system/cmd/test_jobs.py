"""--detach, --name, --time-limit, exec, ps, logs, stacks, stop and the jobs' records."""

import json
import os
import pty
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
from fake_node import GIB
from jobs import detach, jobs, records, run
from lab import (
    FAKE_LIBRARIES,
    GPULAUNCH,
    SUSPENDABLE,
    free_port,
    state,
    wait_until,
)
from server import Server, own_uuids

DAY = 86400
FIXTURES = Path(__file__).parents[1] / "records"


def plant(lab, number, age=0, **fields):
    record = json.loads((FIXTURES / "schema-1.json").read_text()) | {"id": f"{number:08x}"} | fields
    file = records(lab) / f"{record['id']}.json"
    file.write_text(json.dumps(record))
    os.utime(file, (time.time() - age,) * 2)
    return file


def test_a_detached_job_from_its_start_to_its_stop(lab, node):
    own_uuids(node)
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit()))
        print("stdin:", repr(sys.stdin.read()))
        fork(f"loader{RANK}", daemon=True)
        idle()
    """
    job = detach(lab, body, "--gpus", "1,2", "--name", "résnet 50", *FAKE_LIBRARIES)
    assert "all-reduce verified" in lab.jobs[0].err and "starting 2 ranks" in lab.jobs[0].err
    (seen,) = jobs(lab)
    assert seen.items() >= {
        "id": job, "name": "résnet 50", "state": "running", "gpus": [1, 2], "exit_code": None,
        "command": ["train.py"], "folder": str(lab.path),
    }.items()  # fmt: skip
    lab.rank_pids(2)
    follower = lab.launch("logs", job[:4], "-f")
    wait_until(lambda: follower.out.count("''") == 2)
    assert re.search(f"{job} +résnet 50 +running +1,2 .* train.py", run(lab, 0, "ps").out)
    follower.signal(signal.SIGSTOP)  # at its exit, the leak check starts one more process
    run(lab, 0, "stop", "résnet 50")
    assert set(lab.processes()) == {follower.pid}
    follower.signal(signal.SIGCONT)
    assert "saved" in follower.ends(0).out and follower.out == run(lab, 0, "logs").out
    (seen,) = jobs(lab)
    assert (seen["state"], seen["exit_code"]) == ("stopped", 143) and seen["ended"] >= seen[
        "started"
    ]
    assert "had already ended" in run(lab, 0, "stop", job).err
    assert "no running job" in run(lab, 2, "stop").err
    modes = {file.stat().st_mode & 0o777 for file in records(lab).iterdir()}
    assert modes == {0o600} and records(lab).stat().st_mode & 0o777 == 0o700


def test_a_detached_job_survives_its_terminal(lab):
    master, slave = pty.openpty()
    script = lab.script("note('rank0'); wait_for('go'); print('still here')")
    line = '"$0" --detach "$1" >id; touch returned; sleep 1000'
    command = ("setsid", "--ctty", "bash", "-c", line, GPULAUNCH, script)
    shell = lab.spawn(*command, stdin=slave, stdout=slave, stderr=slave, start_new_session=False)
    wait_until(lambda: lab.has("returned"))
    os.close(slave)
    os.close(master)
    assert shell.wait() == -signal.SIGHUP
    lab.tell("go")
    assert "still here" in run(lab, 0, "logs", "-f").out and jobs(lab)[0]["state"] == "succeeded"


def test_a_detached_start_that_fails_is_shown_with_its_code(lab, node):
    job = lab.launch("--detach", "absent.py").ends(127)
    assert (
        "cannot open the script" in job.err and job.out == "" and not list(records(lab).iterdir())
    )
    broken = lab.write("broken", "#!/no/such/shell\n", executable=True)
    assert "#! line" in lab.launch("exec", "--detach", "--no-check", broken).ends(127).err
    node.fault("ncclAllReduce", 1)
    job = lab.launch("--detach", "--gpus", "0,1", *FAKE_LIBRARIES, lab.script("idle()")).ends(125)
    assert "check failed" in job.err and job.out == "" and jobs(lab)[0]["cause"]["kind"] == "check"


def test_ctrl_c_before_a_detached_start_ends_the_job(lab, node):
    node.fault("ncclAllReduce", "hang")
    job = lab.launch("--detach", "--gpus", "0,1", *FAKE_LIBRARIES, lab.script("idle()"))
    wait_until(lambda: node.fault_played)
    assert "it is starting" in run(lab, 1, "stacks").err
    job.signal(signal.SIGINT)
    assert job.ends(130).out == ""


def test_detach_returns_once_the_job_is_queued(lab, node):
    own_uuids(node).gpu(0, used=GIB)
    first = detach(lab, "print('ran')", "--gpus", "0", "--wait", "--no-check")
    second = detach(lab, "print('ran')", "--gpus", "0", "--wait", "--no-check")
    assert lab.jobs[0].err == f"gpulaunch: queued {first}: place 1, needs GPU 0 to be idle\n"
    assert [(job["state"], job["gpus"]) for job in jobs(lab)] == [("queued", [])] * 2
    assert re.search(r"queued #1 .*\(waits for GPU 0 to be idle\)", run(lab, 0, "ps").out)
    said = run(lab, 2, "stop").err
    assert first in said and second in said
    run(lab, 2, "stop", first, "misspelt")
    run(lab, 0, "stop", second)
    node.gpu(0, used=0)
    assert "ran\n" in run(lab, 0, "logs", "-f", first).out
    assert {job["id"]: job["exit_code"] for job in jobs(lab)} == {first: 0, second: 143}


def test_stop_waits_for_the_grace_and_reaches_a_suspended_job(lab):
    body = "ignore(signal.SIGTERM); idle()"
    job = lab.ranks(1, body, "--shutdown-timeout", "0.5", **SUSPENDABLE)
    rank = lab.read("rank0")
    job.signal(signal.SIGTSTP)
    wait_until(lambda: state(rank) == "T" and jobs(lab))
    run(lab, 0, "stop")
    assert not state(rank)
    job.signal(signal.SIGCONT)
    assert "as gpulaunch stop asked" in job.ends(143).err


def test_the_time_limit_ends_a_job_gracefully_and_for_good(lab):
    save = "trap 'echo saved; exit' TERM; touch ready; while :; do sleep 0.05; done"
    options = ("--time-limit", "1", "--max-restarts", "3", "--report", "report.json")
    job = lab.launch(*options, "--no-python", "sh", "-c", save).ends(124)
    assert job.out == "saved\n" and "--time-limit ended the job after 1 s" in job.err
    assert (lab.report["cause"]["kind"], lab.report["attempts"]) == ("time-limit", 1)
    assert "(--time-limit ended the job after 1 s)" in run(lab, 0, "ps").out
    lab.launch("--time-limit", "1h", "--no-python", "true").ends(0)


def test_the_time_limit_spans_restarts(lab):
    options = ("--time-limit", "0.5", "--max-restarts", "100000", "--report", "report.json")
    lab.launch(*options, "--no-python", "sh", "-c", "sleep 0.1; false").ends(124)
    assert lab.report["cause"]["kind"] == "time-limit"


def test_exec_sets_no_rank_variables_and_passes_its_words_unchanged(lab, node):
    script = lab.script("note('seen', [dict(os.environ), sys.argv[1:]]); fork('child', daemon=True); sys.exit(3)")  # fmt: skip
    words = ["--", "$$", "${local_rank}", "--gpus", ""]
    cluster = {"PET_NNODES": "4", "PET_TEE": "9", "SLURM_NNODES": "4", "SLURM_JOB_ID": "1"}
    options = ("--gpus", "1,2", *FAKE_LIBRARIES)
    job = lab.launch("exec", *options, "--", "python3", script, *words, env=cluster).ends(3)
    env, args = lab.read("seen")
    assert args == words and env["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert not [name for name in env if re.search("RANK|WORLD|MASTER|TORCH|OMP", name)]
    assert "all-reduce verified on GPUs 1,2" in job.err and node.touched == [1, 2]
    assert "exec does not take --nnodes" in lab.launch("exec", "--nnodes", "2", "true").ends(2).err
    assert "no command" in lab.launch("exec").ends(2).err
    lab.launch("exec", "no-such-program").ends(127)


@pytest.mark.torch("1.13")
def test_exec_contains_a_real_torchrun(lab):
    lab.write("dist_train.sh", '"$1" -m torch.distributed.run --master_port=$3 --nproc_per_node=2 "$2"\n')  # fmt: skip
    job = lab.launch("exec", "bash", "dist_train.sh", lab.torch, lab.script("idle()"), free_port())
    ranks = lab.rank_pids(2)
    out = run(lab, 0, "stacks").out
    assert all(f"pid {pid} " in out for pid in ranks)
    job.signal(signal.SIGKILL)
    wait_until(lambda: not lab.processes())
    assert jobs(lab)[0]["state"] == "lost"


@pytest.mark.torch
def test_stacks_groups_the_ranks_and_does_no_harm(lab):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        note(f"rank{RANK}")
        if RANK == 1:
            wait_for("go")
        dist.barrier()
        dist.destroy_process_group()
    """
    job = lab.ranks(3, body, "--python", lab.torch)
    lab.rank_pids(3)

    def grouped():
        out = run(lab, 0, "stacks").out
        return "ranks 0,2: waiting in barrier" in out and out

    assert re.search(r'rank 1: not in a collective\n.*train.py:\d+ .*wait_for\("go"\)', wait_until(grouped))  # fmt: skip
    lab.tell("go")
    assert "warning" not in job.ends(0).err
    assert "no running job" in run(lab, 2, "stacks").err


def test_logs_of_jobs_that_were_not_detached(lab):
    say = lab.script("print(f'out{RANK}')")
    lab.launch("--name", "nohup", say).ends(0)
    assert "out0\n" in run(lab, 0, "logs", "nohup").out
    for name, options in ("teed", "--nproc-per-node 2 --tee 3 --log-dir logs"), ("piped", ""):
        lab.spawn("sh", "-c", f'"$0" --name {name} {options} {say} 2>&1 | cat', GPULAUNCH).ends(0)
    assert run(lab, 0, "logs", "teed").out == "out0\nout1\n"
    assert "--detach keeps it" in run(lab, 1, "logs", "piped").err
    assert "you have no job 'other'" in run(lab, 2, "logs", "other").err


def test_ps_without_a_driver_or_jobs(lab):
    assert re.fullmatch(
        "No GPUs: (.+\n)+\nYou have no recorded jobs.\n", lab.launch("ps").ends(0).out
    )
    assert json.loads(run(lab, 0, "ps", "--json").out).items() >= {"schema": 1, "gpus": [], "jobs": []}.items()  # fmt: skip


def test_ps_shows_each_gpu(lab, node):
    own_uuids(node).gpu(1, load=87, processes=[{"pid": 4000000, "bytes": 12 * GIB}])
    node.fault("nvmlDeviceGetUUID", 15, on=3)
    server = Server(lab, node)  # other tests' processes hold device files with the same numbers
    lines = server.run(0, "ps").out.splitlines()
    assert lines[1].split() == ["0", "idle", "0.0/16.0", "?"] and "GPU is lost" in lines[4]
    assert lines[2].split()[:6] == ["1", "busy", "12.0/16.0", "87%", "?", "4000000"]
    gpus = server.ps()["gpus"]
    assert [gpu["idle"] for gpu in gpus] == [True, False, True, False]
    assert (
        gpus[1]["processes"][0].items() >= {"pid": 4000000, "user": None, "leftover": False}.items()
    )


def test_users_text_stays_text_and_the_secret_stays_out(lab):
    name = '"%s\x1b[2J\n名'
    command = ["true", os.fsdecode(b"\xff"), "--key=hunter2"]
    run(lab, 0, "exec", "--quiet", "--name", name, *command, env={"GPULAUNCH_SECRET": "hunter2"})
    (job,) = jobs(lab)
    assert job["name"] == name and job["command"] == ["true", "\ufffd", "--key=(secret)"]
    assert '"%s\\x1b[2J 名' in run(lab, 0, "ps").out
    assert not [file for file in records(lab).iterdir() if b"hunter2" in file.read_bytes()]


def test_records_of_every_release_stay_readable_and_ours_has_their_fields(lab):
    lab.launch("--no-python", "false").ends(1)
    (ours,) = [json.loads(file.read_text()) for file in records(lab).glob("*.json")]
    assert not {"survivors", "cut_off", "bytes"} & set(ours)
    for fixture in FIXTURES.glob("*.json"):
        record = json.loads(fixture.read_text())
        assert set(record) <= set(ours)
        shutil.copy(fixture, records(lab) / f"{record['id']}.json")
        (job,) = [job for job in jobs(lab) if job["id"] == record["id"]]
        assert all(
            job[key] == record[key] for key in ("name", "state", "gpus", "exit_code", "cause")
        )
    assert re.search(
        r"baseline +failed +1,2 on gpu-server .*rank 1: exited with code 3", run(lab, 0, "ps").out
    )


def test_records_after_a_reboot_and_from_other_hosts(lab):
    live = {"state": "running", "ended": None, "exit_code": None, "cause": None}
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    plant(lab, 1, uptime + 100, host=socket.gethostname(), name="rebooted", **live)
    plant(lab, 2, name="elsewhere", **live)
    plant(lab, 3, DAY, name="silent", **live)
    states = {job["name"]: job["state"] for job in jobs(lab)}
    assert states == {"rebooted": "lost", "elsewhere": "running", "silent": "unknown"}
    assert "started on gpu-server" in run(lab, 125, "stop", "elsewhere").err
    assert "3 jobs have an id with this prefix" in run(lab, 2, "stop", "0000").err


def test_damaged_records_stop_nothing(lab):
    good = plant(lab, 1).read_text()
    for number, text in enumerate(["", good[:50], "[1]", "\0" * 99, '{"schema": 99}'], 2):
        (records(lab) / f"{number:08x}.json").write_text(text)
    os.mkfifo(records(lab) / "0000000f.json")
    plant(
        lab, 16, gpus=["x", -1], command=7, name=[], created="now", ended=1e300, cause=3, output=1
    )
    assert "warning" not in lab.launch("--no-python", "true").ends(0).err
    assert len(jobs(lab)) == 3 and "00000010" in run(lab, 0, "ps").out


def test_an_unwritable_folder_stops_no_launch(lab):
    env = {"GPULAUNCH_STATE_DIR": lab.write("file", "") / "state"}
    assert "cannot keep a record" in lab.launch("--no-python", "true", env=env).ends(0).err
    job = detach(lab, "print('kept'); idle()", env=env)
    lab.read("rank0")
    assert f"gpulaunch-{job}.log" in lab.jobs[-1].err
    lab.launch("stop", job, env=env).ends(0)
    assert "kept" in (lab.path / f"gpulaunch-{job}.log").read_text()


def test_pruning(lab):
    chosen = lab.write("logs/run/attempt_0/0/stdout.log", "mine")
    os.utime(chosen, (0, 0))
    old = plant(lab, 5000, 31 * DAY, log_folder=str(lab.path / "logs/run"), output=[str(chosen)])
    detached = plant(lab, 5001, 400 * DAY)
    shutil.copy2(detached, detached.with_suffix(".log"))
    old.with_suffix(".log").touch()
    os.utime(old.with_suffix(".log"), (0, 0))
    many = [plant(lab, number, 60 + number) for number in range(1005)]
    lab.launch("--no-python", "true").ends(0)
    assert [file.exists() for file in many] == [True] * 999 + [False] * 6
    assert not list(records(lab).glob(f"{old.stem}*")) and chosen.exists()
    assert detached.exists() and detached.with_suffix(".log").exists()
    assert len(jobs(lab)) == 10 and len(jobs(lab, "--all")) == 1001


@pytest.mark.parametrize("command", ["exec", "ps", "logs", "stacks", "stop", "clean"])
def test_each_command_has_help_and_completion(lab, command):
    text = lab.launch(command, "--help").ends(0).out
    assert text == lab.launch("help", command).ends(0).out
    assert f"Usage: gpulaunch {command}" in text and max(map(len, text.splitlines())) < 80
    line = f"""eval "$("$0" --print-completion bash)"
        COMP_CWORD=1 && _gpulaunch gpulaunch {command[:-1]} && echo "${{COMPREPLY[@]}}"
        COMP_WORDS=(gpulaunch {command}) && _gpulaunch gpulaunch -- && echo "${{COMPREPLY[@]}}" """
    commands, options = lab.spawn("bash", "-c", line, GPULAUNCH).ends(0).out.splitlines()
    assert command in commands.split()
    assert options.split() == re.findall(r"^  (?:-., )?(--[a-z-]+)", text, re.M)


def test_stop_does_not_let_a_queued_job_start_on_the_way(lab, node):
    own_uuids(node)
    first = detach(lab, "idle()", "--no-check", "--gpus=0")
    lab.read("rank0")
    queued = detach(lab, "note('ran')", "--no-check", "--gpus=0", "--wait")
    slow = lab.script("ignore(signal.SIGTERM); note('slow'); forever()", "slow.py")
    run(lab, 0, "--detach", "--no-check", "--gpus=1", "--name=slow", "--shutdown-timeout=2", slow)
    lab.read("slow")
    run(lab, 0, "stop", first, "slow", queued)
    assert not lab.has("ran") and {job["state"] for job in jobs(lab)} == {"stopped"}


def test_logs_warns_of_a_reused_file_and_adds_what_went_to_a_pipe(lab):
    launch = f"{GPULAUNCH} --no-python"
    lines = f"""{launch} --name first echo 1 >train.log 2>&1; {launch} --name second echo 2 >train.log 2>&1
        {launch} --name teed --tee 3 --log-dir logs printf 'ke%s' pt 2>err.log | cat"""
    lab.spawn("sh", "-c", lines).ends(0)
    assert "may be another job's output" in run(lab, 0, "logs", "first").err
    assert run(lab, 0, "logs", "second").err == ""
    assert "kept" in run(lab, 0, "logs", "teed").out


def test_exec_hands_the_secret_to_a_launcher_inside_it(lab):
    job = run(lab, 0, "exec", "printenv", "GPULAUNCH_SECRET", env={"GPULAUNCH_SECRET": "sesame"})
    assert job.out == "sesame\n"


def test_of_the_nodes_that_share_a_home_and_a_name_this_one_is_meant(lab):
    own = detach(lab, "idle()", "--name=big")
    plant(lab, 5, name="big", state="running", host="gpu02", place="elsewhere", ended=None)
    assert f"job {own} (big) has ended" in run(lab, 0, "stop", "big").err
