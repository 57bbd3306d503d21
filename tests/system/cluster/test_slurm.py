"""Jobs under a real Slurm."""

import sys

import pytest
from lab import GPULAUNCH, ROOT, state, wait_until
from manual import commands
from slurm import Slurm


@pytest.fixture
def slurm(lab, network):
    return Slurm(lab, network)


def test_srun_needs_no_flags_and_starts_the_job_once(lab, slurm):
    body = """
        note(f"rank{RANK}.{os.getpid()}", [os.environ["WORLD_SIZE"], os.uname().nodename])
        time.sleep(3)  # beyond the cluster's WaitTime, had the further tasks left
    """
    job = slurm.run("srun", "-N2", "--ntasks-per-node=3", GPULAUNCH, lab.script(body))
    assert job.wait() == 0, job.err
    ranks = sorted(file.name for file in lab.path.glob("rank*"))
    assert [lab.read(name) for name in ranks] == [["2", "m0"], ["2", "m1"]]
    assert "give srun --ntasks-per-node=1" in job.err

    failing = slurm.run("srun", "-N2", GPULAUNCH, lab.script("sys.exit(7) if RANK else forever()"))
    assert failing.wait() == 7
    assert failing.err.count("on m1 failed first: it exited with code 7") == 2

    sweep = lab.script("note(f'task{os.environ[\"SLURM_PROCID\"]}', os.environ['WORLD_SIZE'])")
    assert slurm.run("srun", "-N2", "-n4", "-W0", GPULAUNCH, "--standalone", sweep).wait() == 0
    assert [lab.read(f"task{task}") for task in range(4)] == ["1"] * 4


def test_the_manuals_srun_commands_work(lab, slurm):
    env = {"PATH": f"{GPULAUNCH.parent}:{lab.env['PATH']}"}
    lab.script("note(f'rank{RANK}', os.environ['WORLD_SIZE'])")
    for line in commands("srun "):
        assert slurm.run("salloc", "-N2", "bash", "-c", line, env=env).wait() == 0
    assert lab.read("rank1") == "2"


def test_the_sbatch_sample_trains(lab, slurm):
    env = {"PATH": f"{GPULAUNCH.parent}:{lab.env['PATH']}", "PYTHON_EXEC": sys.executable}
    command = [ROOT / "samples/cluster/train.sbatch", ROOT / "samples/train_ddp.py", "--steps=50"]
    assert slurm.run("sbatch", "--output=log", *command, env=env).wait() == 0
    wait_until(lambda: not slurm.ask("squeue", "-h"))
    log = (lab.path / "log").read_text()
    assert "training on 2 ranks with gloo" in log and "step 50" in log, log
    assert "JobState=COMPLETED" in slurm.ask("scontrol", "show", "job")


def test_signals_reach_the_ranks_and_scancel_leaves_nothing(lab, slurm):
    body = """
        ignore(signal.SIGUSR1)  # Slurm signals the daemon too
        fork(f"daemon{RANK}", daemon=True)
        signal.signal(signal.SIGUSR1, lambda *_: note(f"warned{RANK}"))
        idle()
    """
    wrapped = f"srun --ntasks-per-node=2 {GPULAUNCH} {lab.script(body)}"
    job = slurm.ask("sbatch", "--parsable", "-N2", "--ntasks-per-node=2", "--wrap", wrapped)
    pids = [*lab.rank_pids(2), lab.read("daemon0"), lab.read("daemon1")]
    slurm.ask("scancel", "--signal=USR1", job)
    assert [lab.read(f"warned{rank}") for rank in range(2)] == pids[:2]
    assert all(state(pid) for pid in pids)
    slurm.ask("scancel", job)
    wait_until(lambda: not slurm.ask("squeue", "-h"))
    assert not any(lab.owns(pid) for pid in pids)
    assert not {"gpulaunch", "gl-warden", "gl-supervisor"} & set(lab.processes().values())
