"""A real Ray cluster, on machines made of namespaces that have a network of their own and no route out.

Ray listens on every interface and probes cloud metadata addresses, so it is never started anywhere else.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import psutil

from potluck.client import control
from potluck.client.home import Home

ADDRESS = "198.18.0.1:6379"

_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1", "OMP_NUM_THREADS": "1"}


def unavailable():
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"needs the program {missing[0]}"
    if not find_spec("ray"):
        return "needs Ray"
    trial = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"can't make network namespaces: {trial.stderr.strip()}" if trial.returncode else None


class Machine:
    """All of its processes end with it, and it ends with this process."""

    def __init__(self, number, folder, environment):
        self.name, self.ip = f"machine{number}", f"198.18.0.{number + 1}"
        self.home = folder / f"home{number}"
        self._environment = environment | {"POTLUCK_HOME": str(self.home)}
        script = f'hostname {self.name}; mount -t tmpfs none "$RAY_TMPDIR"; ip link set lo up; echo; read _'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-ec", script], stderr=subprocess.PIPE, env=self._environment, **pipes
        )
        assert self._holder.stdout.readline(), self._holder.stderr.read()
        (self._init,) = psutil.Process(self._holder.pid).children()
        self.pid = self._init.pid
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def start(self, *command, **options):
        enter = [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--uts",
            "--pid",
            "--mount",
            f"--wd={os.getcwd()}",
        ]
        return subprocess.Popen([*enter, *map(str, command)], env=self._environment, text=True, **options)

    def run(self, *command):
        with tempfile.TemporaryFile("w+") as log:  # Not a pipe, which daemons would keep open.
            status = self.start(*command, stdout=log, stderr=log).wait(timeout=150)
            log.seek(0)
            output = log.read()
        assert status == 0, output
        return output

    def processes(self):
        ours, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/pid") == ours)
        return found

    def status(self):
        """Of its own Potluck server."""
        with mock.patch("socket.gethostname", return_value=self.name):
            return control.status(Home(self.home))

    def cpu_s(self):
        total = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def received_bytes(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.split()[0].startswith(("eth", "port")))

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._holder.communicate()


@contextlib.contextmanager
def ray_cluster(cpus, **variables):
    """One machine for each number of CPUs that Ray is told of. The first is the head."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        (folder / "t").mkdir()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        own = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(folder / "t"),
        }
        environment = inherited | _QUIET | own | variables
        machines = [
            stack.enter_context(contextlib.closing(Machine(number, folder, environment)))
            for number in range(len(cpus))
        ]
        _wire(machines)
        for machine, count in zip(machines, cpus, strict=True):
            _start_ray(machine, count, is_head=machine is machines[0])
        yield machines


def _wire(machines):
    head, *others = machines
    head.run(
        "sh", "-ec", f"ip link add hub type bridge; ip addr add {head.ip}/24 dev hub; ip link set hub up"
    )
    for number, machine in enumerate(others):
        pair = ["type", "veth", "peer", "name", "eth0", "netns", str(machine.pid)]
        inside = ["nsenter", f"--target={head.pid}", "--net"]
        subprocess.run(
            [*inside, "ip", "link", "add", f"port{number}", "up", "master", "hub", *pair], check=True
        )
        machine.run("sh", "-ec", f"ip addr add {machine.ip}/24 dev eth0; ip link set eth0 up")
    for machine in machines:
        routes = machine.run("ip", "-4", "route").splitlines()
        assert [route.split()[0] for route in routes] == ["198.18.0.0/24"], routes


def _start_ray(machine, cpus, is_head):
    role = ["--head", "--port=6379", "--include-dashboard=false"] if is_head else [f"--address={ADDRESS}"]
    size = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=300000000"]
    machine.run(
        Path(sys.executable).with_name("ray"), "start", *role, *size, f"--node-ip-address={machine.ip}"
    )
