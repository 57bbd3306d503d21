"""--env on one node."""

import json

import pytest
from checkup import check
from jobs import records, run, show

DUMP = "note('env', dict(os.environ))"
AWKWARD = "a=b, 'c' $HOME\n训"
TOKEN = "Zq81mLx04TnB7vRw2KdY"


@pytest.mark.parametrize("command", ["run", "exec"])
def test_it_sets_variables_as_they_were_typed(lab, command):
    """Also those through which the program, and gpulaunch's hook, are found."""
    lab.write("bin/train", '#!/bin/sh\nexec python3 train.py "$@"', executable=True)
    lab.write("modules/own.py", "")
    lab.script(f"import own; {DUMP}; raise KeyError('seen')")
    values = {"A": AWKWARD, "EMPTY": "", "OMP_NUM_THREADS": "3"}
    values["PATH"] = f"{lab.path}/bin:{lab.env['PATH']}"
    words = ["--env=A=first", *(f"--env={name}={value}" for name, value in values.items())]
    words += ["--env", "PRESENT", "--env", f"PYTHONPATH={lab.path}/modules:{lab.env['PYTHONPATH']}"]
    words += ["--report=report.json", *["--no-python"] * (command == "run")]
    lab.launch(command, *words, "train", env={"PRESENT": "yes", "EMPTY": "no"}).ends(1)
    assert lab.read("env").items() >= (values | {"PRESENT": "yes"}).items()
    assert lab.report["cause"]["exception"]["type"] == "KeyError"


def test_the_check_runs_with_them(lab, healthy):
    healthy.fault("sum", 1, unless="NCCL_P2P_DISABLE=1")
    result = check(lab, "--no-python", "--env", "NCCL_P2P_DISABLE=1", code=0)
    assert result.findings["allreduce.sums"]["status"] == "pass"
    assert "NCCL_P2P_DISABLE" in result.findings["settings.nccl"]["summary"]


def test_rerun_has_the_recorded_values_and_the_present_ones(lab):
    words = ["--env", f"A={AWKWARD}", "--env=B=1", "--env=NAMED", "--name=job"]
    lab.launch(*words, lab.script(DUMP), env={"NAMED": "not-for-the-record"}).ends(0)
    assert "not-for-the-record" not in "".join(file.read_text() for file in records(lab).glob("*"))
    lab.launch("rerun", "--env=B=2", "job", env={"A": "other", "NAMED": "now"}).ends(0)
    assert [lab.read("env")[name] for name in ("A", "B", "NAMED")] == [AWKWARD, "2", "now"]


def test_a_secret_is_hidden_and_rerun_asks_for_it(lab):
    script = lab.script(f"{DUMP}; sys.exit(3)")
    secret = f"--env=WANDB_API_KEY={TOKEN}"
    job = lab.launch(secret, "--verbose", "--name=job", "--report=report.json", script).ends(3)
    assert lab.read("env")["WANDB_API_KEY"] == TOKEN
    dry = lab.launch(secret, "--dry-run", script).ends(0)
    refused = run(lab, 2, "rerun", "job")
    assert "secret" in refused.err
    shown = [job.err, dry.out, refused.out, refused.err, json.dumps([lab.report, show(lab, "job")])]
    assert TOKEN not in "".join(shown + [file.read_text() for file in records(lab).glob("*")])
    lab.launch("rerun", "--env=WANDB_API_KEY=other", "job").ends(3)
    assert lab.read("env")["WANDB_API_KEY"] == "other"


@pytest.mark.parametrize("value", ["", "=1", "NOT_SET"])
def test_what_names_no_value_is_refused(lab, value):
    assert "--env" in lab.launch("--env", value, lab.script(DUMP)).ends(2).err
    assert not lab.has("env")
