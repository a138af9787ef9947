"""`mastprep inspect --plot`: a shot's signals beside what their codecs keep of them."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context

from tokacore.cache import Manifest
from tokacore.catalogue import Signal
from tokacore.codecs import Codec, slices
from tokacore.drawing import STYLE, comparison
from tokacore.errors import UserError, some
from tokacore.files import atomic
from tokacore.layout import Layout
from tokacore.pairs import Pair
from tokacore.store import Store
from tokacore.tasks import select


def plot_shot(cache: Path, shot: int, wanted: str, out: Path) -> None:
    """A signal with several codecs shows that of the first task that predicts it, or else its token's."""
    if out.suffix not in (".png", ".pdf"):
        raise UserError(f"--out {out} must end in .png or .pdf")
    built = Manifest.load(cache).tasks
    if not (names := select(wanted, built)) or set(names) - built.keys():
        raise UserError(f"{cache} lacks those tasks: run `mastprep build --tasks {wanted}`")
    windows = [Store(cache / path) for name in names for path in built[name].values()]
    if not (holding := [store for store in windows if shot in store["shot"]]):
        held = sorted({int(number) for store in windows for number in store["shot"]})
        raise UserError(f"those tasks' stores have no shot {shot}: choose from {some(held)}")
    layouts = [(store, Layout.parse(store.attributes["layout"], store.path)) for store in holding]
    uses = [(store, layout, layout.targets) for store, layout in layouts if layout.task.scored]
    uses += [(store, layout, layout.targets | layout.tokens) for store, layout in layouts]
    pairs: dict[str, Pair | None] = {}
    for store, layout, codecs in uses:
        for name in codecs.keys() - pairs.keys():
            timelines = Store(cache / store.attributes["timelines"][name])
            pairs[name] = _pair(timelines, shot, layout.signals[name], codecs[name])
    if not (present := {name: pair for name, pair in sorted(pairs.items()) if pair}):
        raise UserError(f"shot {shot} has none of the signals of those tasks")
    absent = sorted(pairs.keys() - present.keys())
    title = f"Shot {shot}" + " (synthetic)" * bool(holding[0].attributes["tally"].get("synthetic"))
    with rc_context(STYLE), atomic(out) as scratch:
        figure = comparison({title: present}, "encoded and decoded", f"Absent: {some(absent, 3)}" * bool(absent))
        figure.savefig(scratch, format=out.suffix[1:], dpi=110)


def _pair(timelines: Store, shot: int, signal: Signal, codec: Codec) -> Pair | None:
    row, count = int(np.searchsorted(timelines["shot"], shot)), codec.shape[2]
    if not timelines["measured"][row]:
        return None
    values = timelines["values"][slice(*timelines.offsets("values")[row : row + 2])].astype(np.float32)
    starts = np.arange(0, max(1, len(values) - count + 1), count)
    true = slices(values.transpose(1, 2, 0), starts, count)
    other = codec.decode(codec.encode(np.nan_to_num(true)))
    time = timelines["first_time"][row] + signal.dt * (starts[:, None] + np.arange(count))
    return Pair.of(signal, time, true.transpose(0, 3, 1, 2), other.transpose(0, 3, 1, 2))
