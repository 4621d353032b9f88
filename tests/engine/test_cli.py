import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ganforge
from ganforge.base.signals import stop_signals
from ganforge.cli import main
from ganforge.export.driver import sees_gpu
from ganforge.models.classifier import Verdict
from ganforge.runs.folder import Run

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ganforge", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def flags(tiny):
    return ["--device=cpu", *(f"--set={key}={value}" for key, value in tiny.items() if key != "device")]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ganforge", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_imports_nothing_heavy():
    modules = imported_by("--help")
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "PIL", "rich"}


def test_training_on_a_cpu_does_not_import_the_compiler(flags, pictures, tmp_path):
    modules = imported_by("train", pictures, "--out", tmp_path, "--steps", 1, *flags)
    assert "torch" in modules and "torch._dynamo" not in modules


def test_an_onnx_file_runs_without_torch(exported, tmp_path):
    modules = imported_by("sample", exported, "--count", 2, "--out", tmp_path)
    assert "onnxruntime" in modules
    assert "torch" not in modules
    assert sorted(os.listdir(tmp_path)) == ["seed0-000000.png", "seed0-000001.png"]


@pytest.mark.parametrize("first", ["import ganforge.export.latents as x", "from ganforge import export as x"])
def test_export_and_recipes_are_commands_and_packages(first):
    script = f"""{first}
import ganforge.export.latents, ganforge.recipes, pytest
assert "dcgan" in ganforge.recipes()
assert ganforge.export.latents.latents(0, range(2), 3).shape == (2, 3)
pytest.raises(ganforge.UserError, ganforge.export, "absent")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_train_resume_sample(cli, flags, pictures, tmp_path):
    run = tmp_path / "[b]my run"
    status, out, err = cli("train", pictures, "--out", run, "--steps", 2, *flags)
    assert (status, out) == (0, f"Next: ganforge sample '{run}'\n")
    assert f"in {run} for 2 steps" in err
    assert "images/s  00:00 left" in err
    assert "\x1b" not in err
    assert cli("resume", run, "--steps", 3)[0] == cli("resume", run)[0] == 0
    status, _, err = cli("sample", run, "--count", 4, "--grid", "--out", tmp_path / "grid.png")
    assert (status, "step 3" in err) == (0, True)
    assert Image.open(tmp_path / "grid.png").size == (18, 18)


def test_inspect_writes_what_training_sees(cli, pictures, tmp_path):
    status, out, _ = cli("inspect", pictures, "--size", "6x4", "--out", tmp_path, "--set", "channels=1")
    assert (status, out.startswith("Images: 10")) == (0, True)
    assert np.asarray(Image.open(tmp_path / "0.png.png")).shape == (4, 6)


def test_doctor_prints_each_finding(cli, monkeypatch):
    found = [("bf16", True, "native"), ("CUDA", False, "no [driver]")]
    monkeypatch.setattr("ganforge.runtime.doctor.findings", lambda device: found)
    assert cli("doctor")[:2] == (0, "yes  bf16: native\nno   CUDA: no [driver]\n")


def test_recipes_prints_what_python_returns(cli):
    assert cli("recipes", "dcgan")[:2] == (0, ganforge.recipes("dcgan"))
    assert [line.split()[0] for line in cli("recipes")[1].splitlines()] == list(ganforge.recipes())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train demo --set out=x", "unknown setting 'out'"),
        ("train demo --set width", "--set takes KEY=VALUE"),
        ("train demo --batch 2 --set batch=3", "both --batch and --set"),
        ("train demo --steps 1 --minutes 1", "give one of them"),
        ("train demo --device abacus", "abacus"),
        ("train [red]absent", "[red]absent"),
        ("resume absent", "absent does not exist"),
        ("export .", "holds no checkpoint"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(cli, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
    assert os.listdir() == []


@pytest.fixture
def start(flags, pictures, tmp_path):
    """Starts an endless run in another process, writing to a file descriptor."""
    started = []

    def popen(output):
        command = [sys.executable, "-m", "ganforge", "train", pictures, "--out", tmp_path, *flags]
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
        started.append(subprocess.Popen(command, stdout=output, stderr=output, env=environment))
        os.close(output)
        return started[0]

    yield popen
    started[0].kill()
    started[0].wait()


@posix
def test_a_dropped_terminal_saves(start, tmp_path):
    terminal, output = os.openpty()
    process, shown = start(output), b""
    while b"images/s" not in shown:
        shown += os.read(terminal, 4096)
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 128 + signal.SIGHUP
    assert b"\x1b[" in shown
    assert ganforge.load(tmp_path).step > 0


@posix
def test_a_closed_pipe_stops_nothing_and_sigterm_saves(start, tmp_path):
    pipe, output = os.pipe()
    os.close(pipe)
    process, metrics = start(output), Run(tmp_path).metrics_file
    while process.poll() is None and not (metrics.exists() and "loss_d" in metrics.read_text()):
        time.sleep(0.05)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert ganforge.load(tmp_path).step > 0


def test_fine_tune_interpolate_and_eval(cli, flags, pictures, trained, small_dino, tmp_path):
    run, film = tmp_path / "run", tmp_path / "film.gif"
    status, _, err = cli("train", pictures, "--from", trained, "--steps", 2, "--out", run, *flags)
    assert status == 0 and f"weights of {trained}" in err
    assert cli("interpolate", run, "--count", 4, "--truncation", 0.7, "--out", film)[0] == 0
    assert Image.open(film).n_frames > 1
    d_block = ["eval", run, "--data", pictures, "--count", 12, "--features", small_dino]
    found = json.loads(cli(*d_block, "--json")[1])
    assert (found["generated"], found["real"], found["fid"]) == (12, 10, None)
    assert f"Frechet distance  {found['frechet']:.1f}" in cli(*d_block)[1]
    status, _, err = cli("sample", run, "--class", "cats")
    assert status == 2 and "has no classes" in err


def test_version_is_the_packages(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"ganforge {project['version']}\n", "")


@pytest.fixture
def one_verdict(monkeypatch):
    monkeypatch.setattr("ganforge.api.verdicts", lambda *_: [Verdict(Path("é.png"), "九", 1)])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("command", ["classify MODEL INPUT", "recipes", "recipes dcgan", "--version"])
def test_results_lost_to_a_full_disk_are_an_error_and_to_a_closed_pipe_none(cli, command, one_verdict):
    reader, writer = os.pipe()
    os.close(reader)
    lost = "Error: cannot write the results to stdout: No space left on device\n"
    for target, expected in (("/dev/full", (2, "", lost)), (writer, (0, "", ""))):
        with open(target, "w") as stdout, redirect_stdout(stdout):
            assert cli(*command.split()) == expected


def test_a_stream_that_was_closed_from_the_start_is_no_error(cli):
    with redirect_stdout(None):
        assert cli("recipes") == (0, "", "")


def test_results_are_utf8_in_any_locale(cli, one_verdict):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", newline="")) as stdout:
        assert cli("classify", "MODEL", "INPUT")[0] == 0
    assert stdout.buffer.getvalue().decode() == "path,label,confidence\né.png,九,1.0000\n"


@pytest.mark.parametrize(("given", "found"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnx_runtime_is_imported_unless_the_user_chose(given, found):
    """The import is stopped, so that the runtime never starts with it on."""
    script = """import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(print(os.environ.get("ORT_DISABLE_TELEMETRY")))
