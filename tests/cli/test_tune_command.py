import inspect
import json
import multiprocessing
import re
import sys
import textwrap

import pytest
import torch

from potluck.cli.plot import draw
from potluck.cli.scripts.script import is_users
from potluck.machine.timeouts import timeouts
from potluck.stored.tunings import Machine, Traits
from potluck.tuning.result import Tuning
from potluck.tuning.search.history import Trial
from tests.support.commands import in_process, potluck

QUICK = ["--trial-seconds", "0.01", "--max-workers", "0"]
HEAD = """
import sys, pathlib
from torch.utils.data import DataLoader
"""
TRAIN = """
    print("hello from the script")
    valid = DataLoader(range(int(sys.argv[2])))
    train = DataLoader(range(30), 3, shuffle=True)
    if __name__ == "__main__":
        for batch in train:
            pathlib.Path("trained").touch()
"""


def _what_the_command_patches():
    methods = {"__delattr__": object.__delattr__, **vars(torch.utils.data.DataLoader)}  # Lightning adds it.
    return methods, sys.modules["__main__"], sys.path[:]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = _what_the_command_patches()
    yield
    sys.modules.pop("data", None)
    assert _what_the_command_patches() == before
    assert not (tmp_path / "trained").exists()


def write(source, name="train.py"):
    with open(name, "w") as file:
        file.write(HEAD + textwrap.dedent(source))
    return name


def test_a_script_is_tuned_without_training(tmp_path):
    source = """
        import pickle, torch

        class Mine(torch.utils.data.IterableDataset):
            def __iter__(self):
                pickle.loads(pickle.dumps(self))  # As a spawned worker needs.
                return iter(range(10**9))

        if __name__ == "__main__":
            print("hello from the script")
            for batch in DataLoader(Mine(), num_workers=1):
                pathlib.Path("trained").touch()
    """
    write(source)
    options = ["--trial-seconds", "0.01", "--max-prefetch", "1", "--json", "--plot", "map.svg"]
    done = potluck("tune", *options, "train.py", program=[sys.executable, "-m", "potluck"])
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["num_workers"] == 1
    assert "hello from the script" in done.stderr
    assert "<svg" in (tmp_path / "map.svg").read_text()


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        ([], "2 (train.py, line 7): range of 30, shuffled"),
        (["--loader", 1], "1 (train.py, line 6): range of 7"),
    ],
)
def test_the_loader_that_shuffles_is_tuned_unless_another_is_chosen(capfd, choice, chosen):
    assert in_process("tune", *QUICK, *choice, write(TRAIN), "--loader", "7") == 0
    output, errors = capfd.readouterr()
    assert f"* Loader {chosen}" in errors
    assert "--loader goes to train.py" in errors
    assert output.endswith("    num_workers=0\n")


@pytest.mark.parametrize(
    "source",
    [
        "loader = DataLoader(range(4))\nsys.exit()",
        """
        for attempt in range(2):
            try:
                for batch in DataLoader(range(4)):
                    pathlib.Path("trained").touch()
            except BaseException:
                pass
        """,
        """
        class Endless(DataLoader):
            def __init__(self):
                super().__init__(range(4))
                self.iterator = super().__iter__()
            def __iter__(self):
                yield next(self.iterator)
        for batch in Endless():
            pathlib.Path("trained").touch()
        """,
        """
        class Lines:
            def __init__(self, file): self.file = file
            def __len__(self): return 4
            def __getitem__(self, index): return self.file.tell()
        with open(__file__) as file:
            next(iter(DataLoader(Lines(file))))
        """,
    ],
    ids=["never read", "catches everything", "own iterator", "open file"],
)
def test_scripts_of_other_shapes(capfd, source):
    assert in_process("tune", *QUICK, write(source)) == 0
    assert capfd.readouterr().out.count("Best:") == 1


MAKE = """
    class Rows(list):
        def __init__(self, length, **attributes):
            super().__init__(range(length))
            vars(self).update(attributes)
    def make(length, shuffle=False, **attributes):
        return DataLoader(Rows(length, **attributes), shuffle=shuffle)
    def fit(loader): next(iter(loader))
    def evaluate(loader): next(iter(loader))
"""


@pytest.mark.parametrize(
    ("source", "chosen"),
    [
        (
            "val_loader = make(9, True)\ntrainloader = make(8)",
            "line 10, in make, from train.py, line 14): Rows of 8",
        ),
        ("a, b = make(9, True, train=False), make(8, root='/data/train/')", "Rows (train) of 8"),
        ("a, b = make(9), make(8)\nfit(b)", "Rows of 8"),
        ("a, b = make(9, True), make(8, True)\nevaluate(a)", "Rows of 8"),
        ("a, b = make(7, True), make(8, True)", "Rows of 8"),
    ],
    ids=["names", "splits", "read for training", "read for evaluation", "size"],
)
def test_loaders_are_told_apart_by_dataset_and_caller(capfd, source, chosen):
    assert in_process("tune", *QUICK, write(textwrap.dedent(MAKE) + source)) == 0
    (marked,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith("* Loader 2")]
    assert chosen in marked


