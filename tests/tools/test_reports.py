"""The HTML reports: what they show, and that users' text stays text."""

import json
import re
import shutil
import socket
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from training_support import build, cli, metrics_of, text_file, train_words

from pagemoe.tools.report.charts import HEIGHT, LEFT, MOST_POINTS, SHADES, TOP, WIDTH, chart, heat_map
from pagemoe.tools.report.trace import Trace, replay
from support import load_stock

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'{{ 7*7 }}<script>"
OUR_TAGS = {"meta", "title", "style", "h1", "h2", "dl", "dt", "dd", "div", "main", "section", "p", "pre", "span", "b"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text.strip())

    def assert_inert(self):
        assert self.tags <= OUR_TAGS | {"svg", "g", "path", "text", "circle"}
        assert not {name for name in self.attributes if name.startswith("on") or name in ("src", "href")}

    def fact(self, name):
        return self.texts[self.texts.index(name) + 1]


@pytest.fixture(scope="module")
def marked_up(tiny, tmp_path_factory):
    return shutil.copytree(tiny, tmp_path_factory.mktemp("report") / f"model{MARKUP}")


@pytest.fixture(scope="module")
def trained(marked_up):
    run, options = marked_up.with_name(f"run{MARKUP}"), ("--val-split", 0.2, "--resident", 2, "--save-every", 2)
    return run, cli(*train_words(marked_up, text_file(marked_up.parent), run, *options)).json


def test_a_runs_page_has_its_figures_and_shows_names_as_text(trained):
    run, summary = trained
    assert cli("report", run, "--json").json == {"path": str(run / "report.html")}
    page = Page(run / "report.html")
    page.assert_inert()
    assert {"Loss", "Speed", "Where step time went", "Bytes written", "Expert use"} <= set(page.texts)
    assert page.fact("model") == f"model{MARKUP}" and f"Training {run}" in page.texts
    assert page.fact("held-out loss") == f"{summary['initial_val_loss']:.3f} → {summary['val_loss']:.3f}"
    losses = [f"step {r['step']}: {r['loss']:.3g}" for r in metrics_of(run) if "loss" in r]
    assert len(losses) == 4 and set(losses) <= set(page.texts)
    assert cli("verify", run).status == 0


def test_a_generations_page_shows_the_prompt_as_text(marked_up, tmp_path):
    prompt, options = f"</pre>{MARKUP}é😀", ("--max-new-tokens", 6, "--resident", 5, "--json")
    found = cli("generate", marked_up, "--prompt", prompt, "--report", tmp_path / "a.html", *options).json
    page = Page(tmp_path / "a.html")
    page.assert_inert()
    assert prompt in page.texts and f"Generating with {marked_up}" in page.texts
    assert {"What more memory buys", "Hits over time", "Expert use", "Residency over time"} <= set(page.texts)
    assert page.fact("hits") == f"{found['hit_rate']:.0%}"
    assert (
        cli("generate", marked_up, "--prompt", "a", "--max-new-tokens", 1, "--report", tmp_path / "a.html").status == 0
    )


def test_only_an_earlier_report_is_replaced(trained, tiny, tmp_path):
    mine = text_file(tmp_path, "<!DOCTYPE html>mine", "mine.html")
    assert "already exists" in cli("report", trained[0], "--out", mine).refusal
    assert "already exists" in cli("generate", tiny, "--prompt", "a", "--report", mine).refusal
    assert "not a folder" in cli("generate", tiny, "--prompt", "a", "--report", tmp_path / "no" / "a.html").refusal
    assert "not a run" in cli("report", tiny).refusal
    assert mine.read_text() == "<!DOCTYPE html>mine"


def test_a_report_is_refused_with_served_experts(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as idle:
        flags = "--report", tmp_path / "a.html", "--remote", f"127.0.0.1:{idle.getsockname()[1]}"
        assert "leave out --remote" in cli("generate", tiny, "--prompt", "a", *flags).refusal


def test_metrics_as_editors_and_crashes_leave_them_give_the_same_page(trained, tmp_path):
    run = shutil.copytree(trained[0], tmp_path / "run")
    clean, pages = (run / "metrics.jsonl").read_bytes(), set()
    for data in (clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n"), clean[:-1], clean + b'{"step": 5, "lo'):
        (run / "metrics.jsonl").write_bytes(data)
        assert cli("report", run).status == 0
        pages.add((run / "report.html").read_bytes())
    assert len(pages) == 1
    (run / "metrics.jsonl").write_bytes(clean + b'{"step": "<b>", "loss": 1}\n')
    assert f"line {len(clean.splitlines()) + 1}," in cli("report", run).refusal


def test_a_long_run_makes_a_small_page(trained, tmp_path):
    run = shutil.copytree(trained[0], tmp_path / "run")
    record = next(record for record in metrics_of(run) if "loss" in record)
    (run / "metrics.jsonl").write_text("".join(json.dumps(record | {"step": n}) + "\n" for n in range(20_000)))
    assert cli("report", run).status == 0 and (run / "report.html").stat().st_size < 150_000


def points_of(mark):
    return np.array(re.findall(r"([\d.]+) ([\d.]+)", mark.path), float)


def test_charts_put_values_where_their_axes_say():
    drawn = chart("", "", {"a": ([0, 10], [1, 2]), "b": ([0, 10], [4, 1])}, stacked=True)
    y_of = {float(label): y for y, label in drawn.y_ticks}
    assert (y_of[0], y_of[5]) == (TOP + HEIGHT, TOP)
    right = LEFT + WIDTH
    assert points_of(drawn.marks[1]).tolist() == [[LEFT, y_of[5]], [right, y_of[3]], [right, y_of[2]], [LEFT, y_of[1]]]
    assert len(points_of(chart("", "", {"a": (range(5000), range(5000))}).marks[0])) == MOST_POINTS
    assert np.isfinite(points_of(chart("", "", {"a": ([3], [0.0])}, from_zero=False).marks[0])).all()
    shades = heat_map("", "", {0: [0, 2], 1: [4, 4]}, x_name="", label=str).shades
    assert SHADES % 2 == 0 and [(opacity, path.count("M")) for opacity, path in shades] == [(0.5, 1), (1.0, 2)]


def traced(tiny, resident):
    model = build(tiny, resident=resident)
    model.pager.cache.prefetch = False
    trace = Trace(model.pager)
    with trace.watching():
        return model, trace, model.generate(torch.tensor([[5, 9, 200]]), min_new_tokens=30, max_new_tokens=30)


@pytest.mark.parametrize("slots", [1, 3, 6, 11, 16])
def test_a_replay_predicts_the_hits_of_another_slot_count(tiny, slots):
    _, trace, _ = traced(tiny, 4)
    model, other, _ = traced(tiny, slots)
    visits = [visit for each in trace.passes for visit in each]
    assert sum(replay(visits, trace.counts, slots)) == model.pager.stats().hits
    misses, residents = other.misses_and_residents()
    assert misses.sum() == model.pager.stats().misses and residents.sum(1).max() == model.pager.stats().peak_resident


def test_saved_routes_are_the_stock_routers_choices(tiny, tmp_path):
    _, trace, ids = traced(tiny, 4)
    trace.save_routes(tmp_path / "routes.npy")
    logits = torch.stack(load_stock(tiny)(ids[:, :-1], output_router_logits=True).router_logits, dim=1)
    assert np.load(tmp_path / "routes.npy").tolist() == logits[3:].topk(2).indices.tolist()
