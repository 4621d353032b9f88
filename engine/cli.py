"""The command line: a thin layer over the Python commands. Results go to stdout, the rest to stderr."""

import gc
import io
import json
import shlex
import signal
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ganforge
from ganforge.base.errors import UserError
from ganforge.base.signals import stop_signals
from ganforge.base.terminal import Forgiving, counted, say
from ganforge.base.torchrun import torchrun_place

app = typer.Typer(
    help=ganforge.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts several times sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[str, Argument(metavar="DATA", help="A folder or zip of images, a public set, or `demo`.")]
RunFolder = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A run folder or an exported .onnx file.")]
Inputs = Annotated[list[str], Argument(metavar="INPUT...", help="Images, and folders of them.")]
Recipe = Annotated[str, Option(metavar="NAME|FILE.toml", help="See `ganforge recipes`.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Seed = Annotated[int, Option(metavar="S", help="Each seed is an endless series of images.")]
Class = Annotated[str | None, Option("--class", metavar="NAME", help="[default: each class in turn]")]
Truncation = Annotated[float, Option(metavar="T", help="Below 1, images are more typical and less varied.")]
Size = Annotated[str | None, Option(metavar="64|WxH", help="Image size in pixels.")]
Steps = Annotated[int | None, Option(metavar="N", help="Stop after this many steps in all.")]
Epochs = Annotated[
    float | None, Option(metavar="N", help="Stop after this many passes over the data in all.")
]
Minutes = Annotated[float | None, Option(metavar="M", help="Stop after this long, start-up included.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Where to compute.")]
Gpus = Annotated[int | None, Option(metavar="N", help="Share each batch among N GPUs of this machine.")]
Checkpoint = Annotated[str, Option(metavar="best|last|STEP", help="Which checkpoint of a run.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; may be repeated.")]


def _print(text: object) -> None:
    print(text, file=Forgiving(sys.stdout, results=True))


def _next(model: object, run: object = None, generator: bool = False) -> None:
    """Prints how to use a run, or a file exported from that `run`."""
    from ganforge.config.tasks import TASKS
    from ganforge.runs.folder import Run

    if not run and (place := torchrun_place()) and place[0]:
        return  # under torchrun, only rank 0 speaks and only it need have the folder
    task = Run(str(run or model)).load("last", None)[0].config.task_spec
    if generator and task.ships != "g":
        task = TASKS["generate"]
    _print(f"Next: ganforge {task.command.format(shlex.quote(str(model)))}")


def _settings(pairs: list[str] | None, known: type | None = None, **flags: Any) -> dict[str, Any]:
    from ganforge.config.parsing import parse
    from ganforge.config.settings import Settings

    settings = {key: value for key, value in flags.items() if value is not None}
    for pair in pairs or ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, such as --set width=32, not {pair!r}")
        if flags.get(key) is not None:
            raise UserError(f"{key} is given by both --{key} and --set; keep one")
        settings[key] = value
    return parse(known or Settings, settings)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        _print(f"ganforge {version('ganforge')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    data: Data,
    out: Annotated[str | None, Option(metavar="RUN", help="A new folder. [default: under runs/]")] = None,
    recipe: Recipe = "dcgan",
    size: Size = None,
    batch: Annotated[int | None, Option(metavar="N", help="Images a step.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="Of the weights, noise and data order.")] = None,
    steps: Steps = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    device: Device = None,
    gpus: Gpus = None,
    from_run: Annotated[str | None, Option("--from", metavar="RUN", help="Start from its weights.")] = None,
    labels: Annotated[int | None, Option(metavar="N", help="Keep N labels, and hide the rest.")] = None,
    unlabeled: Annotated[str | None, Option(metavar="DIR", help="More images for a classifier.")] = None,
    pairs: Set = None,
) -> None:
    """Train a model on your images."""
    settings = _settings(
        pairs, size=size, batch=batch, seed=seed, steps=steps, epochs=epochs, minutes=minutes,
        labels=labels, unlabeled=unlabeled,
    )  # fmt: skip
    _next(ganforge.train(data, out, recipe=recipe, from_run=from_run, device=device, gpus=gpus, **settings))


@app.command()
def resume(
    run: RunFolder,
    steps: Steps = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    data: Annotated[str | None, Option(metavar="MOVED", help="Where the run's data is now.")] = None,
    device: Device = None,
    gpus: Gpus = None,
    pairs: Set = None,
) -> None:
    """Continue a run exactly where it stopped."""
    settings = _settings(pairs, steps=steps, epochs=epochs, minutes=minutes)
    _next(ganforge.resume(run, data=data, device=device, gpus=gpus, **settings))


@app.command()
def sample(
    model: ModelPath,
    count: Annotated[int, Option(metavar="N", help="How many images.")] = 16,
    out: Annotated[str | None, Option(metavar="DIR", help="[default: a new folder by the model]")] = None,
    seed: Seed = 0,
    class_name: Class = None,
    truncation: Truncation = 1.0,
    grid: Annotated[bool, Option("--grid", help="Write one sheet instead of a file an image.")] = False,
    by_class: Annotated[
        bool, Option("--by-class", help="Write --count images of each class, into a folder of its name.")
    ] = False,
    like: Annotated[str | None, Option(metavar="PHOTO", help="Draw variations of this picture.")] = None,
    checkpoint: Checkpoint = "best",
    device: Device = None,
) -> None:
    """Draw images from a trained generator."""
    from ganforge.api import sampled

    paths = sampled(model, count, out, seed, grid, by_class, class_name, truncation, like, checkpoint, device)
    first, more = next(paths), sum(1 for _ in paths)
    _print(f"Wrote {1 + more:,} images to {first.parents[by_class]}" if more else f"Wrote {first}")


@app.command()
def write(
    model: ModelPath,
    text: Annotated[str, Argument(metavar="TEXT", help="Characters, or words, that are classes.")],
    out: Annotated[str | None, Option(metavar="FILE.png", help="[default: a new file by the model]")] = None,
    seed: Annotated[int, Option(metavar="S", help="Each seed is another hand.")] = 0,
    truncation: Truncation = 1.0,
    checkpoint: Checkpoint = "best",
    device: Device = None,
) -> None:
    """Write text by hand, with a model trained on characters."""
    path = ganforge.write(
        model, text, out, seed=seed, truncation=truncation, checkpoint=checkpoint, device=device
    )
    _print(f"Wrote {path}")


@app.command()
def interpolate(
    model: ModelPath,
    photos: Annotated[
        list[str] | None, Argument(metavar="[PHOTO...]", help="Pictures to pass through.")
    ] = None,
    out: Annotated[str | None, Option(metavar="FILE.gif", help="[default: a new file by the model]")] = None,
    count: Annotated[int | None, Option(metavar="N", help="How many tiles. [default: up to 16]")] = None,
    seed: Seed = 0,
    class_name: Class = None,
    truncation: Truncation = 1.0,
    checkpoint: Checkpoint = "best",
    device: Device = None,
) -> None:
    """Write a looping animation that morphs from image to image."""
    path = ganforge.interpolate(
        model, out, photos=photos or (), count=count, seed=seed, class_name=class_name, truncation=truncation,
        checkpoint=checkpoint, device=device,
    )  # fmt: skip
    _print(f"Wrote {path}")


@app.command("colorize", help="Give photos colour. Their brightness, size and DPI stay.")
@app.command(help="Turn each image into another, with a model trained on pairs.")
def translate(
    model: ModelPath,
    inputs: Inputs,
    out: Annotated[str, Option(metavar="DIR", help="Gets each folder's tree. Finished files are skipped.")],
    format: Annotated[
        str, Option(metavar="png|tiff", help="A colourised 16-bit scan is a 16-bit TIFF.")
    ] = "png",
    white_level: Annotated[
        float | None, Option(metavar="N", help="Of deep images: 4095 for 12 bits.")
    ] = None,
    checkpoint: Checkpoint = "best",
    device: Device = None,
) -> None:
    done = ganforge.translate(
        model, inputs, out, format=format, white_level=white_level, checkpoint=checkpoint, device=device
    )
    there = f"; {done.finished:,} already there" if done.finished else ""
    _print(f"Wrote {counted(len(done.outputs) - done.finished, 'image')} to {out}{there}")


@app.command()
def paint(
    model: ModelPath,
    inputs: Inputs,
    out: Annotated[str, Option(metavar="DIR", help="Gets images/, masks/, labels/ and annotations.json.")],
    count: Annotated[int, Option(metavar="N", help="How many images in all.")] = 100,
    class_name: Class = None,
    seed: Seed = 0,
    mask: Annotated[str | None, Option(metavar="FILE", help="Paint there, on photos of its size.")] = None,
    checkpoint: Checkpoint = "best",
    device: Device = None,
) -> None:
    """Paint new defects on photos, and write their masks and boxes."""
    ganforge.paint(
        model, inputs, out, count=count, class_name=class_name, seed=seed, mask=mask, checkpoint=checkpoint,
        device=device,
    )  # fmt: skip
    _print(f"Wrote {counted(count, 'image')} to {out}")


@app.command()
def classify(
    model: ModelPath, inputs: Inputs, checkpoint: Checkpoint = "best", device: Device = None
) -> None:
    """Print each image's class as CSV."""
    import csv

    from ganforge.api import verdicts

    table = csv.writer(Forgiving(sys.stdout, results=True), lineterminator="\n")
    for number, verdict in enumerate(verdicts(model, inputs, checkpoint, device)):
        table.writerows([verdict._fields] * (number == 0) + [verdict.cells()])


@app.command()
def eval(
    model: Annotated[str, Argument(metavar="MODEL|DIR", help="A run, an .onnx file or a folder of images.")],
    data: Annotated[str, Option("--data", metavar="DATA", help="The real images.")],
    as_json: Json = False,
    out: Annotated[str | None, Option(metavar="FILE.png", help="A picture of the result.")] = None,
    count: Annotated[
        int | None, Option(metavar="N", help="Images to judge. [default: 2000, or all of DIR]")
    ] = None,
    real_count: Annotated[int | None, Option(metavar="N", help="Real images to use. [default: all]")] = None,
    features: Annotated[str, Option(metavar="dinov2|inception|DIR", help="The judging network.")] = "dinov2",
    size: Size = None,
    seed: Seed = 0,
    checkpoint: Checkpoint = "best",
    device: Device = None,
    pairs: Set = None,
) -> None:
    """Measure a model against real images: picture quality and copies, PSNR, accuracy, or gain."""
    from dataclasses import asdict

    from ganforge.config.data import DataSettings

    found = ganforge.eval(
        model, data, out, count=count, real_count=real_count, seed=seed, features=features,
        checkpoint=checkpoint, device=device, **_settings(pairs, DataSettings, size=size),
    )  # fmt: skip
    _print(json.dumps(asdict(found)) if as_json else "\n".join(found.lines()))


@app.command()
def export(
    run: RunFolder,
    out: Annotated[
        str | None, Option(metavar="FILE.onnx|FILE.html", help="[default: a new file in RUN]")
    ] = None,
    precision: Annotated[
        str,
        Option(metavar="fp32|fp16|int8", help="fp16 is half the size; int8 is a quarter, and can be faster."),
    ] = "fp32",
    checkpoint: Checkpoint = "best",
    generator: Annotated[
        bool, Option("--generator", help="Of a classifier's run, not the classifier.")
    ] = False,
    runtime: Annotated[str | None, Option(metavar="DIR", help="onnxruntime-web, to embed in a page.")] = None,
) -> None:
    """Write a run's model as one ONNX file, or as a web page that runs it."""
    file = ganforge.export(
        run, out, precision=precision, checkpoint=checkpoint, generator=generator, runtime=runtime
    )
    if file.suffix.lower() == ".html":
        _print(f"Next: open {file} in a browser")
    else:
        _next(file, run, generator)


@app.command()
def inspect(
    data: Data,
    recipe: Recipe = "dcgan",
    size: Size = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Write each image as training sees it.")] = None,
    as_json: Json = False,
    every: Annotated[bool, Option("--all", help="List every file, not a few of each remark.")] = False,
    device: Annotated[str | None, Option(metavar="cpu|cuda", help="Whose settings in the recipe.")] = None,
    pairs: Set = None,
) -> None:
    """Show what training will see of your images."""
    report = ganforge.inspect(data, out, recipe=recipe, device=device, **_settings(pairs, size=size))
    _print(json.dumps(report.as_json(every)) if as_json else "\n".join(report.lines(every)))


@app.command()
def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A recipe to print.")] = None,
) -> None:
    """List the recipes, or print one as TOML."""
    found = ganforge.recipes(name)
    _print(found.rstrip() if isinstance(found, str) else "\n".join(f"{k:<16}{v}" for k, v in found.items()))


@app.command()
def doctor(device: Device = None) -> None:
    """Say which fast paths work here, and why not."""
    for path, works, detail in ganforge.doctor(device):
        _print(f"{'yes' if works else 'no':<5}{path}: {detail}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or a pipe gets UTF-8 whatever the locale. A name need not fit the terminal's encoding.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    for stop in stop_signals():
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    # The cycle collector would spend a quarter of a short command walking over PyTorch's modules.
    # It must still run at exit: after `gc.freeze`, Triton's bindings print a page of leak warnings.
    if not {"train", "resume"} & {*sys.argv[1:2]}:  # these leave whole networks in cycles
        gc.set_threshold(50_000)
    try:
        app(prog_name="ganforge")
    except (UserError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(2)
