"""Whole scripts under forkserver, which is the default from Python 3.14, and under spawn."""

import json
import subprocess
import sys
import textwrap

import pytest

# Runs the script as a container's first process would, and counts the orphans that are left for it.
FIRST_PROCESS = """
import subprocess, sys, psutil
from potluck.machine.linux import adopt_orphans
adopt_orphans()
subprocess.run([sys.executable, "tools/train.py"], check=True)
print([child.pid for child in psutil.Process().children()])
"""
HEAD = """
import json, multiprocessing, os, sys, psutil

class Rows:
    def __len__(self): return 2
    def __getitem__(self, index): return observe()

def persistent(method):
    import potluck
    options = dict(multiprocessing_context=method, persistent_workers=True, share="none", collate_fn=list)
    return potluck.DataLoader(Rows(), 2, num_workers=1, **options)

def family(loader):
    worker = psutil.Process(loader._iterator._workers[0].pid)
    return [process.pid for process in (worker, *worker.children())]
"""


def run(folder, source):
    (folder / "tools").mkdir(exist_ok=True)
    (folder / "tools/train.py").write_text(HEAD + textwrap.dedent(source))
    command = [sys.executable, "-c", FIRST_PROCESS]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return map(json.loads, done.stdout.splitlines())


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_fork_server_is_reaped_even_if_its_loader_lives_until_the_exit(method, tmp_path):
    source = f"""
        import weakref
        weakref.finalize(Rows, int)  # At exit, such finalizers now run after multiprocessing's own.
        observe = os.getpid
        if __name__ == "__main__":
            list(loader := persistent({method!r}))
            print(family(loader))
    """
    (worker, server), orphans = run(tmp_path, source)
    assert not {worker, server} & set(orphans)


def test_pythons_fork_server_imports_potluck_for_all_workers_and_changes_nothing_else(tmp_path):
    (tmp_path / "simplejpeg.py").write_text("open('wrong path', 'w')")  # The script's own path leaves it out.
    source = """
        def observe():
            return os.getppid(), [name for name in os.environ if "PRELOAD" in name]

        def draws(_):
            import numpy, torch
            return "potluck.loader" in sys.modules, numpy.random.rand(), torch.rand(1).item()

        if __name__ == "__main__":
            [[first, _]] = loader = persistent("forkserver")
            psutil.Process(family(loader)[0]).kill()
            [[second, _]] = loader
            with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
                others = pool.map(draws, range(2), 1)
            print(json.dumps([first, second, others, loader.stats().workers_replaced]))
    """
    (first, second, others, replaced), _ = run(tmp_path, source)
    assert replaced == 1
    assert first == second == [first[0], []]  # One server forked both.
    preloaded, from_numpy, from_torch = map(set, zip(*others, strict=True))
    assert (preloaded, len(from_numpy), len(from_torch)) == ({True}, 2, 2)
    assert not (tmp_path / "wrong path").exists()
