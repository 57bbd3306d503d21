"""Real frameworks, unchanged but for what a CPU needs. Each learns that a weight is 3, and
gpulaunch counts as many steps as it does."""

import pytest
from jobs import jobs, show
from lab import FAKE_LIBRARIES, ROOT, TORCH_PYTHON
from nodes import Nodes, all_end

JOBS = ROOT / "tests/system/programs/frameworks"


def assert_learnt(lab, ranks):
    results = [lab.read(f"rank{rank}") for rank in range(ranks)]
    assert results == [results[0]] * ranks
    assert results[0]["world"] == ranks and abs(results[0]["weight"] - 3) < 0.1
    assert jobs(lab)[0]["steps_per_second"] > 0
    assert show(lab)["performance"]["steps"] == lab.read("steps")


@pytest.mark.torch
@pytest.mark.parametrize(
    "name", ["fsdp", "lightning", pytest.param("accelerate", marks=pytest.mark.slow)]
)
def test_on_two_ranks(lab, name):
    lab.launch(
        "--nproc-per-node",
        2,
        "--python",
        TORCH_PYTHON,
        "--nccl-timeout",
        "1h",
        JOBS / f"{name}_job.py",
    ).ends(0)
    assert_learnt(lab, 2)


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp_job", "lightning_job", "accelerate_job", "tools/train"])
def test_on_two_nodes(lab, name):
    body = f"""
        import runpy
        sys.argv += ["--launcher", "pytorch"] * {name == "tools/train"}
        runpy.run_path("{JOBS / name}.py", run_name="__main__")
    """
    nodes = Nodes(lab, 2, body, "--python", TORCH_PYTHON, "--verbose").start_all(2)
    all_end(nodes, 0)
    assert "serves the store itself" in nodes[0].err
    assert_learnt(lab, 2)


@pytest.mark.torch
@pytest.mark.slow
def test_mmengine_on_three_checked_gpus(lab, node):
    options = ("--gpus", "1,2,3", "--python", TORCH_PYTHON, *FAKE_LIBRARIES)
    job = lab.launch(*options, JOBS / "tools/train.py", "--launcher", "pytorch").ends(0)
    assert "bus bandwidth" in job.err
    assert_learnt(lab, 3)


@pytest.mark.torch
def test_mmengine_as_dist_train_sh_starts_it(lab):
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
        env={"PYTHON_EXEC": TORCH_PYTHON},
    ).ends(0)
    assert_learnt(lab, 2)
