"""Test hosts on this machine: each has its own network, name and private folder, and a cable to a switch in `login`."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ADDRESSES = {"login": "10.0.0.9", "alpha": "10.0.0.1", "beta": "10.0.0.2"}
WORKERS = ("alpha", "beta")
UNSHARE = ["unshare", "--net", "--uts", "--mount"]

# mpirun's launch agent, in place of ssh. Like ssh, it passes on little of the environment.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
holder=$(cat "$(dirname "$0")/$1.pid") || exit 255
shift
exec nsenter --target "$holder" --net --uts --mount env -i PATH="$PATH" HOME="$HOME" sh -c "$*"
"""


class Hosts:
    def __init__(self, folder, holders):
        self.holders = holders
        self.private = folder / "private"  # another folder on each host
        self.hostfile = folder / "hostfile"
        self.hostfile.write_text("".join(f"{name} slots=2\n" for name in WORKERS))
        self.agent = folder / "agent"
        self.agent.write_text(AGENT)
        self.agent.chmod(0o755)
        self.private.mkdir()
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in ADDRESSES.items()))
        self.run("login", "ip", "link", "add", "cable", "type", "bridge")
        for name in WORKERS:
            self.run("login", "ip", "link", "add", name, "type", "veth", "peer", "cable", "netns", holders[name].pid)
            self.run("login", "ip", "link", "set", name, "master", "cable", "up")
        for name, address in ADDRESSES.items():
            (folder / f"{name}.pid").write_text(str(holders[name].pid))
            self.run(name, "hostname", name)
            self.run(name, "mount", "--bind", folder / "hosts", "/etc/hosts")
            self.run(name, "mount", "-t", "tmpfs", "private", self.private)
            self.run(name, "ip", "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                self.run(name, "ip", "link", "set", link, "up")

    def on(self, name):
        """What goes before a command that is to run on that host."""
        enter = ["nsenter", "--target", str(self.holders[name].pid), "--net", "--uts", "--mount"]
        return [*enter, "env", f"PRTE_MCA_plm_ssh_agent={self.agent}"]

    def run(self, name, *command):
        subprocess.run([*self.on(name), *map(str, command)], check=True)

    def cut_off(self, name):
        """From now on packets vanish, and neither side is told."""
        self.run("login", "ip", "link", "set", name, "down")

    def processes(self, name):
        """The id and the name of everything that runs on a host."""
        holder = self.holders[name].pid
        network = os.readlink(f"/proc/{holder}/ns/net")
        found = {}
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == network:
                    found[int(link.parts[2])] = (link.parents[1] / "comm").read_text().strip()
        return {pid: program for pid, program in found.items() if pid != holder}


@contextlib.contextmanager
def cluster(folder):
    """Skips the test where namespaces are not permitted. Whatever still runs on the hosts at the end is killed."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("test hosts need util-linux and iproute2")
    trial = [*UNSHARE, "sh", "-c", "ip link add type veth && ip link add type bridge"]
    if subprocess.run(trial, capture_output=True).returncode != 0:
        pytest.skip("network namespaces are not permitted")
    with contextlib.ExitStack() as stack:
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holders = {
            n: stack.enter_context(subprocess.Popen([*UNSHARE, "sh", "-c", "echo; exec cat"], **pipes))
            for n in ADDRESSES
        }
        for holder in holders.values():
            assert holder.stdout.readline() == b"\n"
        hosts = Hosts(folder, holders)
        try:
            yield hosts
        finally:
            for pid in (pid for name in ADDRESSES for pid in hosts.processes(name)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)
