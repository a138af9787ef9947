"""The options that a cache remembers."""

import re
from os.path import expanduser, isfile, realpath  # unlike pathlib, these accept text that is no path at all
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import NonNegativeInt

from mastprep.published import published
from mastprep.selection import shot_words
from tokacore.catalogue import protocols
from tokacore.chunks import Chunking
from tokacore.errors import UserError, unknown
from tokacore.records import Record, merged

# Each of these options takes a file or one of some names.
_NAMES = {
    "split": ("official", "temporal", "random", "source"),
    "outliers": ("official", "none"),
    "codecs": ("shipped", "identity", "tuned"),
    "define": ("none",),
}
_ABOUT_THE_SOURCE = ("split", "outliers", "shots", "leave_out")


class Settings(Record):
    source: str = published().source
    endpoint: str = published().endpoint
    protocol: str = "revised"
    split: str | None = None  # "source" if the source has a split.csv, else "official"
    seed: NonNegativeInt = 0
    outliers: str | None = None  # "official" with a published split, else "none"
    benchmark_files: str | None = None
    define: str = "none"
    shots: str = "all"
    leave_out: tuple[str, ...] = ()  # shot numbers and ranges
    codecs: str = "tuned"  # the shipped sizes stand in for whatever has not been tuned
    chunking: Chunking = Chunking()

    @classmethod
    def resolve(cls, remembered: dict[str, Any], options: dict[str, Any]) -> Self:
        """The options that were given (those not None), over those that the cache remembers."""
        given = {key: value for key, value in options.items() if value is not None}
        chunking = {"length": "chunk_length", "stride": "chunk_stride", "max_chunks": "max_chunks"}
        given["chunking"] = {field: given.pop(key) for field, key in chunking.items() if key in given}
        if "length" in given["chunking"]:
            given["chunking"].setdefault("stride", given["chunking"]["length"])
        if "protocol" in given and given["protocol"] not in protocols():
            raise unknown("protocol", given["protocol"], protocols())

        # Paths are remembered in full, so that later commands may run from any folder.
        for key, names in _NAMES.items():
            if key in given and given[key] not in names:
                if not isfile(given[key]):
                    raise UserError(f"--{key} {given[key]} is no file, and not one of {', '.join(names)}")
                given[key] = realpath(given[key])
        if isfile(given.get("shots", "")):  # the file may not last; the comma keeps a lone shot from being a count
            given["shots"] = ",".join(shot_words(given["shots"], "--shots")) + ","
        for key in given.keys() & {"source", "endpoint", "benchmark_files"}:
            given[key] = _place(key, given[key])

        if given.get("source", remembered.get("source")) != remembered.get("source"):
            remembered = {key: value for key, value in remembered.items() if key not in _ABOUT_THE_SOURCE}
        if (text := given.get("leave_out")) is not None:  # as numbers, since the list of failed shots will not last
            words = [] if text == "none" else [*remembered.get("leave_out", ()), *shot_words(text, "--leave-out")]
            given["leave_out"] = sorted(set(words))
        return cls.parse(merged(remembered, given), "options")


def _place(option: str, text: str) -> str:
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    if option != "endpoint" and "://" not in text:
        return realpath(expanduser(text))
    if re.search(r"://[^/]*:[^/]*@|\?", text):  # the cache would keep it, and caches are shared
        raise UserError(f"--{option} must hold no password or query: give credentials in fsspec's own configuration")
    return text.rstrip("/")
