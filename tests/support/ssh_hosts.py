"""Machines of network.py that each run a real sshd, and the machine at which the user types.

The user's machine is m0, and has no sshd. Its ~/.ssh/config calls it gpu0, and calls the hosts m1,
m2, ... gpu1, gpu2, ...; no other machine knows any of these names. Each machine has its own
/etc/passwd and an empty /etc/ssh, so ssh needs no option and reads none of the system's files.
The test's folder is on all machines. Below it, `home` and `tmp` are each machine's own.

To try a command by hand:

    tests/isolated build/deps/tests/bin/python tests/support/ssh_hosts.py 2 \\
        'gpulaunch --hosts gpu1,gpu2 train.py'
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import SkipTest

from checkup import HEALTHY_CARD
from fake_node import FakeNode
from lab import FAKES, GPULAUNCH, Lab, parent, proc_file, state, wait_until
from network import Network

PORT = 2222
SSHD_CONFIG = """
    Port {port}
    HostKey {path}/ssh/host_key
    AuthorizedKeysFile {path}/ssh/key.pub
    StrictModes no
    PidFile none
    SetEnv {variables}
"""
SSH_CONFIG = """
    Host *
        IdentityFile {path}/ssh/key
        UserKnownHostsFile {path}/ssh/known_hosts
        HostKeyAlias any
        KexAlgorithms curve25519-sha256
"""
OWN_FILES = """
    mount -t tmpfs none /run; mkdir /run/sshd; mount -t tmpfs none /etc/ssh
    mount --bind ssh/passwd /etc/passwd; mount --bind ssh/shadow /etc/shadow
    cat /proc/sys/kernel/random/uuid >/run/boot_id
    mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
    mount --bind {home} home; mount --bind {tmp} tmp
"""
# What a login has on every machine. It has neither the tests' Python nor their PYTHONPATH.
OF_A_LOGIN = ("TEST_MARK", "TMPDIR", "LANG", "ASAN_OPTIONS", "UBSAN_OPTIONS", "FAKE_GPU_NODE")
OF_A_LOGIN += ("FAKE_GPU_FABRIC",)


class Host:
    def __init__(self, lab, network, shared_home):
        self.lab, self.number = lab, len(network.machines)
        self.machine = network.add()
        self.name, self.alias = self.machine.name, f"gpu{self.number}"
        self.address = f"10.7.0.{self.number + 1}"
        self.run, self.prefix = self.machine.run, self.machine.prefix
        self.folder = lab.path / self.name
        self.home = lab.path / "m0/home" if shared_home else self.folder / "home"
        self.tmp = self.folder / "tmp"
        self.tmp.mkdir(parents=True)
        self.home.mkdir(exist_ok=True)
        self.run(OWN_FILES.format(home=self.home, tmp=self.tmp))
        self.sshd = self.gpus = None

    def add_gpus(self, count):
        self.gpus = FakeNode(self.folder / "gpus", FAKES, count)
        self.gpus.set(busbw=100)
        for gpu in range(count):
            self.gpus.gpu(gpu, minor=gpu, uuid=f"GPU-a{self.number}-{gpu}", **HEALTHY_CARD)
        self.run(f"mount --bind {self.gpus.path} gpus")

    def serve(self, wrapper=()):
        self.log = self.folder / "sshd.log"
        self.log.touch()
        command = ["/usr/sbin/sshd", "-D", "-E", self.log, "-f", self.lab.path / "ssh/sshd_config"]
        self.sshd = subprocess.Popen([*self.prefix, *wrapper, *command], stdin=subprocess.DEVNULL)

    @property
    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    def hide(self, folder):
        """On this host the folder is empty."""
        self.run(f"mount -t tmpfs none {folder}")

    def at_login(self, script):
        """Debian's bash reads this file for a command from sshd too."""
        (self.home / ".bashrc").write_text(script)

    def processes(self):
        """All that run here, with or without the test's mark, except the listening sshd."""
        own = network_of(self.machine.holder.pid)
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        pids -= {self.machine.holder.pid, self.sshd and self.sshd.pid}
        return {pid: proc_file(pid, "comm").strip() for pid in pids if network_of(pid) == own}

    def named(self, name):
        return [pid for pid, comm in self.processes().items() if comm == name]

    def kill(self, pid, number=signal.SIGKILL):
        """Only the test's processes are in this network namespace."""
        with contextlib.suppress(ProcessLookupError):
            if network_of(pid) == network_of(self.machine.holder.pid):
                os.kill(pid, number)

    def reset(self):
        """Both ends see its ssh connections close. The nodes' own connections stay."""
        for pid in self.named("sshd"):
            self.kill(pid)

    def hang(self):
        """Its ssh connections carry nothing until `resume`. The nodes' own connections work."""
        for pid in self.named("sshd"):
            self.kill(pid, signal.SIGSTOP)
            wait_until(lambda pid=pid: state(pid) in ("T", "Z", ""))

    def resume(self):
        for pid in self.named("sshd"):
            self.kill(pid, signal.SIGCONT)

    def files(self):
        """What has been written into its home and its temporary folder."""
        found = [*self.home.rglob("*"), *self.tmp.glob("gpulaunch*")]
        given = (".bashrc", "config", ".pruned")
        return [f for f in found if f.name not in given and (f.parent == self.tmp or f.is_file())]

    def close(self):
        if self.sshd:
            self.sshd.kill()
            self.sshd.wait()
        while pids := self.processes():
            for pid in pids:
                self.kill(pid)


