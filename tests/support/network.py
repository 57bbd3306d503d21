"""Machines for the tests: network, mount and host-name namespaces, joined by bridges that are in a
namespace too. Machine n has 10.7.0.n+1 and fd07::n+1 on `lan0`. There is no DNS."""

import subprocess
from unittest import SkipTest

from lab import proc_file, wait_until


class Machine:
    def __init__(self, name):
        self.name = name
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "cat"], stdin=subprocess.PIPE
        )
        # Until then, to enter its namespaces would be to enter our own.
        wait_until(lambda: proc_file(self.holder.pid, "comm") == "cat\n", "the namespaces")
        self.prefix = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount"]
        self.run(f"ip link set lo up; echo {name} >/proc/sys/kernel/hostname")

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)


class Network:
    def __init__(self, path):
        probe = "unshare --net --uts --mount ip link add name b type bridge"
        if subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
            raise SkipTest("this system lets us make no network namespace")
        self.path = path
        self.switch = Machine("switch")
        self.switch.run("for b in lan fast; do ip link add name $b up type bridge; done")
        self.machines = []

    def plug(self, number, bridge, name, *addresses):
        machine, end = self.machines[number], f"{bridge}{number}"
        self.switch.run(
            f"ip link add name {end} up master {bridge} type veth peer name {name} netns {machine.holder.pid}"
        )
        for address in addresses:
            machine.run(f"ip addr add {address} dev {name}" + " nodad" * (":" in address))
        machine.run(
            f"ip link set {name} up; until ip link show {name} | grep -q 'e UP'; do :; done"
        )

    def add(self, decoys=False, hosts="", ipv4=True):
        """As on Debian, the machine's own name is 127.0.1.1 unless `hosts` says otherwise."""
        number = len(self.machines)
        machine = Machine(f"m{number}")
        self.machines.append(machine)
        machine.prefix.append(f"--wd={self.path}")
        (self.path / f"hosts{number}").write_text(
            f"127.0.0.1 localhost\n{hosts}\n"
            + f"127.0.1.1 m{number}\n" * (f" m{number}" not in hosts)
        )
        (self.path / "nsswitch").write_text("hosts: files\npasswd: files\ngroup: files\n")
        machine.run(
            f"mount --bind hosts{number} /etc/hosts; mount --bind nsswitch /etc/nsswitch.conf"
        )
        if decoys:
            machine.run(
                "ip link add name docker0 up type veth peer name veth9; ip link set veth9 up;"
                "ip addr add 172.17.0.1/16 dev docker0; ip addr add 172.18.0.1/16 dev veth9"
            )
        addresses = [f"10.7.0.{number + 1}/24"] * ipv4 + [f"fd07::{number + 1}/64"]
        self.plug(number, "lan", "lan0", *addresses)
        return machine

    def cut(self, number):
        """Its packets vanish, and its cable seems sound."""
        self.switch.run(f"ip link set lan{number} nomaster")

    def mend(self, number):
        self.switch.run(f"ip link set lan{number} master lan")

    def close(self):
        for machine in [*self.machines, self.switch]:
            machine.holder.communicate()