sys.meta_path.insert(0, Watch())
import ganforge.export.session
"""
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"} | given
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == found


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are bytes")
def test_a_folder_name_that_is_not_utf8_holds_a_run_and_its_results(cli, flags, pictures, tmp_path):
    run, out = (tmp_path / os.fsdecode(name) for name in (b"run\xe9", b"out\xff"))
    for command in (
        ("train", pictures, "--out", run, "--steps", 1, "--set", f"cache_dir={out}-cache", *flags),
        ("resume", run, "--steps", 2),
        ("export", run),
        ("sample", run / "generator.onnx", "--count", 2, "--out", out),
    ):
        status, _, err = cli(*command)
        assert status == 0, err
    assert len(os.listdir(out)) == 2 and Run(run).load()[0].config.cache_dir == f"{out}-cache"


def test_inspect_takes_the_recipe_as_train_does_and_fills_its_cache(cli, flags, classes, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text('classes = ["b"]\n[cpu]\nsize = 12\n[cuda]\nsize = 16')
    shared = [classes, "--recipe", recipe, "--device=cpu", f"--set=cache_dir={tmp_path / 'cache'}"]
    status, out, err = cli("inspect", *shared, "--json")
    found = json.loads(out)
    assert (status, found["count"], found["classes"], found["size"]) == (0, 10, {"b": 10}, [12, 12])
    others = [flag for flag in flags if "size=" not in flag]
    status, _, later = cli("train", *shared, *others, "--steps", 0, "--out", tmp_path / "run")
    assert (status, "Decoding" in err, "Decoding" in later) == (0, True, False)


def test_inspect_lists_every_file_only_if_asked(cli, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    for number in range(30):
        (data / f"broken{number}.png").write_bytes(b"no picture")
    for form in ([], ["--json"]):
        few, every = (cli("inspect", data, *form, *more)[1] for more in ([], ["--all"]))
        assert 0 < few.count("broken") < 30 <= every.count("broken")


@pytest.mark.skipif(sees_gpu(), reason="only torch knows whether it can use a GPU that is there")
def test_inspect_does_not_import_torch(pictures):
    assert "torch" not in imported_by("inspect", pictures)
