"""The report, as Chromium shows it."""

import re

import pytest
from msgspec.structs import replace

from potluck.machine.notices import printable
from potluck.protocol.profile import Skipped, Slow
from potluck.report.page import write_report
from potluck.stored.heat_maps import Cell, HeatMap, store_heat_map
from tests.support.browser import chromium
from tests.support.profiles import BATCH, SAMPLES, made

ODD = "</title></svg><b id=x>\"'&amp;<!--\x1b[2J\n\u202eé"
BOX = "(b => [b.left, b.top, b.right, b.bottom])(e.getBoundingClientRect())"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as one:
        yield one


@pytest.fixture
def show(browser, home, tmp_path):
    def show(*profiles, width=1060):
        write_report(path := tmp_path / "report.html", dict(enumerate(profiles, 1)), profiles[0], home.folder)
        browser.open(path, width)

    return show


def test_a_whole_report_needs_nothing_but_itself(browser, show, home):
    cells = [Cell(0, 0, 90, False), Cell(2, 1, 150, False), Cell(2, 2, 200, True), Cell(4, 2, 0, False)]
    store_heat_map(home.folder, HeatMap(("ImageFolder", SAMPLES, BATCH), 0, cells))
    store_heat_map(home.folder, HeatMap(("Another", SAMPLES, BATCH), 1, cells[:1]))
    skips = [Skipped("index 7, file 'b.jpg'", "OSError: cut short")]
    show(made(steps={"Crop": 1, "Blur": 8}, slowest=[Slow(0.25, "index 3", "a.jpg")], skips=skips, skipped=1))
    assert browser.each("h1, h2") == [
        "The step Blur is the limit.",
        "The tree of steps",
        "Time for one sample, by step",
        "Over time",
        "Slowest samples",
        "Skipped samples",
        "The tuner's heat map",
    ]
    assert re.match(r"about \d\.\d×Raise num_workers from 2 to \d", browser.each("li")[0])
    assert browser.each("li", BOX)[-1][3] < 600  # On the first screen.
    decode, _, blur, _ = browser.each(".bar", "e.getBoundingClientRect().width")
    assert blur / decode == pytest.approx(8, rel=0.02)
    assert browser.each("figcaption") == ["Waiting for data", "Workers", "Samples a second"]
    assert min(browser.each(".line", "e.getTotalLength()")) > 200
    assert {"250 ms", "a.jpg", "index 7, file 'b.jpg'", "OSError: cut short"} <= set(browser.each("td"))
    assert browser.each(".heat td") == ["90", "150", "200", "", "too large"]
    assert browser.each(".heat .best") == ["200"]
    assert [sent["request"]["url"][:5] for sent in browser.heard("Network.requestWillBeSent")] == ["file:"]
    assert not browser.heard("Log.entryAdded")


def test_the_tree_parts_where_the_loaders_do(browser, show):
    chains = ({"Resize": 1, "Crop": 1}, {"Resize": 1, "AnUnusuallyLongNameForAStepToHave": 1}, {"Blur": 1})
    show(*(made(steps=steps) for steps in chains))
    assert browser.each(".tree .name") == ["decode", "Resize", "Crop", "AnUnusuallyLongNameForA…", "Blur"]
    decode, resize, crop, long, blur = boxes = browser.each(".tree rect", BOX)
    assert decode[2] < resize[0] == blur[0] < resize[2] < crop[0] == long[0]
    assert decode[1] == resize[1] == crop[1] < crop[3] < long[1] < long[3] < blur[1]
    assert all(name[2] < box[2] for name, box in zip(browser.each(".tree .name", BOX), boxes, strict=True))
    assert len(browser.each("details .verdict")) == 2


@pytest.mark.parametrize("width", [1060, 380])
def test_the_users_text_stays_text_and_within_the_page(browser, show, width):
    def elements(text):
        lists = {"slowest": [Slow(1, text, text * 20)], "skips": [Skipped(text, text)]}
        profile = made(steps={text: 9}, command=text * 20, dataset=text, share=text, **lists)
        profile.costs[1] = replace(profile.costs[1], remark=text, where=text * 20)
        show(profile, replace(profile, pid=2), width=width)
        return browser.each("*", "[e.tagName, e.getAttributeNames()]")

    assert elements("plain") == elements(ODD)
    assert browser.each("h1") == [f"The step {printable(ODD)} is the limit."]
    assert r"<!--\x1b[2J\n\u202eé" in browser.evaluate("document.title")
    assert browser.each("code")[0] == printable(ODD) * 20
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
