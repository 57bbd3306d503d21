"""The build that users do."""

import shutil
import subprocess

from lab import ROOT


def test_a_plain_build_needs_no_check_python_or_cuda(tmp_path):
    def run(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns("build*", ".*", "tests"))
    run(
        "cmake",
        "-S",
        source,
        "-B",
        tmp_path / "build",
        "-DBUILD_TESTING=OFF",
        "-DCMAKE_BUILD_TYPE=Debug",
    )
    run("cmake", "--build", tmp_path / "build", "--target", "gpulaunch")
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    cache = (tmp_path / "build/CMakeCache.txt").read_text()
    assert "Python" not in cache and "check_LIBRARY" not in cache
    binary = tmp_path / "prefix/bin/gpulaunch"
    assert run(binary, "--no-check", "--no-python", "echo", "installed") == "installed\n"
    assert not any(name in run("ldd", binary) for name in ("libcuda", "libnccl", "libnvidia"))
