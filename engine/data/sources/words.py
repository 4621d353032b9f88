"""What the words in the name of a file or folder say, under any separator or case."""

import re
from functools import lru_cache
from typing import NamedTuple

from ganforge.base.errors import UserError


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


JPEGS = _set("jpg jpeg jpe jfif")
PICTURES = JPEGS | _set("png apng webp bmp gif tif tiff avif ppm pgm pbm pnm jp2 tga")
SPLITS = {
    **dict.fromkeys(_set("train training trainval trn 训练 训练集"), "train"),
    **dict.fromkeys(_set("val valid validation validate dev 验证 验证集"), "val"),
    **dict.fromkeys(_set("test testing tst eval evaluation holdout 测试 测试集"), "test"),
}
PHOTOS = _set("image images img imgs photo photos jpeg jpg png")
MASKS = _set(
    "mask masks gt ground truth groundtruth label labels annotation annotations annot anno ann seg "
    "segmentation segmentations trimap trimaps"
)
FILLERS = PHOTOS | _set("data dataset set split part files gnt public private labeled labelled")
ASIDE = FILLERS | _set("pred predict prediction predictions extra sample samples unlabeled unlabelled")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_GLUED = re.compile(f"({'|'.join(SPLITS)})({'|'.join(FILLERS | MASKS)})")  # such as testset


class Ambiguous(UserError):
    """The names and contents allow two readings."""

    def __init__(self, doubt: str, cure: str) -> None:
        super().__init__(f"{doubt} If so, {cure}. If these folders are classes, set layout=classes.")


class SplitName(NamedTuple):
    split: str  # "" if the name has no such word
    rest: tuple[str, ...]  # its other words, apart from numbers and fillers


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


@lru_cache(1 << 14)
def words(name: str) -> tuple[str, ...]:
    """Return the name's words in lower case. `JPEGImages`, `trainA` and `train2017` have two each."""
    found: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        found += glued.groups() if (glued := _GLUED.fullmatch(word)) else [word]
    return tuple(found)


def made_of(name: str, known: frozenset[str]) -> bool:
    """Tell whether the name has words, and all of them, numbers aside, are `known`."""
    spelt = {word for word in words(name) if not word.isdigit()}
    return bool(spelt) and spelt <= known


def split_name(name: str) -> SplitName:
    """Return the split that a name gives. `train_val` is for training, and `train_test_split` is none."""
    found = {SPLITS[word] for word in words(name) if word in SPLITS}
    split = "train" if found == {"train", "val"} else found.pop() if len(found) == 1 else ""
    return SplitName(split, tuple(w for w in words(name) if not (w in SPLITS or w in FILLERS or w.isdigit())))
