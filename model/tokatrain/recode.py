"""Giving a model other codecs than the cache's, and fitting those that learn."""

import math
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from tokacore.codecs import Codec, LearnedCodec, codec_class
from tokacore.errors import UserError
from tokacore.layout import Layout, Use
from tokacore.records import fingerprint
from tokacore.terminal import note
from tokatrain.checkpoint import save_bytes
from tokatrain.data import Slices, WindowSet
from tokatrain.job import Codecs, Job, matching, overlaid

SAMPLE_VALUES = 1 << 28  # in the chunks that one codec is fitted to: 1 GiB


def recoded(layout: Layout, codecs: Codecs) -> Layout:
    """The layout under the recipe's codecs, not yet fitted."""
    return layout.with_codecs(lambda use, name, stored: _codec(name, stored, getattr(codecs, use)))


def _codec(name: str, stored: Codec, rules: dict[str, dict[str, Any]]) -> Codec:
    options: dict[str, Any] = reduce(overlaid, matching(name, rules), {})
    if not options:
        return stored
    if options.setdefault("kind", stored.kind) == stored.kind and "box" not in options:  # a new box drops any ranking
        options = stored.model_dump() | options
    try:
        codec = codec_class(str(options["kind"]))
    except ValueError as error:
        raise UserError(f"the codec of {name}: {error}") from None
    return codec.parse(options | {"shape": stored.shape}, f"the codec of {name}")


def fitted(layout: Layout, job: Job, data: WindowSet, folder: Path) -> Layout:
    """Fit the layout's codecs to `data`, the training split. `folder` keeps each fit for other models and tasks."""

    def fit(use: Use, name: str, codec: Codec) -> Codec:
        if not isinstance(codec, LearnedCodec):
            return codec
        # Chunks belong to a signal's token store, whatever the task; targets belong to the task.
        source = data.store.attributes["tokens"][name] if use == "tokens" else data.store.path.name
        path = folder / f"{name}-{fingerprint(codec, use, source, job.codecs.sample, job.seed)}.safetensors"
        if not path.exists():
            slices = data.chunks(name) if use == "tokens" else data.slices("output", name, data.having([name]))
            if not len(slices.shot):
                note(f"No training shot has {name}, so it keeps the cache's codec.")
                return (data.stored.tokens if use == "tokens" else data.stored.targets)[name]
            new = _fit(codec, name, data, slices, job)
            save_bytes(path, new.saved)
            note(f"The {use} of {name}, {math.prod(new.shape):,} values to {new.size:,}: {new.summary}.")
        try:
            return codec.restored(path.read_bytes())
        except SafetensorError:
            raise UserError(f"{path} is damaged: delete it to fit it again") from None

    return layout.with_codecs(fit)


def _fit(codec: LearnedCodec, name: str, data: WindowSet, slices: Slices, job: Job) -> LearnedCodec:
    most = max(1, min(job.codecs.sample, SAMPLE_VALUES // math.prod(codec.shape)))
    rows = np.sort(np.random.default_rng(job.seed).permutation(len(slices.shot))[:most])
    chunks = data.samples(name, Slices(slices.shot[rows], slices.start[rows]), codec.shape[2]).permute(0, 2, 3, 1)
    values = chunks.contiguous().numpy(force=True)
    measured = ~np.isnan(values)
    return codec.fitted(np.nan_to_num(values, copy=False), measured, str(data.device))
