"""What a test can need beside the one build, and how that is installed.

A test belongs to the first suite that has all that it needs.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DEPS = ROOT / "build/deps"
SUITES = ("quick", "torch", "all")
# Every minor release. With "-cuda", a release is PyPI's build, which has the NCCL back end.
RELEASES = ("1.13", *(f"2.{minor}" for minor in range(16)), "newest")


class Need(NamedTuple):
    suite: str
    what: str
    command: str = ""  # it may call the functions of scripts/setup.sh
    file: Path | None = None  # that the command leaves when it succeeds
    debs: str = ""  # Debian's packages that have the programs
    programs: str = ""

    def lacks_programs(self):
        path = f"{os.environ['PATH']}:/usr/sbin"
        return not all(shutil.which(name, path=path) for name in self.programs.split())

    def is_there(self):
        return not self.lacks_programs() and (not self.file or self.file.exists())

    def may_be_skipped(self):
        """Not if our own code did not build, or an earlier install would be tested in its place."""
        is_our_build = self.file and DEPS not in self.file.parents and not self.lacks_programs()
        return not (os.environ.get("CI") or is_our_build or self.is_there())


def system(suite, programs, debs):
    return Need(suite, f"Debian's {debs}", debs=debs, programs=programs)


def folder(name, suite, what, command):
    return {name: Need(suite, what, command, DEPS / name / "installed.txt")}


def venv(name, suite, what):
    return folder(name, suite, what, f"need_venv {name} -r tests/requirements/{name}.txt")


def conda(name, suite, packages):
    return folder(name, suite, f"conda-forge's {packages}", f"need_conda_env {name} {packages}")


def cpu_torch(release, suite):
    what = f"torch {release} for the CPU (1.5 GB)"
    return folder(f"torch-{release}", suite, what, f"need_torch {release}")


def cuda_torch(release, suite):
    name, wanted = (
        f"torch-{release}-cuda",
        f"'torch=={release}.*' -r tests/requirements/mmengine.txt",
    )
    return folder(name, suite, f"torch {release} for CUDA (5 GB)", f"need_venv {name} {wanted}")


def built(suite, what, command, file):
    return Need(suite, what, command, ROOT / file)


NEEDS = {
    **venv("torch-newest", "torch", "the newest torch for CUDA, and frameworks (5.5 GB)"),
    **cuda_torch("2.11", "torch"),
    **cpu_torch("1.13", "torch"),
    **venv("old-nccl", "torch", "NCCL 2.18 (0.3 GB)"),
    **conda("new-python", "torch", "python=3.13 coverage"),
    **conda("old-python", "torch", "python=2.7"),
    **folder("wheelhouse", "torch", "what pip needs to build gpulaunch", "need_wheelhouse"),
    "release": built("torch", "a release build", "build_release", "build/release/gpulaunch"),
    "ip": system("torch", "ip", "iproute2"),
    "slurm": system("torch", "slurmctld slurmd srun munged", "slurmctld slurmd slurm-client munge"),
    "ssh": system("torch", "ssh sshd", "openssh-client openssh-server"),
    "tmux": system("torch", "tmux", "tmux"),
    "screen": system("torch", "screen", "screen"),
    "groff": system("torch", "groff", "groff-base"),
    **{k: v for release in RELEASES[1:-1] for k, v in cpu_torch(release, "all").items()},
    **cuda_torch("2.4", "all"),
    **cuda_torch("2.6", "all"),
    **venv("frameworks", "all", "transformers and DeepSpeed (6 GB)"),
    **conda("wrappers", "all", "apptainer conda nsight-compute pixi uv"),
    **conda("kubernetes", "all", "etcd kubernetes-client kubernetes-server openssl"),
    **conda("userland", "all", "python=3.11 pip bash coreutils git"),
    **folder("gvisor", "all", "gVisor", 'unpack_debs gvisor "$(dpkg --print-architecture)" runsc'),
    "packaging-tools": system("all", "dpkg-shlibdeps file git zsh", "dpkg-dev file git zsh"),
    "mpirun": system("all", "mpirun", "openmpi-bin"),
    "pdsh": system("all", "pdsh", "pdsh"),
    "qemu": system("all", "qemu-aarch64", "qemu-user"),
    "fuzzer": Need(
        "all",
        "Debian's clang and libFuzzer, and a build with them",
        "build_fuzzer",
        ROOT / "build/fuzz/tests/fuzz/fuzz",
        debs="clang libclang-rt-dev",
        programs="clang",
    ),
    "dist": built("all", "the released packages", "packaging/release x86_64 aarch64", "dist"),
    "aarch64": built(
        "all", "the unit tests for aarch64", "build_for_aarch64", "build/aarch64/tests/unit_tests"
    ),
    "own-build": Need("all", "a further build, which the test makes"),
    # No other test runs beside one that needs this.
    "idle-machine": Need("all", "an idle machine"),
}


def suite_of(names):
    return max(("quick", *(NEEDS[name].suite for name in names)), key=SUITES.index)


def torch_python(release):
    return DEPS / f"torch-{release}/bin/python"


def run(what, command):
    script = f'source scripts/setup.sh; need_system_packages; timed "$0" {command}'
    return subprocess.run(["bash", "-euc", script, what], cwd=ROOT, check=False).returncode == 0


def may_change_the_system():
    if os.geteuid() != 0 or not sys.stdin.isatty():
        return os.geteuid() == 0
    return input("Install those Debian packages, which may start services? [y/N] ") in ("y", "yes")


def install(names):
    """Gives the names of those that failed."""
    wanted = {name: need for name, need in NEEDS.items() if name in names}
    if missing := [need for need in wanted.values() if not need.is_there()]:
        print("== these tests need what follows. Debian's packages go into the system, if you are")
        print("   root, and all else goes into build/.")
        print(*(f"   - {need.what}" for need in missing), sep="\n", flush=True)
    debs = " ".join(need.debs for need in missing if need.lacks_programs())
    if debs and may_change_the_system():
        run("apt", f"install_debs {debs}")
    return [
        name
        for name, need in wanted.items()
        if need.lacks_programs() or (need.command and not run(name, need.command))
    ]


if __name__ == "__main__":
    # For the benchmarks, and the pass of tests/run that comes before the tests.
    failed = install(sys.argv[1:])
    for name in failed:
        print(f"== could not install {NEEDS[name].what}", flush=True)
    sys.exit(not all(NEEDS[name].may_be_skipped() for name in failed))
