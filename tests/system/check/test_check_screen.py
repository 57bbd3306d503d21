"""What `gpulaunch check` prints for people."""

import re

from checkup import check
from lab import FAKE_LIBRARIES


def test_a_quiet_check_prints_the_problems_and_the_last_line(lab, healthy):
    healthy.gpu(1, remap_failed=1)
    out = lab.launch("check", "--quiet", "--gpus=1", *FAKE_LIBRARIES).ends(1).out
    *findings, last = [line for line in out.splitlines() if line[:1].strip()]
    assert {line.split()[0] for line in findings} <= {"warn", "fail"}
    assert "fail  gpu.remap" in out and "fix: " in out and last.startswith("NOT OK")


def test_a_line_for_each_part_fits_the_screen_and_verbose_lists_every_finding(lab, healthy):
    healthy.gpu(1, width=4, remap_pending=1)
    command = ("check", "--no-python", "--gpus=0,1", *FAKE_LIBRARIES)
    out = lab.launch(*command, env={"COLUMNS": 72}).ends(0).out
    parts, *problems, _ = out.split("\n\n")
    titles = [line.split()[1] for line in parts.splitlines()]
    assert titles == ["driver", "GPUs", "software", "host", "all-reduce"]
    assert "\nwarn  GPUs        GPU 1: a memory row will be" in parts and "bus bandwidth" in parts
    assert all(problem.startswith("warn  ") and "\n      fix: " in problem for problem in problems)
    assert max(map(len, out.splitlines())) <= 72
    verbose = lab.launch(*command, "--verbose").ends(0).out
    assert "comparison" not in lab.launch(*command, "--json").ends(0).out
    for id in check(lab, *command[1:], code=0).findings:
        assert re.search(rf"^(pass|skip|warn)  {id}\b", verbose, re.MULTILINE)
