import json
import sys
from pathlib import Path

from bench.checks.gpu_check import GRACE_SECONDS, Stage, run, stages


def test_the_default_stages_fit_in_eight_minutes_and_all_stages_in_eight_files():
    every = stages(Path("out"), "demo")
    assert sum(stage.seconds + GRACE_SECONDS for stage in every.values() if stage.default) <= 8 * 60 - 5
    files = {word for stage in every.values() for word in stage.command if word.startswith("out/")}
    assert len(files | {"log.txt", "report.json"}) <= 8


def test_every_stage_names_files_and_modules_that_exist():
    words = {word for stage in stages(Path("out"), "demo").values() for word in stage.command}
    paths = {word for word in words if word.startswith(("tests/", "bench/"))}
    paths |= {word.replace(".", "/") + ".py" for word in words if word.startswith("bench.")}
    assert (
        len(paths) > 5 and [path for path in paths if not (Path(__file__).parents[2] / path).exists()] == []
    )


def test_a_stage_that_hangs_or_fails_loses_no_result(tmp_path):
    def stage(seconds, code):
        return Stage(seconds, [sys.executable, "-S", "-c", code])

    chosen = {
        "hangs": stage(1, "import time; print('half a result'); time.sleep(60)"),
        "fails": stage(20, "raise SystemExit(1)"),
        "reads": stage(
            0, f"import time; time.sleep(1.2); print(open({str(tmp_path)!r} + '/report.json').read())"
        ),
    }
    assert not run(chosen, tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [each["outcome"] for each in report.values()] == ["out of time", "failed", "passed"]
    log = (tmp_path / "log.txt").read_text()
    assert "half a result" in log and '"outcome": "failed"' in log
