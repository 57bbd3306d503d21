"""`gpulaunch check`: each finding with its fault planted, and quiet on a healthy node."""

import json
import os
import re
import subprocess
from xml.etree import ElementTree

import pytest
from checkup import (
    IB_PORT,
    PRIVATE_DEV,
    check,
    in_namespace,
    only_trouble,
    plant_ports,
    plant_sysfs,
)
from fake_node import GIB
from lab import FAKE_LIBRARIES, FAKES, REAL_NCCL, ROOT
from nodes import Nodes

NETWORK = "ip link add eth0 type veth peer name veth9 && ip addr add 192.0.2.1/24 dev eth0 && for i in lo eth0 veth9; do ip link set $i up; done"
NETWORK += " && until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done"


@pytest.mark.torch
@pytest.mark.needs("ip")
def test_every_finding_is_quiet_on_a_healthy_node(lab, healthy, unshare):
    lab.write("hosts", "192.0.2.1 gpu1\n")
    setup = f"{NETWORK} && hostname gpu1 && mount --bind hosts /etc/hosts && mount -t tmpfs -o size=2g none /dev/shm && {PRIVATE_DEV} && {plant_sysfs(lab)} && {plant_ports(lab, [IB_PORT])}"
    healthy.set(busbw=0.02, network="IB")
    result = check(
        lab,
        "--deep",
        "--check-timeout",
        40,
        "--expect-gpus",
        4,
        "--python",
        lab.torch,
        *FAKE_LIBRARIES,
        prefix=in_namespace(unshare, setup, "--net", "--uts"),
        code=0,
    )
    documented = re.findall(
        r"^\| `(\w+\.[\w-]+)` \|", (ROOT / "docs/checking-a-node.md").read_text(), re.MULTILINE
    )
    assert list(result.findings) == [id for id in documented if not id.startswith("cluster.")]
    # The first needs the real NCCL. The second depends on a hard limit that a test cannot raise.
    assert {id for id, finding in result.findings.items() if finding["status"] != "pass"} <= {
        "software.nccl-shadow",
        "host.memlock",
    }


@pytest.mark.parametrize(
    ("id", "status", "reading", "words"),
    [
        ("driver.fabric", "fail", {"fabric": 1}, "nvidia-fabricmanager"),
        ("driver.persistence", "warn", {"persistence": 0}, "nvidia-smi -pm 1"),
        ("gpu.ecc", "fail", {"ecc": 2, "recovery": -1}, "--gpu-reset -i 2"),
        ("driver.fabric", "warn", {"fabric_status": 999}, "reported an error"),
        ("driver.fabric", "warn", {"fabric_health": 0xA9}, "less bandwidth"),
        ("gpu.remap", "warn", {"retirement_pending": 1}, "retired"),
        ("gpu.recovery", "fail", {"recovery": 1}, "asks for a reset"),
        ("gpu.remap", "fail", {"remap_failed": 1}, "replaced"),
        ("gpu.remap", "warn", {"remap_pending": 1}, "--gpu-reset -i 2"),
        ("gpu.slowdown", "warn", {"slowdown": 0x40}, "heat"),
        ("gpu.pcie", "warn", {"width": 4}, "x4 under load"),
        ("gpu.nvlink", "warn", {"nvlinks_up": 12}, "12 of 18"),
        ("gpu.nvlink", "warn", {"nvlinks_up": 0}, "0 of 18"),
        ("gpu.compute-mode", "warn", {"compute_mode": 3}, "exclusive"),
        ("gpu.mig", "warn", {"slices": [{"uuid": "MIG-1"}]}, "MIG mode"),
        ("gpu.users", "warn", {"processes": [{"pid": 4000000, "bytes": GIB}]}, "pid 4000000"),
    ],
)
def test_a_fault_of_one_gpu(lab, healthy, id, status, reading, words):
    """One row for each reading of NVML's. tests/unit/health/checks has their other values."""
    healthy.gpu(2, **reading)
    finding = only_trouble(check(lab, "--no-python", code=int(status == "fail")), id, status)
    assert finding["gpus"] == [2] and words in finding["summary"] + finding["fix"]
    assert (2 in healthy.touched) == (status == "warn" and id not in ("gpu.mig", "gpu.users"))


