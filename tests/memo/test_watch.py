"""Which of the files that are opened during a call count as its side effects."""

import linecache

from potluck.client.store import PoolStore
from potluck.memo.paths import KeyedFiles
from potluck.memo.watch import IGNORED_MODULES, SideEffectWatch
from tests.support.shared_functions import MemoryStore


def side_effect_of(function, path):
    watch = SideEffectWatch(KeyedFiles(MemoryStore()))
    with watch:
        function(path)
    return watch.side_effect


def test_a_file_that_the_call_reads_counts(tmp_path):
    (path := tmp_path / "file").write_text("text")
    assert "opens a file" in side_effect_of(type(path).read_text, path)


def test_a_file_that_python_reads_for_a_traceback_does_not_count(tmp_path):
    (path := tmp_path / "file").write_text("text")
    assert side_effect_of(linecache.getlines, str(path)) is None


def test_the_client_is_ignored_under_its_real_name():
    assert PoolStore.__module__.startswith(IGNORED_MODULES)
