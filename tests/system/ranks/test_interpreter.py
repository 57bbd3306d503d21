"""The Python of the virtual environment that gpulaunch is installed in."""

import shutil
import site
import sysconfig
import venv

import pytest
from clock import Clock
from lab import GPULAUNCH, wait_until


@pytest.mark.parametrize("source", ["system", "pth", "PYTHONPATH", "nowhere"])
def test_it_runs_the_ranks_wherever_its_torch_comes_from(lab, source):
    folder = lab.path / "venv"
    venv.create(folder, symlinks=True, system_site_packages=source == "system")
    launcher = shutil.copy(GPULAUNCH, folder / "bin")
    # Like the system's packages, the user's are seen only with --system-site-packages.
    outside = sysconfig.get_path("purelib", "posix_user", {"userbase": lab.path / ".local"})
    lab.write(f"{outside}/torch/__init__.py", "")
    lab.write("torch/__init__.py", "")
    if source == "pth":
        lab.write(f"{site.getsitepackages([str(folder)])[0]}/more.pth", outside)
    env = {"PYTHONPATH": outside if source == "PYTHONPATH" else None}
    job = lab.spawn(launcher, "--dry-run", lab.script("pass"), env=env).ends(0)
    assert (f" {folder}/bin/python -u" in job.out) == (source != "nowhere")


def test_one_that_hangs_as_it_starts_is_passed_over(lab):
    folder = lab.path / "venv"
    venv.create(folder, symlinks=True)
    launcher = shutil.copy(GPULAUNCH, folder / "bin")
    hangs = f"import signal; open('{lab.path}/asked', 'w'); signal.pause()"
    lab.write(f"{site.getsitepackages([str(folder)])[0]}/hangs.pth", hangs)
    clock = Clock(lab)
    job = lab.spawn(launcher, "--dry-run", lab.script("pass"))
    wait_until(lambda: lab.has("asked"))
    clock.skip(31)
    assert f"{folder}/bin/python" not in job.ends(0).out