def test_mig_mode_that_waits_for_a_reset_is_not_in_force(lab, healthy):
    healthy.gpu(2, mig_pending=1)
    assert check(lab, "--no-python", code=0).findings["gpu.mig"]["status"] == "pass"
    assert 2 in healthy.touched


def test_what_a_card_does_not_report_is_skipped(lab, node):
    result = check(lab, "--no-python", code=0)
    assert {
        result.findings[f"gpu.{name}"]["status"]
        for name in ("ecc", "remap", "recovery", "slowdown", "pcie", "nvlink")
    } == {"skip"}


def test_with_no_driver_the_rest_is_still_reported(lab):
    result = check(lab, "--gpus", "0", "--strict", "--quiet", code=1)
    assert result.findings["driver.present"]["status"] == "fail" and result.allreduce is None
    assert (
        result.findings["allreduce.sums"]["status"]
        == result.findings["gpu.ecc"]["status"]
        == "skip"
    )
    assert "skip" not in {
        result.findings[id]["status"] for id in ("software.python", "host.shm", "settings.nccl")
    }


@pytest.mark.parametrize(
    ("id", "plant", "words"),
    [
        ("driver.match", lambda node: node.fault("nvmlInit_v2", 18), "libnvidia-ml.so.1"),
        (
            "driver.present",
            lambda node: node.fault("nvmlInit_v2", "hang"),
            "hung while starting NVML",
        ),
        ("driver.runtime", lambda node: node.set(cuda=12040), "supports CUDA 12.4"),
        ("driver.fabric", lambda node: node.fault("cudaGetDeviceCount", 802), "error 802"),
        ("gpu.count", lambda node: node.set(gpus=node.config["gpus"][:3]), "--expect-gpus is 4"),
        (
            "gpu.lost",
            lambda node: node.fault("nvmlDeviceGetHandleByIndex_v2", 15, on=3),
            "GPU 3: GPU is lost",
        ),
    ],
)
def test_one_root_cause_gives_one_failure(lab, healthy, id, plant, words):
    plant(healthy)
    result = check(
        lab, "--no-python", "--expect-gpus", 4, "--check-timeout", 6, *FAKE_LIBRARIES, code=1
    )
    assert words in only_trouble(result, id, "fail")["summary"]


def test_device_files_that_this_user_cannot_open(lab, healthy, unshare):
    prefix = [
        *in_namespace(unshare, f"{PRIVATE_DEV} && chmod 0 /dev/nvidia0"),
        "setpriv",
        "--bounding-set=-all",
        "--inh-caps=-all",
    ]
    assert (
        "/dev/nvidia0"
        in only_trouble(check(lab, "--no-python", prefix=prefix, code=1), "driver.devices", "fail")[
            "summary"
        ]
    )


@pytest.mark.parametrize("name", ["nccl", "cudart"])
def test_a_library_that_cannot_be_loaded(lab, healthy, name):
    broken = lab.write("broken.so", "no library")
    only_trouble(
        check(lab, "--no-python", f"--{name}-lib", broken, code=1), f"software.{name}", "fail"
    )


def test_no_python_no_torch_and_a_torch_that_cannot_be_imported(lab, healthy):
    only_trouble(check(lab, code=0, env={"PATH": "/nonexistent"}), "software.python", "warn")
    only_trouble(check(lab, code=0), "software.torch", "warn")
    env = plant_cuda_torch(lab, init="raise OSError('libcudnn.so.9 is missing')")
    result = check(lab, *FAKE_LIBRARIES, code=1, env=env)
    assert "libcudnn.so.9" in only_trouble(result, "software.import", "fail")["summary"]


