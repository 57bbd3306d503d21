"""wait, rerun, stop --all, logs -n, logs --all and ps NAME."""

import json
import re
import signal
import subprocess
import sys

import pytest
from jobs import detach, jobs, records, run, show
from lab import GPULAUNCH, ROOT, wait_until
from server import own_uuids

TOLD = "wait_for(os.environ['UNTIL']); sys.exit(int(os.environ['CODE']))"
NOTE_ALL = "note('seen', dict(os.environ, ARGS=sys.argv[1:], CWD=os.getcwd(), BY=sys.executable))"


def told(lab, name, until, code):
    return detach(lab, TOLD, f"--name={name}", env={"UNTIL": until, "CODE": code})


def states(lab, *args):
    return sorted((job["name"], job["state"]) for job in jobs(lab, *args))


def test_wait_gives_the_first_code_that_is_not_zero(lab):
    ids = [told(lab, "sweep", until, code) for until, code in [("1", 0), ("3", 3), ("2", 4)]]
    told(lab, "other", "never", 0)
    waiting = lab.launch("wait", "sweep")
    waiting.says("waiting for 3 jobs")
    lab.tell("1")
    lab.tell("2")
    run(lab, 4, "wait", ids[2])
    assert waiting.running
    lab.tell("3")
    assert f"job {ids[2]} (sweep) ended with exit code 4" in waiting.ends(3, alone=False).err
    run(lab, 4, "wait", ids[0], ids[2][:4], ids[1])
    run(lab, 3, "wait", "sweep")
    assert "no job 'swep'" in run(lab, 2, "wait", "other", "swep").err
    run(lab, 0, "stop", "other")
    run(lab, 143, "wait", "other")
    assert "no job on this host" in run(lab, 0, "wait").err


def test_wait_does_not_take_a_lost_job_for_a_success(lab):
    job = lab.ranks(1, "idle()", "--name=a")
    lab.rank_pids(1)
    waiting = lab.launch("wait", wait_until(lambda: jobs(lab))[0]["id"])
    job.signal(signal.SIGKILL)
    assert "is lost" in waiting.ends(125, alone=False).err


def test_wait_inside_a_job_does_not_wait_for_that_job(lab):
    assert "no other job" in lab.launch("exec", GPULAUNCH, "wait").ends(0).err


def test_stop_all_starts_no_queued_job(lab, node):
    own_uuids(node)
    body = "note(os.environ['GPULAUNCH_JOB_ID']); forever()"
    options = ("--gpus=0", "--wait", "--no-check", "--name=sweep")
    ids = [detach(lab, body, *options) for _ in range(4)]
    other = detach(lab, body, "--name=other")
    assert "no job named 'swep'" in run(lab, 2, "stop", "--all", "swep").err
    assert "one name" in run(lab, 2, "stop", "--all", "sweep", "other").err
    assert "give the id of one" in run(lab, 2, "stop", env={"GPULAUNCH_ALL": 1}).err
    assert states(lab, "sweep") == [("sweep", "queued")] * 3 + [("sweep", "running")]
    run(lab, 0, "stop", "--all", "ｓweep\r")
    assert states(lab) == [("other", "running")] + [("sweep", "stopped")] * 4
    assert not any(lab.has(job) for job in ids[1:])
    assert "already ended" in run(lab, 0, "stop", "sweep", "--all").err
    assert other in run(lab, 0, "stop", "--all").err
    assert "no job on this host" in lab.launch("stop", "-a").ends(0, alone=False).err
    assert "no job named 'swep'" in run(lab, 2, "ps", "swep").err


@pytest.mark.parametrize(
    "text", ["", "a", "a\n", "\n\n\n", "a\nb\nc", ("x" * 50000 + "\n") * 4], ids=len
)
def test_logs_n_is_as_tail(lab, text):
    job = lab.launch("--no-python", "true", stderr=subprocess.DEVNULL).ends(0)
    job.out_file.write_text(text)
    for count in (0, 1, 2, 9):
        tail = subprocess.check_output(["tail", "-n", str(count), job.out_file], text=True)
        assert run(lab, 0, "logs", f"-n{count}").out == tail


