"""One shot's stores in memory, so that predicting reads a shot exactly as evaluation reads a cache."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokacore.encode import Rows, timeline_rows, token_rows, window_rows
from tokacore.layout import Layout
from tokacore.prepare import Floats, Timeline
from tokacore.store import Store

WINDOWS = "windows"


class Held(Store):
    """Its rows are encoded when first read: a model reads tokens or timelines, seldom both."""

    def __init__(self, rows: Callable[[], Rows], **attributes: object) -> None:
        self.path, self.attributes, self._rows = Path(), attributes, rows

    @cached_property
    def _tables(self) -> dict[str, NDArray[Any]]:
        return self._rows().tables | {"shot": np.zeros(1, np.int64)}

    def __getitem__(self, table: str) -> NDArray[Any]:
        return self._tables[table]

    def offsets(self, table: str) -> NDArray[np.int64]:
        return np.array([0, len(self[table])])


def held_stores(layout: Layout, shot: Mapping[str, Timeline], cuts: Floats) -> dict[str, Store]:
    """By the paths that the one at `WINDOWS` gives them."""
    stores = {f"timelines/{name}": Held(partial(timeline_rows, shot[name], True)) for name in layout.signals}
    for name, codec in layout.tokens.items():
        rows = partial(token_rows, layout.protocol, layout.signals[name], layout.chunking, codec, shot[name], True)
        stores[f"tokens/{name}"] = Held(rows)
    paths = {kind: {name: f"{kind}/{name}" for name in layout.signals} for kind in ("timelines", "tokens")}
    return {**stores, WINDOWS: Held(partial(window_rows, layout, shot, True, cuts), layout=layout, **paths)}