def plant_cuda_torch(lab, has_nccl=True, init=""):
    lab.write("site/torch/version.py", "__version__ = '2.9.0'\ncuda = '13.0'\n")
    lab.write("site/torch/__init__.py", f"_C = None\n{init}")
    answers = f"is_available = lambda: True\nis_nccl_available = lambda: {has_nccl}"
    lab.write("site/torch/distributed.py", answers)
    return {"PYTHONPATH": lab.path / "site"}


def test_a_cuda_torch_without_nccl(lab, healthy):
    result = check(lab, *FAKE_LIBRARIES, code=0, env=plant_cuda_torch(lab, has_nccl=False))
    assert "built without NCCL" in only_trouble(result, "software.torch", "warn")["summary"]


@pytest.mark.parametrize("preloads", [True, False])
def test_the_wheel_that_torch_preloads_comes_before_its_rpath(lab, healthy, preloads):
    env = plant_cuda_torch(lab, init="lambda: _preload_cuda_deps()" * preloads)
    linked, wheel = FAKES / "libnccl.so.2", lab.path / "site/nvidia/nccl/lib/libnccl.so.2"
    wheel.parent.mkdir(parents=True)
    wheel.symlink_to(linked)
    library = lab.write("site/torch/lib/libtorch_cuda.so", "")
    link = ("-shared", "-o", library, f"-Wl,--no-as-needed,-rpath,{FAKES}", linked)
    subprocess.run([os.environ.get("CC", "cc"), *link], check=True)
    result = check(lab, "--cudart-lib", FAKES / "libcudart.so.13", code=0, env=env)
    assert (
        str(wheel if preloads else linked.resolve()) in result.findings["software.nccl"]["summary"]
    )


@pytest.mark.torch("1.13")
def test_a_real_cpu_only_torch_warns_and_the_all_reduce_still_runs(lab, healthy):
    if not (lab.torch.parents[1] / "conda-meta").exists():
        pytest.skip("a CPU-only torch comes from conda-forge, and there is no conda here")
    result = check(lab, "--python", lab.torch, code=0)
    assert (
        "without CUDA" in only_trouble(result, "software.torch", "warn")["summary"]
        and result.allreduce
    )


@pytest.mark.torch
@pytest.mark.needs("old-nccl")
def test_a_real_older_nccl_beside_a_real_cuda_torch(lab, healthy):
    (site,) = (ROOT / "build/deps/old-nccl").glob("lib/python3*/site-packages")
    result = check(
        lab,
        "--python",
        lab.torch,
        "--cudart-lib",
        FAKES / "libcudart.so.13",
        code=1,
        env={"PYTHONPATH": site},
    )
    finding = only_trouble(result, "software.nccl-shadow", "fail")
    assert (
        f"NCCL 2.18.1 from {site}" in finding["summary"] and "nvidia-nccl-cu13==" in finding["fix"]
    )
    assert (
        result.findings["software.import"]["status"]
        == result.findings["allreduce.sums"]["status"]
        == "skip"
    )


@pytest.mark.torch
def test_a_gpu_too_new_for_a_real_torch_whose_own_nccl_works(lab, healthy):
    for gpu in range(4):
        healthy.gpu(gpu, capability=200)
    result = check(lab, "--python", lab.torch, "--cudart-lib", FAKES / "libcudart.so.13", code=1)
    assert only_trouble(result, "software.arch", "fail")["gpus"] == [0, 1, 2, 3]
    assert result.findings["software.nccl-shadow"]["status"] == "pass"
    assert str(lab.torch.parents[1]) in result.findings["software.nccl"]["summary"]


