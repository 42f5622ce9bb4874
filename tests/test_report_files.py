"""The report's folder: its figures, its page, and users' text in each format."""

import csv
import io
import os
import re
import shutil
import subprocess
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from made_records import row
from matplotlib.backends.backend_agg import FigureCanvasAgg

from latentbench import registry
from latentbench.contract import Forecast, Latents
from latentbench.errors import UsageError
from latentbench.report import gallery, results, write_report
from latentbench.report.canvas import Canvas

AWKWARD = "=<b>a|b</b> $x_1$ 50% & \\{#~^"
CURVES = {"step": [1, 2, 3], "train": [3.0, 2.0, 1.5], "validation": [3.5, None, 2.0]}


class Crude:
    def forecast(self, past, inputs, *, samples, key):
        shape = (1, *inputs.shape[:2], *past.frame_shape)
        return Forecast(np.zeros(shape), np.ones(shape))

    def smooth(self, data, *, key):
        return Latents(data.flat, data.flat[..., None] ** 2)

    def transition(self, states, inputs):
        return -states, np.ones(states.shape)


def scored(name, **more):
    """Two seeds of a real task's artefacts."""
    task = registry.tasks()[name]()
    scores = task.score(Crude(), task.make(0), key=jax.random.key(0))
    values = {metric: [x, x + 0.1] for metric, x in (scores.values | {"fit_cpu_s": 3}).items()}
    return row(name, "vcdt", **values, artefacts=scores.artefacts | more, curves=CURVES)


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def figures(folder):
    return {path.stem for path in folder.glob("figures/*.png")}


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(gallery, "draw_all", lambda *args, **kwargs: [])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """The report of a task that is not registered, where every name is awkward."""
    panel = {"name": AWKWARD, "sequence": 0, "start": 2, "channel": 0, "first": 0}
    lines = {"mean": [1, 2], "lower": [0, 1], "upper": [2, 3], "observed": [0, None, 1, 3]}
    kept = {
        "forecasts": [panel | lines],
        "latents": [{"name": AWKWARD, "decoded": [1, 2, 0]}],
        "rank_by": "rmse",
        "notes": [AWKWARD],
    }
    records = []
    for model, values in ((AWKWARD, [10, 11]), ("[b]", [9, 8]), ("c", [None, None])):
        scores = {"nlpp": [-1, -2], "rmse": values, f"rmse:{AWKWARD}": values}
        records += row(f"../{AWKWARD}", model, **scores, artefacts=kept, tuned=False)
    folder = tmp_path_factory.mktemp("awkward") / "report"
    write_report({"mine": records}, folder)
    return folder


