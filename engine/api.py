"""The commands, as Python functions. Each imports torch only if and when it needs it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ganforge.base.errors import UserError
from ganforge.base.files import create, expanded, refuse_taken, refuse_unwritable, unused
from ganforge.base.pixels import png
from ganforge.base.terminal import say
from ganforge.config import recipe as recipe_files
from ganforge.config.data import DataSettings
from ganforge.config.parsing import parse
from ganforge.config.recipe import DEFAULT
from ganforge.config.settings import Settings
from ganforge.config.tasks import TASKS
from ganforge.export import page as web
from ganforge.export.description import PRECISIONS
from ganforge.export.driver import sees_gpu
from ganforge.models.classifier import Classifier, Verdict
from ganforge.models.generator import Model, Photo
from ganforge.models.info import AnyModel
from ganforge.models.painter import Painter
from ganforge.models.translator import Translator
from ganforge.models.writing import page
from ganforge.runs.folder import Run
from ganforge.training.start import device_of, readable, source_of
from ganforge.training.start import resume as resume
from ganforge.training.start import train as train

if TYPE_CHECKING:
    from torch import nn

    from ganforge.data.loaders.inspection import Report
    from ganforge.metrics.accuracy import Accuracy
    from ganforge.metrics.detection import Detection
    from ganforge.metrics.evaluation import Evaluation
    from ganforge.metrics.paired import PairEvaluation
    from ganforge.models.translate_files import Converted

Inputs = str | Path | Iterable[str | Path]
EVAL_PICTURES = {
    "generator": "nearest",
    "translator": "outputs",
    "classifier": "confusion",
    "painter": "defects",
}


@overload
def load[Kind: (Model, Translator, Classifier, Painter)](
    model: str | Path, kind: type[Kind], *, checkpoint: str | int = ..., device: str | None = ...,
    generator: "nn.Module | None" = ...,
) -> Kind: ...  # fmt: skip
@overload
def load(
    model: str | Path, *, checkpoint: str | int = ..., device: str | None = ...,
    generator: "nn.Module | None" = ...,
) -> AnyModel: ...  # fmt: skip
def load(
    model: str | Path, kind: type | None = None, *, checkpoint: str | int = "best", device: str | None = None,
    generator: "nn.Module | None" = None,
) -> Any:  # fmt: skip
    """Open a run folder or an exported ONNX file. The second never imports torch.

    `kind` is the class that you expect: a type checker then knows it, and another is refused.
    A run of your own networks needs a `generator` like the one that it trained.
    """
    loaded, task = _opened(model, checkpoint, device, generator)
    if kind is None or isinstance(loaded, kind):
        return loaded
    what = {
        "generator": "draws from noise; `sample` it, or see `ganforge recipes` for other models",
        "translator": f"makes an image of an image; use `ganforge {TASKS[task].command.format('MODEL')}`",
        "classifier": "is a classifier; use `ganforge classify`, or `export --generator` to draw",
        "painter": "paints defects on photos; use `ganforge paint`",
    }
    raise UserError(f"{model} {what[TASKS[task].model]}")


def _opened(
    model: str | Path, checkpoint: str | int, device: str | None, generator: "nn.Module | None" = None
) -> tuple[AnyModel, str]:
    """Returns the model in a run or an ONNX file, and the name of its task."""
    path = expanded(model)
    if path.is_dir():
        from ganforge.tasks.shipping import as_model, restore

        net, header = restore(Run(path), checkpoint, False if generator is None else generator)
        loaded = as_model(net, header, device_of(device))
        if isinstance(loaded, Model) and header.config.code_length:
            from ganforge.tasks.generate import codec

            loaded = replace(loaded, _codec=codec(net, header, Run(path), device_of(device)))
        return loaded, header.config.task
    if not path.exists() or path.suffix in (".safetensors", ".toml"):
        fault = "is part of a run" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}; expected a run folder or an exported .onnx file")
    if checkpoint not in ("best", "last"):
        raise UserError(f"{path} holds one model; --checkpoint chooses among those of a run folder")
    from ganforge.models.onnx import from_onnx

    return from_onnx(path, device)


def _paths(inputs: Inputs) -> list[Path]:
    return [expanded(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)]


def _beside(model: str | Path, stem: str, suffix: str = "") -> Path:
    """Returns a new name for something made from a model: in a run's `samples/`, or beside a file."""
    path = expanded(model)
    if Run(path).saved():
        return unused(Run(path).samples, stem, suffix)
    path = path.resolve() if path.name in ("", "..") else path
    return unused(path.parent, f"{path.name if path.is_dir() else path.stem}-{stem}", suffix)