def test_logs_n_then_follows(lab):
    detach(
        lab, "print('a\\nb', flush=True); note('printed'); wait_for('go'); print('c')", "--quiet"
    )
    lab.read("printed")
    wait_until(lambda: run(lab, 0, "logs").out == "a\nb\n")
    follower = lab.launch("logs", "-f", "-n", "1")
    wait_until(lambda: follower.out)
    lab.tell("go")
    assert follower.ends(0, alone=False).out == "b\nc\n"
    assert "'x'" in run(lab, 2, "logs", "-n", "x").err


def test_rerun_has_the_recorded_options_and_the_present_environment(lab, node):
    words = ["--", "-x", "a b", "", "\udcff"]
    lab.script(NOTE_ALL)
    options = (
        "--gpus",
        "1,",
        "2",
        "--no-check",
        "--role=a",
        "--name=first",
        "-t3",
        "--log-dir=logs",
    )
    lab.launch(*options, "--", "train.py", *words, env={"OLD": 1}).ends(0)
    before = lab.read("seen")
    assert before["ARGS"] == words
    (lab.path / "elsewhere").mkdir()
    other = {"cwd": lab.path / "elsewhere", "env": {"NEW": 1, "PYTHON_EXEC": sys.executable}}
    lab.launch("rerun", "first", "--role", "b", "--report=r.json", **other).ends(0)
    after = lab.read("seen")
    for key in ("ARGS", "CWD", "BY", "CUDA_VISIBLE_DEVICES", "WORLD_SIZE"):
        assert after[key] == before[key]
    assert (after["ROLE_NAME"], after["NEW"], "OLD" in after) == ("b", "1", False)
    assert lab.has("elsewhere/r.json") and len(jobs(lab, "first")) == 2
    lab.launch("rerun", "--gpus", "3", show(lab)["id"]).ends(0)
    assert [lab.read("seen")[key] for key in ("CUDA_VISIBLE_DEVICES", "ROLE_NAME")] == ["3", "b"]


@pytest.mark.parametrize(
    "launch",
    [
        ["-m", "train"],
        ["exec", "python3", "train.py", "--"],
        ["--no-python", "python3", "train.py"],
    ],
)
def test_rerun_of_other_kinds_of_launch(lab, launch):
    lab.script("print(sys.argv[1:], 'RANK' in os.environ)")
    first = lab.launch(*launch, "-m").ends(0)
    assert lab.launch("rerun", show(lab)["id"]).ends(0).out == first.out


def test_rerun_asks_for_a_hidden_secret(lab):
    lab.launch("--name=a", lab.script(NOTE_ALL), "--api-key", "hunter2hunter2").ends(0)
    (lab.path / "seen").unlink()
    job = lab.launch("rerun", "a").ends(2)
    assert "secret" in job.err and not lab.has("seen")
    line = job.out.replace("(secret)", "again")
    lab.spawn("sh", "-c", line, env={"PATH": f"{GPULAUNCH.parent}:/bin"}, cwd="/").ends(0)
    assert lab.read("seen")["ARGS"] == ["--api-key", "again"]
    lab.launch("--name=b", "--notify=true --password hunter2hunter2", "train.py").ends(0)
    assert "hunter2" not in "".join(file.read_text() for file in records(lab).glob("*.json"))
    lab.launch("rerun", "b").ends(2)
    lab.launch("rerun", "--notify=true", "b").ends(0)


def test_rerun_of_a_record_of_the_first_release(lab):
    text = (ROOT / "tests/system/records/schema-1.json").read_text()
    old = json.loads(text)
    (records(lab) / f"{old['id']}.json").write_text(text)
    job = lab.launch("rerun", old["id"]).ends(2)
    assert "has no options" in job.err and old["command"][0] in job.out and old["folder"] in job.out


def test_what_rerun_refuses(lab, node):
    assert "one job" in run(lab, 2, "rerun").err
    detach(lab, "wait_for('go')", "--name=a", "--no-check", env={"CUDA_VISIBLE_DEVICES": 2})
    assert "still running" in run(lab, 2, "rerun", "a").err
    lab.tell("go")
    run(lab, 0, "wait")
    assert "CUDA_VISIBLE_DEVICES, which is not set now" in run(lab, 2, "rerun", "a").err
    run(lab, 0, "wait", run(lab, 0, "rerun", "--gpus=1", "a").out.strip())
    (lab.path / "gone").mkdir()
    run(lab, 0, "--name=b", "--no-check", "--no-python", "true", cwd=lab.path / "gone")
    (lab.path / "gone").rmdir()
    assert "cannot enter" in run(lab, 2, "rerun", "b").err