def test_the_report_is_the_same_bytes_in_any_order_and_clips_nothing(tmp_path, monkeypatch):
    cost = {"length": [128, 256, 512], "cpu_s": [0.1, 0.2, 0.4]}
    records = scored("kink", cost=cost) + row("kink", "pca", nlpp=[2, 3], role="floor")
    write_report({"mine": records}, tmp_path / "first")
    render, clipped = Canvas.render, []

    def checked(canvas):
        files, figure = render(canvas), canvas.figure
        drawn = figure.get_tightbbox(FigureCanvasAgg(figure).get_renderer())
        if drawn.min.min() < 0 or (drawn.max > figure.get_size_inches()).any():
            clipped.append(figure.axes[0].get_xlabel())
        return files

    monkeypatch.setattr(Canvas, "render", checked)
    write_report({"mine": records[::-1]}, tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert clipped == []
    kinds = ("scores", "forecasts", "horizon", "latents", "training", "calibration")
    others = {"ranking", "score-against-time", "cost-against-length"}
    assert figures(tmp_path / "first") == {f"kink-{kind}" for kind in kinds} | others
    summary = pd.read_csv(tmp_path / "first" / "summary.csv").set_index(["model", "metric"])
    assert summary.loc[("pca", "nlpp"), ["mean", "se", "n"]].tolist() == pytest.approx(
        [2.5, 0.5, 2]
    )


@pytest.mark.parametrize("public", [False, True])
def test_the_papers_figures_are_drawn_and_outside_data_is_never_published(public, monkeypatch):
    tasks = {name: build() for name, build in registry.tasks().items()}
    if not public and not (tasks["pendulum-cifar"].has_data() and tasks["dryer"].has_data()):
        pytest.skip("LATENTBENCH_DATA lacks CIFAR-10 or the dryer")
    records = row("linear-3x5", "rp-lds", r2=[0.9]) + row("swiss-roll", "rp-lds", r2=[0.9])
    for task in ("pendulum", "pendulum-cifar"):
        records += row(task, "rp-lds", r2_velocity=[0.9], r2_angle=[0.8])
    if tasks["dryer"].has_data():
        records += scored("dryer")
    monkeypatch.setattr(Canvas, "render", lambda canvas: {})
    sections = results.sections(results.merge({"mine": records}), tasks)
    names = {picture.name for picture in gallery.draw_all(sections, pd.DataFrame(), public=public)}
    assert {f"figure-{number}" for number in ("2a", "2b", "2c", "2d", 3, 4)} <= names
    outside = {"figure-5", "dryer-forecasts"}
    assert names & outside == (set() if public else outside)


def test_a_folder_named_published_is_public(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(gallery, "draw_all", lambda *args, public: seen.append(public) or [])
    for name in ("reports", "reports/published"):
        write_report({"mine": row("t", "a", rmse=[1])}, tmp_path / name)
    assert seen == [False, True]


def test_times_from_other_hardware_are_pointed_out(tmp_path, monkeypatch):
    rings = []

    def note_rings(canvas):
        lines = [line for axes in canvas.figure.axes for line in axes.lines]
        rings.extend(line.get_xdata()[0] for line in lines if line.get_mfc() == "none")
        return {"png": b""}

    monkeypatch.setattr(Canvas, "render", note_rings)
    records = []
    for seconds, (model, cpu) in enumerate([("a", "Fast"), ("b", "Slow"), ("c", "Fast")], 1):
        hardware = {"cpu": cpu, "device": "cpu"}
        records += row("t", model, rmse=[1], fit_cpu_s=[seconds], hardware=hardware)
    page = write_report({"mine": records}, tmp_path).read_text()
    assert rings == [2]
    assert page.count("b on Slow; the rest on Fast.") >= 2
    write_report({"mine": records}, tmp_path, models=["a", "c"])
    assert rings == [2] and "Timed on Fast." in (tmp_path / "tables" / "task-t.md").read_text()


def test_published_numbers_stand_beside_ours(tmp_path, no_figures):
    records = row("cartpole", "vcdt", nlpp_paper=[0.5, 0.7], rmse_paper=[2, 3])
    write_report({"mine": records}, tmp_path)
    table = (tmp_path / "tables" / "vcdt-slides.md").read_text()
    assert (
        "| vcdt | published | 0.694 | 2.139 |\n| vcdt | ours | 0.60 ± 0.10 | 2.5 ± 0.5 |" in table
    )
    assert "protocol is inferred" in table


def test_selecting_leaves_no_old_table_and_keeps_the_users_files(tmp_path, no_figures):
    records = row("t", "a", rmse=[1], nlpp=[2]) + row("u", "a", rmse=[1])
    records += [replace(records[0], model=model) for model in ("a[x=1]", "b")]
    write_report({"mine": records}, tmp_path)
    (tmp_path / "tables" / "notes.md").write_text("mine")
    write_report({"mine": records}, tmp_path, tasks=["t"], models=["a"], metrics=["rmse"])
    scores = pd.read_csv(tmp_path / "scores.csv")[["task", "model", "metric"]]
    assert scores.values.tolist() == [["t", "a", "rmse"], ["t", "a[x=1]", "rmse"]]
    assert {p.stem for p in tmp_path.glob("tables/*")} == {"matrix", "ranking", "task-t", "notes"}


def test_bad_requests_are_refused_by_name(tmp_path):
    with pytest.raises(UsageError, match=r"'rmsd'.*rmse"):
        write_report({"mine": row("t", "a", rmse=[1])}, tmp_path, metrics=["rmsd"])
    with pytest.raises(UsageError, match="no records"):
        write_report({"mine": []}, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_report_of_nothing_but_failures_gives_their_reason(tmp_path):
    page = write_report({"mine": row("t", "a", rmse=[None, None])}, tmp_path).read_text()
    assert "2 fits failed" in page and "it diverged" in page


def test_users_text_stays_text(awkward):
    assert list(awkward.parent.iterdir()) == [awkward]
    assert {name.split("-")[-1] for name in figures(awkward)} >= {"forecasts", "latents", "scores"}
    page = (awkward / "index.html").read_text()
    assert "<b>a|b" not in page and "=&lt;b&gt;a|b&lt;/b&gt;" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    for path in awkward.rglob("*.csv"):
        cells = [cell for line in csv.reader(io.StringIO(path.read_text())) for cell in line]
        assert not any(cell.startswith("=") for cell in cells)
    for path in awkward.glob("tables/*.md"):
        lines = [line for line in path.read_text().splitlines() if line.startswith("|")]
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles(awkward, tmp_path):
    body = "".join(path.read_text() for path in awkward.glob("tables/*.tex"))
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{start}\n{body}\\end{{document}}\n")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_tables_sort_by_number_in_a_browser(awkward, tmp_path):
    script = """<script>
    const table = document.querySelector("#table-matrix table"), seen = [];
    for (const _ of [1, 2]) {
      table.tHead.rows[0].cells[1].querySelector("button").click();
      seen.push([...table.tBodies[0].rows].map(row => row.cells[1].textContent.split(" ")[0]));
    }
    document.title = seen.join(" then ");
    </script>"""
    (tmp_path / "page.html").write_text((awkward / "index.html").read_text() + script)
    flags = "headless disable-gpu no-first-run disable-background-networking disable-sync dump-dom"
    flags += " disable-component-update disable-quic"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/u",
    ]
    done = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "<title>8.5,10.5,failed then 10.5,8.5,failed</title>" in done.stdout