def sample(
    model: str | Path,
    count: int = 16,
    out: str | Path | None = None,
    *,
    seed: int = 0,
    grid: bool = False,
    by_class: bool = False,
    class_name: str | None = None,
    truncation: float = 1.0,
    like: Photo | None = None,
    checkpoint: str | int = "best",
    device: str | None = None,
) -> list[Path]:
    """Write images as PNG files and return their paths. `load(model).sample` returns an array instead."""
    return list(
        sampled(model, count, out, seed, grid, by_class, class_name, truncation, like, checkpoint, device)
    )


def sampled(
    model: str | Path, count: int, out: str | Path | None, seed: int, grid: bool, by_class: bool,
    class_name: str | None, truncation: float, like: Photo | None, checkpoint: str | int, device: str | None,
) -> Iterator[Path]:  # fmt: skip
    """Does what `sample` does, and yields each path as it goes."""
    loaded = load(model, Model, checkpoint=checkpoint, device=device)
    loaded = loaded if like is None else loaded.like(like)
    say(f"Sampling step {loaded.step:,} with {loaded.backend}")
    out = out or _beside(model, f"seed{seed}")
    return loaded.saving(out, count, seed, grid, class_name, truncation, by_class)


def write(
    model: str | Path,
    text: str,
    out: str | Path | None = None,
    *,
    seed: int = 0,
    truncation: float = 1.0,
    checkpoint: str | int = "best",
    device: str | None = None,
) -> Path:
    """Write `text` as a PNG file, one class a character. Each seed is another hand."""
    path = expanded(out) if out else _beside(model, f"text-seed{seed}", ".png")
    if path.suffix.lower() != ".png":
        raise UserError(f"write makes a PNG, so --out must end in .png, not {path.name!r}")
    loaded = load(model, Model, checkpoint=checkpoint, device=device)
    refuse_taken(path)
    create(path, png(page(loaded, text, seed, truncation)))
    return path


def interpolate(
    model: str | Path,
    out: str | Path | None = None,
    *,
    photos: Sequence[Photo] = (),
    count: int | None = None,
    seed: int = 0,
    class_name: str | None = None,
    truncation: float = 1.0,
    checkpoint: str | int = "best",
    device: str | None = None,
) -> Path:
    """Write a looping GIF in which each of `count` tiles morphs from image to image, or through `photos`."""
    loaded = load(model, Model, checkpoint=checkpoint, device=device)
    say(f"Interpolating step {loaded.step:,} with {loaded.backend}")
    out = out or _beside(model, f"seed{seed}", ".gif")
    return loaded.interpolate(
        out, count, seed=seed, class_name=class_name, truncation=truncation, photos=photos
    )


def translate(
    model: str | Path,
    inputs: Inputs,
    out: str | Path,
    *,
    format: str = "png",
    white_level: float | None = None,
    checkpoint: str | int = "best",
    device: str | None = None,
) -> "Converted":
    """Run a paired model on image files and folders. `load(model).translate` takes an array instead."""
    from ganforge.models.translate_files import convert

    loaded = load(model, Translator, checkpoint=checkpoint, device=device)
    if white_level is not None:
        level = Settings().updated({"white_level": white_level}).white_level
        loaded = replace(loaded, fitting=loaded.fitting | {"white_level": level})
    refuse_unwritable(out := expanded(out))
    say(f"Running step {loaded.step:,} with {loaded.backend}")
    return convert(loaded, _paths(inputs), out, format)


colorize = translate  # the model knows which it does


def paint(
    model: str | Path,
    inputs: Inputs,
    out: str | Path,
    *,
    count: int = 100,
    class_name: str | None = None,
    seed: int = 0,
    mask: str | Path | None = None,
    checkpoint: str | int = "best",
    device: str | None = None,
) -> Path:
    """Write `count` photos with new defects, and their labels. `load(model).paint` takes an array instead."""
    from ganforge.models.paint_files import paint_files

    loaded = load(model, Painter, checkpoint=checkpoint, device=device)
    say(f"Painting with step {loaded.step:,} and {loaded.backend}")
    mask_file = expanded(mask) if mask else None
    return paint_files(loaded, _paths(inputs), count, expanded(out), seed, class_name, mask_file)


def classify(
    model: str | Path, inputs: Inputs, *, checkpoint: str | int = "best", device: str | None = None
) -> list[Verdict]:
    """Return the path, label and confidence of each image in these files and folders."""
    return list(verdicts(model, inputs, checkpoint, device))


def verdicts(
    model: str | Path, inputs: Inputs, checkpoint: str | int, device: str | None
) -> Iterator[Verdict]:
    """Does what `classify` does, one image at a time."""
    loaded = load(model, Classifier, checkpoint=checkpoint, device=device)
    say(f"Classifying with step {loaded.step:,} and {loaded.backend}")
    return loaded.of_files(_paths(inputs))


