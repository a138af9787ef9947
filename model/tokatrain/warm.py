"""Warm start: reusing a trained model's parameters wherever name, shape and codec all agree."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokacore.errors import some
from tokatrain.job import BLOCKS, Block
from tokatrain.mmt import MMT

POSITION = "encoder.position"


class Outcome(NamedTuple):
    part: str  # a projection, vector, layer, head or adapter: what is reused whole or not at all
    reused: bool
    why: str


def _parts(model: MMT) -> dict[str, dict[str, Tensor]]:
    parts: dict[str, dict[str, Tensor]] = {}
    for name, value in model.state_dict().items():
        words = name.split(".")
        depth = 3 if words[0] in ("encoder", "backbone") else 2
        parts.setdefault(".".join(words[:depth]), {})[name] = value
    return parts


def _without_codec(part: str) -> str:
    return part.rpartition(":")[0] or part


@torch.no_grad()
def warm_start(model: MMT, source: MMT, blocks: tuple[Block, ...]) -> list[Outcome]:
    """Copy what can be reused of those blocks. The two models must be equally wide."""
    offered, outcomes = _parts(source), []
    signals = set(map(_without_codec, offered))
    for part, ours in _parts(model).items():
        theirs, block = offered.get(part, {}), part.partition(".")[0]
        if block not in blocks:
            reused, why = False, "not in start.load"
        elif not theirs:
            reused, why = False, "another codec" if _without_codec(part) in signals else "new"
        elif block == "backbone" and model.size.heads != source.size.heads:
            reused, why = False, "another number of attention heads"
        elif part == POSITION:  # a position counts back from the newest chunk, however many there are
            count = min(len(ours[part]), len(theirs[part]))
            ours[part][:count] = theirs[part][:count]
            reused, why = True, f"the newest {count} of {len(ours[part])}" if count < len(ours[part]) else ""
        elif {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in theirs.items()}:
            reused, why = False, "another shape"
        else:
            for name, value in ours.items():
                value.copy_(theirs[name])
            reused, why = True, ""
        if block == "adapters" and not reused:
            # On a trained head, a random layer after the hidden one is so wrong that most hidden units would die.
            for value in list(ours.values())[2:]:
                value.zero_()
        outcomes.append(Outcome(_without_codec(part), reused, why))
    return outcomes


def listing(outcomes: list[Outcome]) -> str:
    """Every part, a line each."""
    return "".join(
        f"{'reused' if reused else 'afresh'} {part}{f' ({why})' * bool(why)}\n" for part, reused, why in outcomes
    )


def summary(outcomes: list[Outcome]) -> str:
    counts, fresh = [], dict[str, list[str]]()
    for block in BLOCKS:
        own = [outcome for outcome in outcomes if outcome.part.startswith(block)]
        counts.append(f"{block} {sum(outcome.reused for outcome in own)}/{len(own)}")
        for part, reused, why in own:
            if not reused:
                names = fresh.setdefault(why, [])
                names += [name for name in [block if why == "not in start.load" else part] if name not in names]
    lines = [f"reused {', '.join(counts)}", *(f"afresh ({why}): {some(names, 4)}" for why, names in fresh.items())]
    return "\n  ".join(lines)
