"""The Lightning example runs with the other frameworks, which have paid for its import."""

import re
import sys

import pytest

from tests.support.files import ROOT
from tests.support.programs import POTLUCK, finished


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["sweep", "ddp", "audio", "monai_volumes", "whisper_features"])
def test_an_example_runs_and_reuses(name, tmp_path):
    launcher = [*POTLUCK, "run"] if name == "ddp" else [sys.executable]
    output, errors = finished(*launcher, ROOT / "examples" / f"{name}.py", cwd=tmp_path)
    assert re.search(r"reused [1-9]|[1-9][\d,]* reused", output + errors), output + errors
    assert "not shared" not in errors
    assert "repeat each other" not in errors
    assert name != "ddp" or "potluck: 288 samples" in errors
    assert not list(tmp_path.iterdir())