def eval(
    model: str | Path,
    data: Any,
    out: str | Path | None = None,
    *,
    count: int | None = None,
    real_count: int | None = None,
    seed: int = 0,
    features: str = "dinov2",
    checkpoint: str | int = "best",
    device: str | None = None,
    **settings: Any,
) -> "Evaluation | PairEvaluation | Accuracy | Detection":
    """Compare a run, an ONNX file or a folder of images with `data`. `out` is a picture of the result.

    The keywords are data settings. They choose and fit the real images, on top of a run's own.
    """
    from ganforge.metrics.sets import Request

    path = expanded(model)
    is_run = Run(path).checkpoints.is_dir()
    is_folder = path.is_dir() and not is_run
    if is_folder and checkpoint != "best":
        raise UserError(f"{path} is a folder of images; --checkpoint chooses among those of a run folder")
    subject, task = (path, "generate") if is_folder else _opened(path, checkpoint, device)
    header = Run(path).load(checkpoint, None)[0] if is_run else None
    config = header.config.unresolved() if header else replace(recipe_files.read(DEFAULT)["cpu"], task=task)
    stem = EVAL_PICTURES[TASKS[task].model]
    picture = expanded(out) if out else _beside(model, stem, ".png")
    real = Path(os.path.realpath(expanded(data))) if isinstance(data, str | Path) else None
    if not (out or is_run) and real and picture.resolve().is_relative_to(real):
        picture = _beside(real, stem, ".png")  # inside, it would become a training image
    refuse_taken(picture)
    held = header.held if header and header.data and header.data == source_of(data) else None
    request = Request(
        readable(data), config, parse(DataSettings, settings), held, count, real_count, seed, features,
        device_of(device), picture, say,
    )  # fmt: skip
    return TASKS[task].load().evaluate(subject, request)


def export(
    run: str | Path, out: str | Path | None = None, *, precision: str = "fp32",
    checkpoint: str | int = "best", generator: "bool | nn.Module" = False, runtime: str | Path | None = None,
) -> Path:  # fmt: skip
    """Write a run's model as one ONNX file, in fp32, fp16 or int8, once it is shown to agree with the run.

    Of a classifier's run, `generator=True` writes that network instead. A run of your own networks needs
    a `generator` like the one that it trained. An `out` that ends in .html gets a page that runs the model;
    given onnxruntime-web's folder as `runtime`, that page needs no network.
    """
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    folder = Run(run)
    task = (config := folder.load(checkpoint, None)[0].config).task_spec
    stem = "classifier" if task.model == "classifier" and generator is False else "generator"
    stem += "" if precision == "fp32" else f"-{precision}"
    refuse_taken(path := expanded(out) if out else unused(folder.path, stem, ".onnx"))
    as_page = path.suffix.lower() == ".html"
    if runtime and not as_page:
        raise UserError("--runtime goes into a page; give --out FILE.html")
    if as_page and stem.startswith("classifier") and (config.fit == "ink" or config.resample != "smooth"):
        raise UserError("a page cannot prepare pictures for fit=ink, or any resample but smooth")
    dist = _runtime_folder(expanded(runtime)) if runtime else None
    from ganforge.tasks.shipping import as_onnx, restore

    made, summary = as_onnx(*restore(folder, checkpoint, generator), precision)
    path = path if out else unused(folder.path, stem, ".onnx")  # another export may have finished meanwhile
    create(path, web.page(made.data, path.stem, dist) if as_page else made.data)
    say(summary)
    return path


def _runtime_folder(given: Path) -> Path:
    for folder in (given, given / "dist"):
        if all((folder / name).is_file() for name in web.RUNTIME):
            return folder
    raise UserError(
        f"{given} lacks {' or '.join(web.RUNTIME)}. Run `npm install onnxruntime-web@{web.VERSION}`, and "
        "give node_modules/onnxruntime-web"
    )


def inspect(
    data: Any, out: str | Path | None = None, *, recipe: str | Path = DEFAULT,
    device: str | None = None, **settings: Any,
) -> "Report":  # fmt: skip
    """Report what `train` would see of `data`, given the same keywords. With `out`, write those images."""
    from ganforge.data.loaders.inspection import inspect as inspect_data

    on_cpu = device == "cpu" or (device is None and not sees_gpu())  # known without importing torch
    config = recipe_files.read(recipe)["cpu" if on_cpu else device_of(device).type].updated(settings)
    return inspect_data(readable(data), config, expanded(out) if out else None, say)


def recipes(name: str | Path | None = None) -> dict[str, str] | str:
    """Return each built-in recipe's name and summary, or the TOML of the one named."""
    if name is not None:
        return recipe_files.text_of(name)
    return {name: text.partition("\n")[0].lstrip("# ") for name, text in recipe_files.built_in().items()}


def doctor(device: str | None = None) -> list[tuple[str, bool, str]]:
    """Return each fast path, whether it works here, and a detail or the reason why not."""
    from ganforge.runtime.doctor import findings

    return findings(device)