# It fails if its first argument is "bad", unless --fixed follows.
MEMBER = """
    print("loss of", *sys.argv[1:], end="\\r100%\\r" if "bar" in sys.argv else "\\n")
    open("ran", "a").write(" ".join(sys.argv[1:]) + "\\n")
    if "--slow" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: (note("saving"), wait_for("saved"), sys.exit()))
        note(f"slow{sys.argv[2]}"); wait_for("go")
    if sys.argv[1] == "bad" and "--fixed" not in sys.argv: raise ValueError("diverged")
"""


def sweep(lab, *commands, options=()):
    """Returns when all have ended."""
    lab.script(MEMBER)
    for command in commands:
        lab.launch("--name=lr", *options, "train.py", *command.split()).wait()
    lab.launch("wait", "lr").wait()
    (lab.path / "ran").unlink()


def ran(lab):
    return (lab.path / "ran").read_text().splitlines()


def test_rerun_adds_arguments_and_a_rerun_of_that_keeps_them(lab):
    lab.launch("--name=-a", lab.script(NOTE_ALL), "x").ends(0)
    lab.launch("rerun", show(lab)["id"], "--", "--gpus", "", "--").ends(0)
    assert lab.read("seen")["ARGS"] == ["x", "--gpus", "", "--"]
    assert "go after --" in lab.launch("rerun", "a", "b").ends(2).err
    lab.launch("rerun", "--", "-a").ends(0)
    job = lab.launch("rerun", show(lab)["id"], "--", "--password", "hunter2hunter2").ends(0)
    assert lab.read("seen")["ARGS"] == ["x", "--gpus", "", "--", "--password", "hunter2hunter2"]
    assert "hunter2" not in job.err + "".join(file.read_text() for file in records(lab).iterdir())


@pytest.mark.parametrize("options", [[], ["--detach", "--wait", "--gpus=0", "--no-check"]])
def test_rerun_failed_repeats_only_what_still_fails(lab, node, options):
    own_uuids(node)
    sweep(lab, "bad 1", "good 2", "bad 3", options=options)
    run(lab, 0 if options else 1, "rerun", "--failed", "lr")
    run(lab, 1, "wait", "lr")
    again = run(lab, 0, "rerun", "--failed", "lr", "--", "--fixed")
    assert len(again.out.split()) == (2 if options else 10) and "2 of the sweep's 3" in again.err
    assert "3 jobs: 3 succeeded" in run(lab, 0, "wait", "lr").err
    assert "0 of the sweep's 3" in run(lab, 0, "rerun", "--failed", "lr").err
    assert ran(lab) == ["bad 1", "bad 3", "bad 1 --fixed", "bad 3 --fixed"]
    assert "no job named 'rl'" in run(lab, 2, "rerun", "--failed", "rl").err
    assert "option of gpulaunch rerun" in run(lab, 2, "--failed", "train.py").err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_rerun_failed_lets_its_job_save_and_starts_no_other(lab, number):
    sweep(lab, "bad 1", "bad 2")
    job = lab.launch("rerun", "--failed", "lr", "--", "--slow")
    lab.read("slow1")
    job.signal(number)
    lab.read("saving")
    assert job.running or number == signal.SIGKILL
    lab.tell("saved")
    job.ends(143 if number == signal.SIGTERM else -number, alone=number == signal.SIGTERM)
    wait_until(lambda: not lab.processes())
    assert ran(lab) == ["bad 1 --slow"]


def test_rerun_failed_takes_a_lost_job_but_none_that_was_stopped_or_repeated_meanwhile(lab):
    sweep(lab, "good 1", "good 2", "bad 3")
    ids = {job["command"][2]: job["id"] for job in jobs(lab)}
    for key, fields in ("1", {"state": "running", "ended": None}), ("2", {"state": "stopped"}):
        file = records(lab) / f"{ids[key]}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    job = lab.launch("rerun", "--failed", "lr", "--", "--slow")
    lab.read("slow1")
    run(lab, 0, "rerun", ids["3"], "--", "--fixed")
    lab.tell("go")
    job.ends(0)
    assert ran(lab) == ["good 1 --slow", "bad 3 --fixed"]


def test_rerun_starts_no_second_copy_of_a_live_rerun(lab):
    sweep(lab, "bad 1")
    first = show(lab)["id"]
    live = run(lab, 0, "rerun", "--detach", first, "--", "--slow").out.strip()
    lab.read("slow1")
    assert f"gpulaunch stop {live}" in run(lab, 2, "rerun", first, "--", "--slow").err
    run(lab, 0, "rerun", first, "--", "--fixed")
    lab.tell("go")
    run(lab, 1, "wait", live)
    assert ran(lab) == ["bad 1 --slow", "bad 1 --fixed"]


def test_rerun_of_a_lost_job_with_hosts_waits_for_its_parts_and_repeats_none_of_them(lab):
    sweep(lab, "good 1", "bad 2")
    whole, part = (job["id"] for job in sorted(jobs(lab), key=lambda job: job["command"][-1]))

    def change(id, **fields):
        file = records(lab) / f"{id}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))

    change(whole, state="running", ended=None)
    change(part, part_of=whole, state="running", ended=None, host="gpu2", place="elsewhere")
    assert f"gpulaunch stop {part}" in run(lab, 2, "rerun", whole).err
    change(part, state="failed", ended=1)
    assert f"gpulaunch rerun {whole}" in run(lab, 2, "rerun", part).err
    run(lab, 0, "rerun", "--failed", "lr")
    assert ran(lab) == ["good 1"]


def test_logs_of_a_sweep(lab):
    sweep(lab, "good 1", "bad 2", "bar 3", options=["--detach", "--verbose"])
    teed = "--name=lr --nproc-per-node=2 -r3 --log-dir=l[o]gs train.py good '${local_rank}'"
    lab.spawn("sh", "-fc", f'"$0" {teed} 2>&1 | cat', GPULAUNCH).ends(0, alone=False)
    lab.spawn("sh", "-c", '"$0" --name=lr train.py good 5 2>&1 | cat', GPULAUNCH).wait()
    table = run(lab, 0, "logs", "--all", "-n1", "lr").out.splitlines()
    assert [re.split("  +", line)[1:] for line in table] == [
        ["STATE", "COMMAND", "LAST LINE"],
        ["succeeded", "train.py good 1", "loss of good 1"],
        ["failed", "train.py bad 2", "ValueError: diverged"],
        ["succeeded", "train.py bar 3", "100%"],
        ["succeeded", "train.py good '${local_rank}'", "loss of good 0"],
        ["succeeded", "train.py good 5", "-"],
    ]
    job = run(lab, 1, "logs", "--all", "lr")
    parts = re.split(r"(?m)^==> (\w+), .* <==$", job.out)
    assert parts[1::2] == [line.split()[0] for line in table[1:]]
    assert "loss of bad 2" in parts[4] and "was not kept" in job.err
    assert "==>" not in run(lab, 0, "logs", parts[1], env={"GPULAUNCH_ALL": 1}).out
    assert "name of a sweep" in run(lab, 2, "logs", "--all").err


def test_rerun_replaces_a_variable_of_env_by_its_name_and_hosts_by_either_option(lab):
    lab.launch("--name=a", lab.script("pass")).ends(0)
    (file,) = records(lab).glob("*.json")
    options = ["--hosts=old", "--env=A=1", "--env=AB=2", "--env=HF_TOKEN=(secret)"]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"options": options}))
    # The secret makes it print the command, and start nothing.
    printed = lab.launch("rerun", "--hostfile=new", "--env=A=3", "--env=C", file.stem).ends(2).out
    kept = "--env=AB=2 '--env=HF_TOKEN=(secret)'"
    assert f"gpulaunch {kept} --env=A=3 --env=C " in printed and f"={lab.path}/new" in printed
    file.write_text(json.dumps(json.loads(file.read_text()) | {"options": options[1:]}))
    lab.launch("rerun", "--env=HF_TOKEN", file.stem, env={"HF_TOKEN": "x"}).ends(0)
