"""Each promise of the README has a test that CI runs."""

import os
import re
import subprocess
import sys

import pytest
from lab import ROOT

# The README's words, and the tests' names without `test_`.
PROMISES = {
    "Change the word `torchrun` to `gpulaunch`": "ranks_get_what_torchrun_gives",
    "checks your GPUs with a real NCCL all-reduce": "bandwidth_as_nccl_tests_defines_it",
    "starts one rank on each": "the_order_given_is_the_order_of_the_ranks",
    "watches for hangs": "a_deadlock_is_reported_with_default_options a_frozen_rank",
    "names the rank that caused a failure": "the_right_rank_is_named each_kind_of_cause_on_gloo",
    "none of its processes is left": "jobs_with_random_faults_leave_nothing",
    "needs no root": "thirty_jobs_of_two_users",
    "no change to your script": "mmengine_as_dist_train_sh_starts_it",
    "pip install .": "pip_installs_the_checkout",
    "its real NCCL back end": "the_main_command_checks_three_gpus_and_trains_on_nccl",
    "$ gpulaunch check": "the_manual_shows_what_is_printed",
    "samples/quickstart": "the_quickstart_trains",
    "finds the faulty GPU or pair": "a_failure_is_narrowed_down_and_its_workaround_verified",
    "gives its speed": "one_starved_rank_is_named_on_both_nodes_while_it_trains",
    "its bottleneck": "the_right_bottleneck_is_named",
    "one queue for all users": "racing_launchers_of_two_users_never_share_a_gpu",
    "sends a notification each time": "a_restart_and_the_end_come_as_json",
    "gpulaunch --gpus auto:2 --wait": "a_pages_commands_work",
    "add `--hosts gpu1,gpu2`": "the_recipe_for_two_machines",
    "Processes left after the launcher": "sigkill_to_the_launchers_own_processes",
    "`--no-check` skips it": "no_check_and_strict_without_a_gpu",
    "a two-node Slurm": "srun_needs_no_flags_and_starts_the_job_once",
    "the rendezvous is lost, the job ends": "losing_a_node_ends_the_job_everywhere",
}


def test_ci_runs_a_test_of_each():
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert [words for words in PROMISES if words not in readme] == []
    collect = (sys.executable, "-m", "pytest", "--collect-only", "--ignore=tests/unit")
    in_ci = re.findall(r"::test_(\w+)", subprocess.check_output(collect, cwd=ROOT, text=True))
    assert set(" ".join(PROMISES.values()).split()) - set(in_ci) == set()


@pytest.mark.torch
@pytest.mark.needs("release")
def test_the_quickstart_trains(lab):
    env = {"PATH": f"{lab.torch.parent}:{os.environ['PATH']}"}
    assert "2 ranks with gloo" in lab.spawn(ROOT / "samples/quickstart", env=env).ends(0).out
