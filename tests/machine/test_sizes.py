import pytest

from potluck.machine.environment import pool_memory
from potluck.machine.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "texts"),
    [
        (8 << 30, ["8G", "8g", "8GiB", "8Gi", " 8 gib ", "8192M", "8589934592"]),
        (8 * 10**9, ["8GB", "8 gb", "8\N{NO-BREAK SPACE}GB", "8.GB", "8 gbytes", "8_000_000_000", "8,000MB"]),
        (1_500_000_000, ["1.5GB", "1,5GB", "1,500MB", ".0015TB"]),
        (250, ["25%", "25 %", "25.0%", "250B", "250 bytes"]),
        (0, ["0", "0%", "0GB"]),
    ],
)
def test_sizes_as_people_type_them(size, texts):
    assert {text: parse_size(text, "X").of(1000) for text in texts} == dict.fromkeys(texts, size)


@pytest.mark.parametrize(
    ("texts", "complaint"),
    [
        (
            ["lots", "", "GB", "-1G", "8 G B", "8XB", "1e9", "nan", "1.2.3G", "1,500GB", "9" * 400],
            "is not a size",
        ),
        (["8", "0.25", "8192"], "has no unit"),
        (["101%"], "more than all"),
    ],
)
def test_a_mistake_is_named_with_examples(texts, complaint):
    for text in texts:
        with pytest.raises(ValueError, match=f"POTLUCK_MEMORY='{text}' .*{complaint}.*8GiB.*25%"):
            parse_size(text, "POTLUCK_MEMORY")


@pytest.mark.parametrize(("text", "size"), [('"1kB"', 1000), (" '1k' \r", 1024), ("", None), ('""', None)])
def test_quotes_from_env_files_are_ignored(monkeypatch, text, size):
    monkeypatch.setenv("POTLUCK_MEMORY", text)
    assert (pool_memory() and pool_memory().of(0)) == size


def test_sizes_are_shown_in_three_figures():
    shown = [format_size(size) for size in (0, 999, 999_999, 1_234_567, 8 << 30, 2 * 10**12)]
    assert shown == ["0 bytes", "999 bytes", "1 MB", "1.23 MB", "8.59 GB", "2 TB"]
