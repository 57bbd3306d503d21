"""Real frameworks, mmengine on NCCL and the others on gloo. Each learns that a weight is 3, and
gpulaunch counts as many steps as it does. The recipes of the manual run here, as written."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
from cuda_torch import ARITHMETIC, WITH_NCCL
from jobs import jobs, show
from lab import ROOT
from nodes import Nodes, all_end

JOBS = ROOT / "tests/programs/frameworks"
FRAMEWORKS = ROOT / "build/deps/frameworks/bin/python"


def recipe(heading):
    """The indented blocks of that section, each as a list of lines."""
    section = (ROOT / "docs/recipes.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"(?m)^    .*\n(?:\n?    .*\n)*", section)
    return [textwrap.dedent(block).splitlines() for block in blocks]


def shape(text):
    return re.sub(r"\d[\d.]*(e-\d+)?", "#", " ".join(text.split()))


def follow(lab, heading, python, env=None):
    """Runs the recipe's command, which must print what the page shows, but for numbers and "..."."""
    command, *shown = recipe(heading)[0]
    path = {"PATH": f"{Path(python).parent}:{lab.env['PATH']}", "HF_HUB_OFFLINE": 1}
    job = lab.launch(*shlex.split(command.removeprefix("$ gpulaunch ")), env=path | (env or {}))
    printed = shape(job.ends(0).err + job.out)
    for part in "...".join(shown).split("..."):
        assert shape(part) in printed
    return job


def assert_learnt(lab, ranks):
    results = [lab.read(f"rank{rank}") for rank in range(ranks)]
    assert results == [results[0]] * ranks
    assert results[0]["world"] == ranks and abs(results[0]["weight"] - 3) < 0.1
    assert jobs(lab)[0]["steps_per_second"] > 0
    assert show(lab)["performance"]["steps"] == lab.read("steps")


@pytest.mark.torch
@pytest.mark.parametrize("name", ["fsdp", "accelerate"])
def test_on_two_ranks(lab, name):
    lab.launch(
        "--nproc-per-node",
        2,
        "--python",
        lab.torch,
        "--nccl-timeout",
        "1h",
        JOBS / f"{name}_job.py",
    ).ends(0)
    assert_learnt(lab, 2)


@pytest.mark.torch
def test_lightning(lab):
    shutil.copy(JOBS / "lightning_job.py", lab.path / "train.py")
    follow(lab, "Lightning", lab.torch)
    assert_learnt(lab, 2)


@pytest.mark.needs("frameworks")
def test_deepspeed(lab):
    shutil.copy(JOBS / "deepspeed_job.py", lab.path / "train.py")
    lab.write("ds.json", '{"train_micro_batch_size_per_gpu": 4}')
    follow(lab, "DeepSpeed", FRAMEWORKS, {"DS_ACCELERATOR": "cpu"})
    assert_learnt(lab, 2)


@pytest.mark.needs("frameworks")
def test_a_killed_trainer_resumes_and_ends_with_the_same_weights(lab):
    """It is killed before its first checkpoint, and then in the middle of its second."""
    lab.write("train.py", (JOBS / "trainer_job.py").read_text() + "\n".join(recipe("Resuming")[1]))
    follow(lab, "The Hugging Face Trainer", FRAMEWORKS)
    (lab.path / "reached").unlink()
    follow(lab, "Resuming", FRAMEWORKS, {"KILLED": "step 3,save 20"})
    steps = re.findall(r"step (\d+)", (lab.path / "reached").read_text())
    assert list(map(int, steps)) == [*range(4), *range(20), *range(10, 30)]
    earlier, undisturbed, resumed = (
        (lab.path / name / "model.safetensors").read_bytes()
        for name in ("first/checkpoint-20", "first/checkpoint-30", "second/checkpoint-30")
    )
    assert resumed == undisturbed != earlier


@pytest.mark.torch
@pytest.mark.parametrize("name", ["fsdp_job", "lightning_job", "accelerate_job"])
def test_on_two_nodes(lab, name):
    body = f"""
        import runpy
        runpy.run_path("{JOBS / name}.py", run_name="__main__")
    """
    nodes = Nodes(lab, 2, body, "--python", lab.torch, "--verbose").start_all(2)
    all_end(nodes, 0)
    assert "serves the store itself" in nodes[0].err
    assert_learnt(lab, 2)


@pytest.mark.torch(*WITH_NCCL)
def test_the_main_command_checks_three_gpus_and_trains_on_nccl(lab, node):
    shutil.copytree(JOBS / "tools", lab.path / "tools")
    job = follow(lab, "OpenMMLab", lab.torch, ARITHMETIC)
    assert "all-reduce verified on GPUs 1,2,3" in job.err and "gpulaunch: warning" not in job.err
    assert_learnt(lab, 3)
    assert node.touched == [1, 2, 3]


@pytest.mark.torch
def test_mmengine_on_two_nodes(lab, node):
    body = f"""
        import runpy
        sys.argv += ["--launcher", "pytorch"]
        runpy.run_path("{JOBS}/tools/train.py", run_name="__main__")
    """
    nodes = Nodes(lab, 2, body, "--python", lab.torch)
    all_end([nodes.start(number, "--gpus", number, env=ARITHMETIC) for number in range(2)], 0)
    assert_learnt(lab, 2)


@pytest.mark.torch
def test_mmengine_as_dist_train_sh_starts_it(lab, node):
    options = [
        "--nnodes=1",
        "--node_rank=0",
        "--master_addr=127.0.0.1",
        "--nproc_per_node=2",
        "--master_port=29500",
    ]
    lab.launch(
        "--pass-local-rank",
        *options,
        JOBS / "tools/train.py",
        "--launcher",
        "pytorch",
        env=ARITHMETIC | {"PYTHON_EXEC": lab.torch},
    ).ends(0)
    assert_learnt(lab, 2)
