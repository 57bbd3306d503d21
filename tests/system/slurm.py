"""A real Slurm of two nodes, on the machines of network.py, with its own munge and files."""

import os
import shutil

import pytest
from lab import wait_until

CONF = """
    ClusterName=test
    SlurmctldHost=m0
    SlurmUser=root
    AuthInfo=socket={path}/munge.socket
    StateSaveLocation={path}
    SlurmdSpoolDir={path}/spool.%n
    SlurmctldPidFile={path}/slurmctld.pid
    SlurmdPidFile={path}/slurmd.%n.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    SlurmdParameters=config_overrides
    SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
    WaitTime=1
    NodeName=m[0-1] CPUs=4
    PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, lab, network):
        daemons = ("munged", "slurmctld", "slurmd", "srun")
        if not all(shutil.which(name, path=lab.env["PATH"]) for name in daemons):
            pytest.skip("this needs Debian's slurmctld, slurmd, slurm-client and munge")
        with open("/proc/self/uid_map") as uids:
            if os.geteuid() or uids.read().split()[2] == "1":
                pytest.skip("slurmd needs the real root")
        self.lab = lab
        path = lab.path / "slurm"
        lab.env["SLURM_CONF"] = lab.write("slurm/slurm.conf", CONF.format(path=path))
        lab.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        (path / "munge.key").write_bytes(os.urandom(128))
        self.machines = [
            network.add(decoys=True, hosts="10.7.0.1 m0\n10.7.0.2 m1") for _ in range(2)
        ]
        files = [f"--{kind}-file={path}/munge.{kind}" for kind in ("key", "pid", "seed")]
        lab.spawn("munged", "--foreground", "--force", f"--socket={path}/munge.socket", *files)
        wait_until((path / "munge.socket").exists)
        self.run("slurmctld", "-D", "-c")
        for machine in self.machines:
            lab.spawn(*machine.prefix, "slurmd", "-D")
        wait_until(lambda: self.ask("sinfo", "-h", "-t", "idle", "-o", "%D %t") == "2 idle")

    def run(self, *command, **options):
        return self.lab.spawn(*self.machines[0].prefix, *command, **options)

    def ask(self, *command):
        job = self.run(*command)
        job.wait()
        return job.out.strip()
