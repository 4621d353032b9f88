import re
import shutil
from dataclasses import replace

import pytest

import ganforge
from ganforge.runs.folder import Run
from ganforge.runs.report import page as report
from ganforge.runs.report.board import Board
from ganforge.runs.report.charts import chart
from ganforge.runtime.plan import Plan

MARKUP = "<img src=x onerror=alert(1)> $name 花"


def test_the_report_works_alone_in_a_browser(browser, trained, tmp_path):
    page, events = browser
    page.goto(url := shutil.copy(trained / "report.html", tmp_path / "alone.html").as_uri())
    assert page.inner_text("#status").startswith("Finished at step 20, after 80 images")
    assert page.locator("figcaption b").all_inner_texts() == ["Quality", "Losses", "Scores", "Speed"]
    assert "fp32" in page.inner_text("#plan") and "lr_g" in page.inner_text("#settings")
    shown = page.locator("#samples img:visible")
    assert shown.get_attribute("alt") == "Step 20 (best)"
    page.locator("#slider").fill("1")
    assert (shown.get_attribute("alt"), shown.evaluate("image => image.naturalWidth")) == ("Step 10", 78)
    assert [event for event in events if not event.startswith("data:")] == [url]


def test_an_open_report_follows_the_run(browser, trained_copy):
    (page, _), run = browser, Run(trained_copy)
    report.write(run, run.load(10, None)[0], 10, "Training")
    page.clock.install()
    page.goto(run.report_file.as_uri())
    assert page.inner_text("#status").startswith("Training at step 10")
    ganforge.resume(run.path, steps=21)
    with page.expect_navigation():
        page.clock.fast_forward(10_000)
    assert page.inner_text("#status").startswith("Finished at step 21")


def test_users_text_stays_text(pictures, tiny, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data" / MARKUP).parent
    run = ganforge.train(data, tmp_path / MARKUP, steps=1, conditional=True, include="<img src=x*", **tiny)
    text = (run / "report.html").read_text("utf-8")
    assert "<img src=x" not in text and text.count("&lt;img src=x onerror=alert(1)&gt; $name 花") == 3


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [-1e30, 1e-30], list(range(100_000))])
def test_any_series_gives_a_small_finite_chart(values, log):
    drawn = chart("title", "note", {"line": list(enumerate(values))}, best=0, log=log)
    assert "<svg" in drawn and "nan" not in drawn and "inf" not in drawn and len(drawn) < 6000


def test_tensorboard_gets_the_rows_and_grids(pictures, tiny, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = ganforge.resume(ganforge.train(pictures, tmp_path, steps=2, tensorboard=True, **tiny), steps=4)
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload()
    rows = {row["step"]: row["distance"] for row in Run(run).rows() if "distance" in row}
    assert {event.step: event.value for event in logged.Scalars("distance")} == pytest.approx(rows)
    assert [event.step for event in logged.Images("samples")][-2:] == list(rows) == [2, 4]


def test_the_page_holds_no_path(trained_copy):
    run = Run(trained_copy)
    header = run.load("last", None)[0]
    paths = {
        key: f"/home/secret one/secret/{key}-name" for key in ("unlabeled", "cache_dir", "encoder", "aid")
    }
    notes = [
        f"without compiling: no file {path}" for path in ("'/home/a secret/cc'", r"C:\secret\cl", "~/secret")
    ]
    plan = replace(Plan.from_json(header.plan), notes=tuple(notes)).to_json()
    header = replace(header, config=replace(header.config, **paths), plan=plan)
    report.write(run, replace(header, data=r"C:\secret\photos", recipe="../secret/mine.toml"), 20, "Finished")
    text = re.sub('"data:[^"]*"', "", run.report_file.read_text("utf-8"))
    assert "secret" not in text and text.count("without compiling: no file") == 3
    assert all(f"<dd>{name}</dd>" in text for name in ("photos", "mine.toml", "aid-name", "0.08"))


def test_the_page_says_when_it_shows_training_images(trained, colouriser, pictures):
    drawn, paired = ((run / "report.html").read_text("utf-8") for run in (trained, colouriser))
    assert "shows images from the training data" in paired and "training data" not in drawn
    assert str(pictures.parent) not in drawn + paired


def test_rows_with_missing_or_odd_values_are_left_out_of_the_charts(trained_copy):
    run = Run(trained_copy)
    row = run.rows()[-1]
    for key in row:
        run.log({other: value for other, value in row.items() if other != key})
        for odd in (None, "x", [1], float("nan"), float("inf")):
            run.log(row | {key: odd})
    ganforge.resume(run.path, steps=21)
    text = run.report_file.read_text("utf-8")
    assert "Finished at step 21" in text and text.count("<svg") == 4


def test_tensorboard_names_a_path_that_it_cannot_take(tmp_path):
    pytest.importorskip("tensorboard")
    with pytest.raises(ganforge.UserError, match="needs a path that is UTF-8"):
        Board(tmp_path / "run\udce9" / "tensorboard", 0)
