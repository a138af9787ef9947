"""Where the archive and the benchmark's split and outlier files are published."""

from functools import cache
from pathlib import Path

from tokacore.errors import UserError
from tokacore.files import CONFIGS, read_toml
from tokacore.records import Record


class File(Record):
    path: str
    sha256: str | None = None


class Published(Record):
    source: str
    endpoint: str
    files: str
    splits: dict[str, File]
    outliers: dict[str, File]

    def is_at(self, source: str, endpoint: str) -> bool:
        """Whether that is the archive itself, over S3 or plain HTTPS."""
        return (source, endpoint) == (self.source, self.endpoint) or source == f"{self.endpoint}/{self.source[5:]}"


@cache
def published() -> Published:
    return Published.parse(read_toml(CONFIGS / "published.toml"), "published.toml")


def obtain(file: File, folder: str | None, cache: Path) -> Path:
    """The file from the user's `folder`, flat or a clone of TokaMark; without one, downloaded once into the cache."""
    name = Path(file.path).name
    if folder:
        for path in (Path(folder, name), Path(folder, file.path)):
            if path.is_file():
                return path
        raise UserError(f"--benchmark-files {folder} has no {name}: copy it there from {published().files}{file.path}")

    import pooch

    pooch.get_logger().setLevel("WARNING")
    url = published().files + file.path
    try:
        return Path(pooch.retrieve(url, file.sha256, fname=name, path=cache / "benchmark"))
    except (OSError, ValueError) as error:
        cause = "its digest is not the published one" if type(error) is ValueError else type(error).__name__
        raise UserError(
            f"could not download {url} ({cause}): put it in a folder and pass --benchmark-files DIR, "
            "or pass --split random"
        ) from None