def test_a_loader_that_seems_to_be_for_validation_is_called_so(capfd):
    assert in_process("tune", *QUICK, write(textwrap.dedent(MAKE) + "evaluate(make(4))\nmake(8, True)")) == 0
    assert "looks like a loader for validation" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("calls", "chosen"),
    [
        ("trainer.fit(Model())", "in train_dataloader"),
        ("trainer.validate(Model())\ntrainer.fit(Model())", "in train_dataloader"),
        ("a, b = DataLoader(range(60), shuffle=True), DataLoader(range(40))\ntrainer.fit(Model(), b, a)", ""),
    ],
    ids=["sanity check", "validation first", "built beforehand"],
)
def test_lightnings_training_loader_is_tuned(capfd, calls, chosen):
    pytest.importorskip("lightning")
    source = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def training_step(self, batch): pathlib.Path("trained").touch()
            def validation_step(self, batch): pass
            def configure_optimizers(self): return torch.optim.SGD([torch.ones(1, requires_grad=True)])
            def train_dataloader(self): return DataLoader(range(40), 8)
            def val_dataloader(self): return DataLoader(range(60), 30)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
    """
    assert in_process("tune", *QUICK, write(textwrap.dedent(source) + calls)) == 0
    (marked,) = re.findall(r"\* Loader.*", capfd.readouterr().err)
    assert chosen in marked
    assert "range of 40" in marked


def tune_in_a_fork(script):
    def command():
        timeouts.script_exit_s = 0.2
        sys.exit(in_process("tune", *QUICK, "--json", script))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(100)
    process.kill()
    return process.exitcode


RETRYING = """
    import threading, time
    while True:
        try:
            for batch in DataLoader(range({length})):
                pathlib.Path("trained").touch()
        except:
            {handler}
"""


@pytest.mark.parametrize(
    "handler",
    ["pass", "time.sleep(1000)", "threading.Thread(target=time.sleep, args=[1000]).start(); break"],
    ids=["retries", "waits", "leaves a thread"],
)
def test_a_script_that_will_not_stop_is_ended_after_the_answer(capfd, handler):
    assert tune_in_a_fork(write(RETRYING.format(length=4, handler=handler))) == 0
    output, errors = capfd.readouterr()
    assert json.loads(output)["num_workers"] == 0
    assert "did not stop" in errors


def test_a_script_that_will_not_stop_does_not_hide_an_error(capfd):
    assert tune_in_a_fork(write(RETRYING.format(length=0, handler="pass"))) == 1
    assert "the dataset is empty" in capfd.readouterr().err


@pytest.mark.parametrize("target", ["data:make", "data.py:make", "data:both", "data:ready"])
def test_a_function_may_give_the_loader(capfd, target):
    source = """
        make = lambda: DataLoader(range(4))
        both = lambda: {"classes": 3, "train": make()}
        ready = make()
    """
    write(source, "data.py")
    assert in_process("tune", *QUICK, target) == 0
    assert f"* Loader 1 ({target}" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("", ["data.py"], "data.py ended without building a DataLoader"),
        ("", ["missing.py"], "missing.py does not exist"),
        ("", ["."], ". is not a file"),
        ("", ["data:make"], "has no attribute 'make'"),
        ("", ["no_such_module:make"], "No module named 'no_such_module'"),
        ("make = dict", ["data:make"], "gave dict, not a DataLoader"),
        ("def (", ["data.py"], "SyntaxError"),
        ("sys.exit(2)", ["data.py"], "exited before it read from a loader, with status 2"),
        ("raise OSError('[red]\\x1b[2J')", ["data.py"], "OSError: [red]\\x1b[2J ("),
        ("DataLoader([])", ["data.py"], "the dataset is empty"),
        ("DataLoader([], shuffle=True)", ["data.py"], "The dataset is empty"),
        ("DataLoader([1], collate_fn=lambda _: 1 / 0)", ["data.py"], "ZeroDivisionError: division by zero"),
        ("import torch; torch.multiprocessing.spawn(print)", ["data.py"], "loaders in other processes"),
        ("DataLoader([1])", ["--loader", 2, "data.py"], "There is no loader 2"),
        ("DataLoader([1])", ["--memory", "lots", "data.py"], "is not a size"),
        ("", ["--plot", "map.txt", "data.py"], "--plot needs a file ending in .png"),
        ("", ["--plot", "nowhere/map.png", "data.py"], "nowhere is not a folder"),
    ],
)
def test_a_failure_names_its_cause_in_one_line(capfd, source, arguments, message):
    write(source, "data.py")
    assert in_process("tune", *QUICK, *arguments) == 1
    output, errors = capfd.readouterr()
    assert message in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert not output


def test_the_help_has_an_example(capfd):
    assert in_process("tune", "--help") == 0
    assert "Example: potluck tune" in capfd.readouterr().out


def test_the_heat_map_marks_the_best_the_baseline_and_what_ran_out_of_memory():
    trials = (Trial(0, None, 90), Trial(1, 2, 100), Trial(2, 1, 190), Trial(2, 2, stopped="memory"))
    trials += (Trial(3, 1, stopped="memory"),)
    rest = ("grid", 1.0, True, False, False, Machine(2, 1, ()), Traits(1, 1, 1), (), None)
    axes = draw(Tuning(trials[2], trials[1], trials[0], trials, *rest)).axes[0]
    frames = {patch.get_label(): patch.get_center().tolist() for patch in axes.patches if not patch.fill}
    assert frames == {"best": [0, 2], "baseline": [1, 1]}
    texts = {text.get_position(): text.get_text() for text in axes.texts}
    assert (texts[0, 0], texts[1, 2], texts[1, 3]) == ("90", "out of\nmemory", "too large")


def test_none_of_potlucks_files_counts_as_the_users_code():
    assert is_users(__file__)
    assert not is_users(inspect.getfile(Tuning))
