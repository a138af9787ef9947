"""The options that a cache remembers."""

from os.path import expanduser, isfile, realpath  # unlike pathlib, these accept text that is no path at all
from typing import Any, Self

from pydantic import NonNegativeInt

from mastprep.published import published
from tokacore.catalogue import protocols
from tokacore.chunks import Chunking
from tokacore.errors import UserError, unknown
from tokacore.records import Record, merged

# Each of these options takes a file or one of some names.
_NAMES = {
    "split": ("official", "temporal", "random", "source"),
    "outliers": ("official", "none"),
    "codecs": ("shipped", "identity", "tuned"),
}
_ABOUT_THE_SOURCE = ("split", "outliers", "shots")


class Settings(Record):
    source: str = published().source
    endpoint: str = published().endpoint
    protocol: str = "revised"
    split: str | None = None  # "source" if the source has a split.csv, else "official"
    seed: NonNegativeInt = 0
    outliers: str | None = None  # "official" with a published split, else "none"
    benchmark_files: str | None = None
    shots: str = "all"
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
        if isfile(given.get("shots", "")):
            given["shots"] = realpath(given["shots"])
        for key in given.keys() & {"source", "endpoint", "benchmark_files"}:
            is_url = key == "endpoint" or "://" in given[key]
            given[key] = given[key].rstrip("/") if is_url else realpath(expanduser(given[key]))

        if given.get("source", remembered.get("source")) != remembered.get("source"):
            remembered = {key: value for key, value in remembered.items() if key not in _ABOUT_THE_SOURCE}
        return cls.parse(merged(remembered, given), "options")