@pytest.mark.parametrize(
    ("id", "setup"),
    [
        ("host.shm", "mount -t tmpfs -o size=64m none /dev/shm"),
        ("host.shm", f"{PRIVATE_DEV} && rm /dev/shm"),
        ("host.memlock", "ulimit -S -l 64"),
        ("host.files", "ulimit -S -n 256"),
        ("host.stack", "ulimit -S -s 2048"),
        ("host.iommu", {"iommu": "DMA-FQ"}),
        ("host.acs", {"acs": 0x1D}),
    ],
)
def test_a_fault_of_the_host_warns_and_the_all_reduce_still_runs(lab, healthy, unshare, id, setup):
    setup = setup if isinstance(setup, str) else plant_sysfs(lab, **setup)
    result = check(lab, "--no-python", prefix=in_namespace(unshare, setup, "--uts"), code=0)
    assert (
        result.findings[id]["status"] == "warn" and result.findings[id]["fix"] and result.allreduce
    )


@pytest.mark.parametrize(("nodes", "status"), [(1, "pass"), (2, "warn")])
def test_what_keeps_other_nodes_away_warns_only_if_there_are_any(lab, unshare, nodes, status):
    setup = "hostname unknown.invalid && echo 'hosts: files' >nss && mount --bind nss /etc/nsswitch.conf"
    meeting = [*Nodes(lab, 2).options, "--node-rank=0", "--rdzv-conf=timeout=1"] * (nodes - 1)
    prefix = in_namespace(unshare, setup, "--uts")
    env = {"NCCL_SOCKET_IFNAME": "lo"}
    findings = check(lab, "--no-python", *meeting, prefix=prefix, code=1, env=env).findings
    assert findings["host.name"]["status"] == findings["settings.interface"]["status"] == status
    assert "does not resolve" in findings["host.name"]["summary"]


def test_a_host_name_on_loopback_is_no_fault(lab, healthy, unshare):
    setup = "hostname gpu1 && echo '127.0.1.1 gpu1' >hosts && mount --bind hosts /etc/hosts"
    result = check(lab, "--no-python", prefix=in_namespace(unshare, setup, "--uts"), code=0)
    found = result.findings["host.name"]
    assert (found["status"], found["summary"]) == ("pass", "gpu1 is 127.0.1.1")


def test_shared_memory_with_no_limit_is_not_full(lab, healthy, unshare):
    prefix = in_namespace(unshare, "mount -t tmpfs -o size=0 none /dev/shm")
    assert check(lab, "--no-python", prefix=prefix, code=0).findings["host.shm"]["status"] == "pass"


def test_a_list_of_gpus_that_cuda_cuts_short(lab, healthy):
    result = check(lab, "--no-python", code=0, env={"CUDA_VISIBLE_DEVICES": "1,2,9,3"})
    assert "'9' is not a GPU" in only_trouble(result, "settings.visible", "warn")[
        "summary"
    ] and result.allreduce["gpus"] == [1, 2]


@pytest.mark.parametrize(
    ("value", "status", "chosen"),
    [
        (None, "pass", "eth0"),
        ("^docker0", "pass", "lo"),
        ("=eth", "fail", None),
        ("ib,eth", "pass", "eth0"),
    ],
)
@pytest.mark.needs("ip")
def test_our_reading_of_an_interface_list_is_the_real_nccls(lab, unshare, value, status, chosen):
    for library in (REAL_NCCL, FAKES / "libnccl.so.2"):
        env = {
            "NCCL_SOCKET_IFNAME": value,
            "NCCL_SOCKET_FAMILY": "AF_INET",
            "NCCL_DEBUG_LEVELS": "INFO",
        }
        result = check(
            lab,
            "--no-python",
            "--nccl-lib",
            library,
            prefix=in_namespace(unshare, NETWORK, "--net"),
            code=1,
            env=env,
        )
        finding = result.findings["settings.interface"]
        assert finding["status"] == status and finding["summary"].startswith(
            chosen or "NCCL finds no"
        )
        assert ("confirmed by the library" in finding["summary"]) == (
            library == REAL_NCCL and chosen == "eth0"
        )


