"""Train a convolutional GAN on your own images and ship it as one ONNX file."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ganforge.base.errors import UserError

__all__ = [
    "Classifier",
    "Model",
    "Painter",
    "Translator",
    "UserError",
    "classify",
    "colorize",
    "doctor",
    "eval",
    "export",
    "inspect",
    "interpolate",
    "load",
    "paint",
    "recipes",
    "resume",
    "sample",
    "train",
    "translate",
    "write",
]

if TYPE_CHECKING:
    from ganforge.api import (
        Classifier,
        Model,
        Painter,
        Translator,
        classify,
        colorize,
        doctor,
        eval,
        export,
        inspect,
        interpolate,
        load,
        paint,
        recipes,
        resume,
        sample,
        train,
        translate,
        write,
    )
else:

    def __getattr__(name: str) -> Any:
        """Commands load on first use, so that `--help` and `ganforge.kernels` do not pay for them."""
        if name not in __all__:
            raise AttributeError(f"module 'ganforge' has no attribute {name!r}")
        return getattr(import_module("ganforge.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    class _CommandPackage(ModuleType):
        """A subpackage that shares a command's name: calling it runs the command, and imports still work."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return __getattr__(self.__name__.removeprefix("ganforge."))(*args, **kwargs)

    import_module("ganforge.export").__class__ = _CommandPackage
    import_module("ganforge.recipes").__class__ = _CommandPackage
