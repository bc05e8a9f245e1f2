"""`potluck run`. Most of these programs import no torch, and neither may the launcher."""

import signal
import sys
import textwrap

import pytest

from tests.support.programs import POTLUCK, finished, started

NO_LOADER = "potluck: no loader was seen: the program did not read from a torch DataLoader.\n"


@pytest.fixture
def write(tmp_path):
    def write(source, name="train.py"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_program_sees_what_python_would_show_it(write, tmp_path, target):
    write("""
        import sys
        print(__name__, __file__, sys.argv, sys.path, sys.stdout.write_through, "torch" in sys.modules)
        sys.exit(7)
    """)
    command, options = [*target, "--tune", "-m", "--", "--help", "a b", ""], {"cwd": tmp_path, "status": 7}
    output, errors = finished(sys.executable, "-u", "-m", "potluck", "run", *command, **options)
    assert output == finished(sys.executable, "-u", *command, **options)[0]
    assert errors == NO_LOADER


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_program(write, number):
    script = write("""
        import os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(os.getpid(), flush=True)
        while True:
            __import__("time").sleep(0.05)
    """)
    with started(*POTLUCK, "run", script) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(60) == -number


def test_child_pythons_keep_their_sitecustomize_and_need_no_potluck(write):
    own = write("import sys; sys.customized = True", "own/sitecustomize.py")
    script = write("""
        import os, subprocess, sys
        check = "import sys, sitecustomize as s;"
        check += "print(sys.customized, 'own' in s.__file__, 'torch' in sys.modules)"
        exec(check)
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", check], check=True)
        bare = "import sys; sys.modules['potluck'] = None; import site; site.main(); " + check
        subprocess.run([sys.executable, "-S", "-c", bare], check=True)
    """)
    assert finished(*POTLUCK, "run", script, paths=[own.parent]) == ("True True False\n" * 3, NO_LOADER)


def test_a_shell_script_and_closed_streams(write):
    script = write(f"#!/bin/sh\nexec {sys.executable} -c 'import os; os.close(2); exit(3)'", "job.sh")
    script.chmod(0o700)
    assert finished(*POTLUCK, "run", script, status=3) == ("", "")


def test_a_missing_program(tmp_path):
    _, errors = finished(*POTLUCK, "run", "trian.py", cwd=tmp_path, status=1)
    assert "trian.py is neither a script nor a command" in errors


@pytest.mark.slow
def test_options_and_closing_lines_as_a_rank(write):
    """As `torchrun -m potluck run` starts it. The loaders are gone before the program fails."""
    script = write("""
        from potluck import DataLoader as Ours  # Potluck is what imports torch.
        import gc, weakref
        from torch.utils.data import DataLoader, IterableDataset
        from potluck.loader.config.options import is_tuned

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(range(3))

        loaders = [DataLoader(range(8), num_workers=3), DataLoader(range(4)), Ours(range(1), num_workers=1)]
        loaders += [DataLoader(Stream(), num_workers=2)]
        print([(is_tuned(one), one.share, len(list(one))) for one in loaders])
        first = weakref.ref(loaders.pop(0)._runtime)
        gc.collect()
        raise KeyError(first())
    """)
    command = [*POTLUCK, "run", "--tune", "--share", "none", script]
    output, errors = finished(*command, status=1, RANK="1", WORLD_SIZE="2")
    assert output == f"{[(True, 'none', 8), (False, 'none', 4), (True, 'none', 1), (False, 'none', 6)]}\n"
    *_, error, time, _, step = errors.splitlines()
    assert error == "KeyError: None"
    assert time.startswith("potluck (rank 1): 19 samples; waited ")
    assert step.startswith("potluck (rank 1): next: ")


def test_a_rank_that_outlives_the_program_prints_its_own_lines(write):
    script = write("""
        import subprocess, sys
        from potluck.integrations import totals
        if sys.argv[1:]:
            totals.note_bypass("Late")
            print(flush=True)
            sys.stdin.read()
        else:
            rank = subprocess.Popen([sys.executable, __file__, "rank"], stdout=subprocess.PIPE)
            rank.stdout.readline()
    """)
    with started(*POTLUCK, "run", script) as process:
        assert process.wait(60) == 0
        assert process.communicate(timeout=60)[1] == NO_LOADER + "potluck: Late ran without Potluck.\n"