def test_a_ci_run_does_not_pass_untested(lab, healthy):
    healthy.gpu(0, used=9 * GIB)
    assert (
        check(lab, "--no-python", "--gpus", 0, code=0).findings["allreduce.sums"]["status"]
        == "skip"
    )
    assert (
        check(lab, "--no-python", "--gpus", 0, "--strict", code=1).findings["gpu.users"]["status"]
        == "fail"
    )
    only_trouble(
        check(lab, "--no-python", "--gpus", 1, "--min-busbw", 1, code=1),
        "allreduce.bandwidth",
        "fail",
    )
    assert (
        "not tested"
        in check(lab, "--no-python", "--gpus", 0, "--min-busbw", 1, code=1).findings[
            "allreduce.sums"
        ]["summary"]
    )


def test_the_last_line_says_when_no_all_reduce_was_run(lab, healthy):
    healthy.gpu(0, used=9 * GIB)
    command = ("check", "--no-python", "--gpus", 0)
    assert (
        lab.launch(*command)
        .ends(0)
        .out.splitlines()[-1]
        .startswith("OK, but no all-reduce was run: 0")
    )
    out = lab.launch(*command, "--force-check").ends(0).out
    last = out.splitlines()[-1]
    assert re.fullmatch(r"OK: 0 failures, .* skipped, in [\d.]+ s", last) and healthy.touched == [0]


def test_the_three_reports_keep_users_text_as_text(lab, healthy):
    healthy.gpu(1, ecc=1, recovery=-1)
    value = os.fsdecode(b'<a b="&">\x1b[2J\xff\xef\xbf\xbe')
    job = lab.launch("check", "--no-python", "--junit", "junit.xml", env={"NCCL_ALGO": value}).ends(
        1
    )
    assert "\x1b" not in job.out and job.err == ""
    assert re.search(r"\nfail  gpu.ecc: .*\n +fix: .*\n\nNOT OK: 1 failure", job.out)
    suite = ElementTree.parse(lab.path / "junit.xml").find("testsuite")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["gpu.ecc"]
    assert suite.get("failures") == "1" and int(suite.get("tests")) == len(suite)
    assert "fix: have the administrator run" in suite.find("*/failure").text
    times = {case.get("name"): float(case.get("time")) for case in suite}
    assert 0 < times["driver.present"] < float(suite.get("time")) > times["allreduce.sums"] > 0
    assert '<a b="&">' in suite.find("*[@name='settings.nccl']/system-out").text
    assert "\x1b[2J" in json.dumps(
        check(lab, "--no-python", code=1, env={"NCCL_ALGO": value}).findings
    ).encode().decode("unicode_escape")


@pytest.mark.parametrize("plain", [None, "1"])
def test_colour_on_a_terminal(lab, healthy, plain):
    ours, theirs = os.openpty()
    job = lab.launch(
        "check",
        "--no-python",
        "--gpus",
        "0",
        stdout=theirs,
        stderr=theirs,
        env={"NO_COLOR": plain, "TERM": "xterm"},
    )
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError):  # how a pseudo-terminal ends
        while True:
            screen += os.read(ours, 65536)
    os.close(ours)
    job.ends(0)
    assert bool(re.search(rb"\x1b\[[\d;]+mpass", screen)) == (not plain)


@pytest.mark.parametrize(
    "words",
    [
        ["--gpus", "9"],
        ["--tee", "3"],
        ["train.py"],
        ["--junit", "no/where.xml"],
        ["--expect-gpus", "0"],
        ["--python", "./absent"],
    ],
)
def test_bad_usage(lab, healthy, words):
    assert lab.launch("check", *words).ends(2).out == ""


def test_a_gpu_is_found_by_its_device_file(lab, healthy):
    for gpu, minor in enumerate([2, 3, 0, 1]):
        healthy.gpu(gpu, minor=minor)
    check(lab, "--no-python", "--gpus=/dev/nvidia0,/dev/nvidia3", code=0)
    assert healthy.touched == [1, 2]
    assert "no GPU has the device file" in lab.launch("check", "--gpus=/dev/nvidia4").ends(2).err
