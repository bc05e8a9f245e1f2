"""The manual's samples run, its links lead somewhere, and its reference matches the code."""

import dataclasses
import functools
import inspect
import multiprocessing
import os
import re
import shlex
import subprocess
from types import SimpleNamespace

import pytest
import torch
import typer.main
from torchvision import datasets, transforms

import potluck
from potluck.cli.commands import app
from potluck.loader.stats import Stats
from potluck.tuning.result import Tuning
from tests.support.files import ROOT

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
REFERENCE = ROOT / "docs/reference/api.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]


def samples(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in fenced if kind == language]


def pages_with(*languages):
    found = [page for page in PAGES if any(samples(page, language) for language in languages)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def readers_own_names():
    """What the samples leave to the reader's script."""
    dataset = datasets.ImageFolder(
        "photos", transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()])
    )
    return {
        "__name__": "__main__",
        "torch": torch,
        "potluck": potluck,
        "Dataset": torch.utils.data.Dataset,
        "dataset": dataset,
        "loader": potluck.DataLoader(dataset, batch_size=12),
        "model": torch.nn.Linear(2, 2),
        "args": SimpleNamespace(n_mels=80),
        "path": "checkpoint.pt",
        "epoch": 0,
        "epochs": 2,
    }


def run_samples(page, folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.cuda.is_available = lambda: False  # This is a fork of a process that may have used CUDA.
    potluck.tune = functools.partial(potluck.tune, seconds=1, trial_seconds=0.1)
    names = readers_own_names()
    for text in samples(page, "python"):
        exec(compile(text, page.name, "exec"), names)


@pages_with("python")
def test_a_pages_python_runs(page, tmp_path, image_folder):
    (tmp_path / "photos").symlink_to(image_folder)
    reader = multiprocessing.get_context("fork").Process(target=run_samples, args=(page, tmp_path))
    reader.start()
    reader.join()
    assert reader.exitcode == 0


@pages_with("sh", "")
def test_a_pages_commands_parse(page):
    for text in samples(page, "sh"):
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    commands = typer.main.get_command(app).commands
    shell = "".join(samples(page, "sh") + samples(page, ""))
    for name, rest in re.findall(r"(?:^|bin/|-m )potluck ([a-z]+)\b([^\n\[]*)", shell, re.MULTILINE):
        command = commands[name]
        with command.make_context(name, [], resilient_parsing=True) as context:
            context.resilient_parsing = False
            command.make_parser(context).parse_args(shlex.split(rest, comments=True))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)}" not in PAGES[0].read_text()] == []
    assert broken == []


def test_every_file_and_function_that_the_manual_names_exists():
    named = [
        (page.name, path, function)
        for page in PAGES
        for path, function in re.findall(r"`(\w+/[\w/]+\.(?:py|c|json))`(?: `(\w+)`)?", page.read_text())
    ]
    assert sum(bool(function) for *_, function in named) > 10
    for page, path, function in named:
        files = [folder / path for folder in (ROOT, ROOT / "src/potluck") if (folder / path).exists()]
        assert files, f"{page}: {path}"
        assert not function or f"def {function}(" in files[0].read_text(), f"{page}: {path} {function}"


def public_names(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return [name for name in {*vars(kind), *fields} if not name.startswith("_")]


def as_documented(function):
    """The signature without `self`, annotations or a default that only stands for a missing argument."""
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if type(p.default) is object else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"').replace(" ", "")


def test_the_reference_has_every_public_signature():
    functions = {f"potluck.{name}": getattr(potluck, name) for name in potluck.__all__}
    for owner, kind in {"loader": potluck.DataLoader, "stats": Stats, "result": Tuning}.items():
        members = {f"{owner}.{name}": vars(kind).get(name) for name in public_names(kind)}
        functions |= {name: member for name, member in members.items() if inspect.isfunction(member)}
    written = re.findall(r"^([\w.]+)(\([^)]*\))", "".join(samples(REFERENCE, "text")), re.MULTILINE)
    assert {name: "".join(text.split()) for name, text in written} == {
        name: as_documented(function) for name, function in functions.items()
    }


@pytest.mark.parametrize("kind", [potluck.DataLoader, Stats, Tuning])
def test_the_reference_names_every_public_attribute(kind):
    text = REFERENCE.read_text()
    assert [name for name in public_names(kind) if not re.search(rf"[`.]{name}[`(]", text)] == []


def test_the_reference_has_every_command_and_option():
    usages = re.findall(r"^potluck (\w+)(.*(?:\n .*)*)", "".join(samples(REFERENCE, "text")), re.MULTILINE)
    assert {name: set(re.findall(r"\[(-[\w-]+)", rest)) for name, rest in usages} == {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }
