"""The check of the direction of includes and calls, on a tree with planted faults."""

import subprocess
import sys

import pytest
from lab import ROOT


def check(lab, files):
    for name, text in ({"base/a.c": "int a;", "base/a.h": ""} | files).items():
        lab.write(name, text)
    for name in {"base/a.c", *files}:
        if name.endswith(".c"):
            built = lab.write(f"build/CMakeFiles/{name.split('/')[0]}.dir/{name}.o", "")
            subprocess.run(["cc", "-c", "-I.", name, "-o", built], cwd=lab.path, check=True)
    return lab.spawn(sys.executable, ROOT / ".ci/layers.py", ".", "build")


def test_a_tree_that_points_one_way_passes(lab):
    files = {"launcher/job/j.c": '#include "launcher/gpus/g.h"', "launcher/gpus/g.h": ""}
    check(lab, files).ends(0)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"launcher/gpus/g.c": '#include "launcher/job/j.h"', "launcher/job/j.h": ""}, "may not"),
        ({"launcher/new/n.c": '#include "base/a.h"'}, "launcher/new may not"),
        (
            {"base/a.h": '#include "base/b.h"', "base/b.h": "", "base/b.c": '#include "base/a.h"'},
            "circle",
        ),
        (
            {
                "base/a.c": "int b(void); int a(void) { return b(); }",
                "base/b.c": "int a(void); int b(void) { return a(); }",
            },
            "circle",
        ),
    ],
)
def test_a_fault_is_named(lab, files, words):
    assert words in check(lab, files).ends(1).err
