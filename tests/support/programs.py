"""Running whole programs, offline. One with many checks pays for its imports once."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback

from tests.support.files import ROOT
from tests.support.processes import python_path

PROGRAMS = ROOT / "tests" / "integrations" / "programs"
POTLUCK = (sys.executable, "-m", "potluck")

_QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "OMP_NUM_THREADS": "1",
}


@contextlib.contextmanager
def started(*command, cwd=None, paths=(), **environment):
    """Whatever is left of its process group is ended afterwards."""
    own = {"PYTHONPATH": python_path(*paths), "HF_HOME": os.path.join(os.environ["POTLUCK_HOME"], "hf")}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    variables = os.environ | _QUIET | own | environment
    with subprocess.Popen(
        [*map(str, command)], env=variables, cwd=cwd, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(*command, status=0, **options):
    """Its standard output and standard error."""
    with started(*command, **options) as process:
        output, errors = process.communicate(timeout=500)
    assert process.returncode == status, output + errors
    return output, errors


def run_checks(names):
    """In the program: runs each `check_` function among its globals, and reports all that fail."""
    checks = {name: check for name, check in names.items() if name.startswith("check_")}
    failed = []
    for name, check in checks.items():
        try:
            check()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    print(json.dumps({"checks": len(checks), "failed": failed}))
    sys.exit(bool(failed) or not checks)
