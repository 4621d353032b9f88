"""The one reader of layouts: which files are used, in which split and class, with which partner or mask."""

from ganforge.base.terminal import printable
from ganforge.data.sources.opening import CURES, MAX_FILE_BYTES, SHEET, Data, open_source
from ganforge.data.sources.source import Source, checksum, digest
from ganforge.data.sources.words import JPEGS, PICTURES, suffix_of

__all__ = [
    "CURES", "JPEGS", "MAX_FILE_BYTES", "PICTURES", "SHEET", "Data", "Source", "checksum", "digest",
    "open_source", "printable", "suffix_of",
]  # fmt: skip