def network_of(pid):
    """None for a zombie, and for a process that is gone."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")


class SshHosts:
    """`hosts[0]` is the user's machine, and `hosts[n]` is gpu<n>."""

    def __init__(self, lab, network):
        with open("/proc/self/uid_map") as uids:
            if os.geteuid() or uids.read().split()[2] == "1":
                raise SkipTest("sshd needs the real root")
        self.lab, self.network, self.all, self.jump = lab, network, [], None

    def __getitem__(self, number):
        return self.all[number]

    def start(self, count, gpus=0, jump=False, shared_home=False, shell="/bin/bash", wrapper=()):
        """With `jump`, the user's machine reaches only a further one, whose sshd has the default
        MaxStartups. Each machine has `gpus` stand-in GPUs. `wrapper` starts each sshd."""
        lab = self.lab
        for name in ("home", "gpus", "fabric"):
            (lab.path / name).mkdir()
        lab.env["HOME"] = str(lab.path / "home")
        if gpus:
            lab.env |= {"FAKE_GPU_NODE": lab.path / "gpus", "FAKE_GPU_FABRIC": lab.path / "fabric"}
            lab.env["LD_LIBRARY_PATH"] = FAKES
        self.write_server_files(shell)
        for _ in range(1 + count + jump):
            self.all.append(Host(lab, self.network, shared_home))
            if gpus:
                self.all[-1].add_gpus(gpus)
        self.remote = self.all[1 : count + 1]
        if jump:
            self.jump = self.all[-1]
            self[0].run("ip addr flush dev lan0; ip link set lan0 down")
            self.network.plug(0, "fast", "out0", "10.8.0.1/24")
            self.network.plug(self.jump.number, "fast", "out0", "10.8.0.2/24")
        self.configure()
        for host in self.all[1:]:
            host.serve(wrapper)
        wait_until(lambda: all("listening on ::" in h.log.read_text() for h in self.all[1:]))
        return self

    def write_server_files(self, shell):
        lab = self.lab
        users = f"root:x:0:0::{lab.path}/home:{shell}\nsshd:x:103:65534::/run/sshd:/bin/false\n"
        lab.write("ssh/passwd", users)
        lab.write("ssh/shadow", "root:*:20000:0:99999:7:::\n")
        for name in ("key", "host_key"):
            command = ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", lab.path / "ssh" / name]
            subprocess.run(command, check=True)
        lab.write("ssh/known_hosts", "any " + (lab.path / "ssh/host_key.pub").read_text())
        variables = " ".join(f"{name}={lab.env[name]}" for name in OF_A_LOGIN if name in lab.env)
        config = SSHD_CONFIG.format(port=PORT, path=lab.path, variables=variables)
        lab.write("ssh/sshd_config", config)

    def configure(self, first=""):
        """Writes the user's ~/.ssh/config. ssh takes the first value that it finds."""
        text = f"{first}\nHost gpu0\nHostName {self[0].address}\n"
        for host in self.remote:
            text += f"Host {host.alias}\nHostName {host.address}\nPort {PORT}\n"
            text += "ProxyJump gate\n" * bool(self.jump)
        text += f"Host gate\nHostName 10.8.0.2\nPort {PORT}\n"
        self.lab.write("m0/home/.ssh/config", text + SSH_CONFIG.format(path=self.lab.path))

    def spawn(self, *command, on=0, **options):
        return self.lab.spawn(*self[on].prefix, *command, **options)

    def launch(self, *args, **options):
        return self.spawn(GPULAUNCH, *args, **options)

    def run(self, code, *args, **options):
        return self.launch(*args, **options).ends(code, alone=False)

    def launcher(self, job):
        """The pids of the command's own processes, by name. A node on m0 has further ones."""
        found, names = [job.pid], self[0].processes()
        for name in ("gl-warden", "gl-supervisor"):
            found += [pid for pid in names if names[pid] == name and parent(pid) == found[-1]]
        return {names[pid]: pid for pid in found if pid in names}

    def ssh_to(self, host):
        found = self[0].named("ssh")
        return [pid for pid in found if host.alias in proc_file(pid, "cmdline").split("\0")]

    def processes(self):
        return {host.name: found for host in self.all if (found := host.processes())}

    def become_idle(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes())
        assert not (left := self.processes()), left

    def become_clean(self):
        """No process is left on any machine, and no file but the user's own record."""
        self.become_idle()
        left = [file for host in self.all for file in host.files()]
        assert all(self[0].home in file.parents for file in left), left

    def close(self):
        for host in self.all:
            host.close()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("line", help="for bash on the user's machine")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--jump", action="store_true")
    parser.add_argument("--shared-home", action="store_true")
    options = vars(parser.parse_args())
    line = options.pop("line")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), Path(sys.executable))
        lab.env["PATH"] = f"{GPULAUNCH.parent}:{lab.env['PATH']}"
        lab.script("print('rank', RANK, 'on', os.uname().nodename, sys.argv[1:])")
        network = Network(lab.path)
        with contextlib.closing(network), contextlib.closing(SshHosts(lab, network)) as hosts:
            hosts.start(**options)
            env = {name: str(value) for name, value in lab.env.items()}
            subprocess.run([*hosts[0].prefix, "bash", "-c", line], env=env, check=False)
            print(*(file.read_text() for file in lab.path.glob("sanitizer.*")), end="")
            hosts.become_clean()


if __name__ == "__main__":
    main()
