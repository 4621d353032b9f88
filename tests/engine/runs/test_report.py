import json
import re
import shutil
from dataclasses import replace

import pytest

import ganforge
from ganforge.metrics import ranking
from ganforge.runs.folder import Run
from ganforge.runs.report import page as report
from ganforge.runs.report.board import Board
from ganforge.runs.report.charts import chart
from ganforge.runtime.plan import Plan
from ganforge.training import recorder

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


def test_a_finished_report_follows_a_resume_and_keeps_its_step_and_focus(browser, trained_copy):
    (page, _), run = browser, Run(trained_copy)
    page.clock.install()
    page.goto(run.report_file.as_uri())
    page.locator("#slider").focus()
    page.keyboard.press("ArrowLeft")
    page.evaluate("window.unchanged = true")
    page.clock.fast_forward(10_000)
    page.wait_for_timeout(300)
    assert page.evaluate("window.unchanged")
    ganforge.resume(run.path, steps=21)
    with page.expect_navigation():
        page.clock.fast_forward(10_000)
    assert page.inner_text("#status").startswith("Finished at step 21")
    assert (page.inner_text("#caption"), page.evaluate("document.activeElement.id")) == ("Step 10", "slider")


def test_a_live_report_gives_the_time_left_until_its_trainer_falls_silent(browser, trained_copy):
    (page, _), run = browser, Run(trained_copy)
    report.write(run, run.load(10, None)[0], 10, "Training", pace=3.0)
    page.clock.install()
    page.goto(run.report_file.as_uri())
    assert page.inner_text("#pace") == "50% done, 00:30 left." and "Updated" in page.inner_text("#age")
    page.clock.fast_forward(100_000)
    assert page.inner_text("#state") == "Training"
    page.clock.fast_forward(100_000)
    assert page.inner_text("#status").startswith("No longer updated at step 10")


def test_a_colourisers_grid_has_headings_and_fits_a_low_window_with_its_slider(browser, colouriser):
    page, _ = browser
    page.set_viewport_size({"width": 1280, "height": 650})
    page.goto((colouriser / "report.html").as_uri())
    assert page.locator(".frame:visible span").all_inner_texts()[:3] == ["Input", "Real", "Output"]
    for box in (page.locator(each).bounding_box() for each in ("#slider", "#samples img:visible")):
        assert 0 < box["y"] < box["y"] + box["height"] <= 650
    psnr = page.locator("figure").first
    assert "grey input" in psnr.inner_text() and float(psnr.locator("text").first.text_content()) > 0


def test_a_classifier_without_a_generator_shows_none_and_says_what_its_error_is(classes, tiny, tmp_path):
    run = ganforge.train(classes, tmp_path, recipe="semi", adversarial_weight=0, steps=2, **tiny)
    text = (run / "report.html").read_text("utf-8")
    titles = ["Error on the labelled training images", "Classes in use", "Loss", "Speed"]
    assert re.findall("<figcaption><b>(.*?)</b>", text) == titles and "ganforge eval" in text
    assert '<div class="rows"><span>a</span><span>b</span></div>' in text
    keys = re.findall("<dt>(.*?)</dt>", text)
    assert "labelled_batch" in keys and not {"lr_g", "l1_weight", "aid_pull"} & {*keys} and len(keys) < 55


def test_the_best_checkpoint_always_has_a_grid_and_they_do_not_pile_up(pictures, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "GRID_GROWTH", 100)
    verdicts = iter([True] * 4 + [False] * 2)
    monkeypatch.setattr(ranking, "is_best", lambda *_: next(verdicts))
    run = Run(ganforge.train(pictures, tmp_path, steps=6, checkpoint_every_steps=1, **tiny))
    assert list(run.grids()) == [0, 1, 4, 6] and 'alt="Step 4 (best)"' in run.report_file.read_text("utf-8")


def test_a_day_of_rows_makes_a_small_page(trained_copy):
    run = Run(trained_copy)
    row, before = run.rows()[-1], run.report_file.stat().st_size
    run.metrics_file.write_text("".join(json.dumps(row | {"step": step}) + "\n" for step in range(6000)))
    header = run.load("last", None)[0]
    report.write(
        run, replace(header, config=replace(header.config, minutes=2.0096503294000003)), 20, "Finished"
    )
    assert run.report_file.stat().st_size < before + 30_000
    assert "<dd>2.01</dd>" in run.report_file.read_text("utf-8")


def test_users_text_stays_text(pictures, tiny, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data" / MARKUP).parent
    run = ganforge.train(data, tmp_path / MARKUP, steps=1, conditional=True, include="<img src=x*", **tiny)
    text = (run / "report.html").read_text("utf-8")
    assert "<img src=x" not in text and text.count("&lt;img src=x onerror=alert(1)&gt; $name 花") >= 3


@pytest.mark.parametrize("from_zero", [False, True])
@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [-1e30, 1e-30], list(range(100_000))])
def test_any_series_gives_a_small_finite_chart(values, from_zero):
    drawn = chart("title", "note", {"line": list(enumerate(values))}, best=0, from_zero=from_zero)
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
    assert all(f"<dd>{name}</dd>" in text for name in ("photos", "mine.toml", "aid-name", "0.001"))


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
    assert "Finished</b> at step 21" in text and text.count("<svg") == 4


def test_tensorboard_names_a_path_that_it_cannot_take(tmp_path):
    pytest.importorskip("tensorboard")
    with pytest.raises(ganforge.UserError, match="needs a path that is UTF-8"):
        Board(tmp_path / "run\udce9" / "tensorboard", 0)
