"""The fast path from timelines to batches, against a window-by-window reading of the benchmark."""

import numpy as np
import pytest
import torch

import reference
from helpers import CPU
from tokacore.catalogue import protocols, signals
from tokacore.chunks import Chunking
from tokacore.codecs import DCT3D, Identity
from tokacore.encode import timeline_rows, token_rows, window_rows
from tokacore.layout import Layout
from tokacore.prepare import Recording, prepare
from tokacore.store import write_store
from tokacore.tasks import tasks
from tokatrain.data import WindowSet

FAST = "spectrometer_visible-filter_spectrometer_dalpha_voltage"
MIRNOV = "magnetics-b_field_pol_probe_omv_voltage"


def random_codec(rng, shape):
    if rng.random() < 0.2:
        return Identity(shape=shape)
    box = tuple(int(rng.integers(1, n + 1)) for n in shape)
    ranked = np.flatnonzero(rng.random(np.prod(box)) < 0.5).tolist() if rng.random() < 0.3 else None
    return DCT3D(shape=shape, box=box, ranked=ranked or None)


def random_layout(rng, protocol, task, chunking=None):
    protocol, chunking = protocols()[protocol], chunking or Chunking()
    known = signals(protocol)

    def codecs(names, seconds):
        return {name: random_codec(rng, (*known[name].shape, known[name].samples(seconds))) for name in names}

    return Layout(
        task=task,
        protocol=protocol,
        chunking=chunking,
        signals={name: known[name] for _, name in task.columns},
        tokens=codecs([name for _, name in task.given], chunking.length),
        targets=codecs(task.outputs, task.output_length),
    )


def random_recordings(rng, layout, aligned):
    """Noise with gaps, dead channels, absent inputs and, unless `aligned`, a start and an end of its own."""
    task, start = layout.task, rng.choice([-0.1, rng.uniform(-0.1, 0)])  # a round start makes many ties
    span = task.input_length + task.output_length + 0.07
    recordings = {}
    for name, signal in layout.signals.items():
        first, last = (0, span) if aligned else (rng.uniform(0, 0.02), span - rng.uniform(0, 0.02))
        time = start + np.arange(first, last, signal.stored.dt)
        values = rng.standard_normal((*(n or 150 for n in signal.stored.shape), len(time)))
        values = values * 0.1 if signal.steps.frame else signal.mean + signal.std * values
        gap = start + rng.uniform(0, span)
        values[..., (time > gap) & (time < gap + (0.002 if name in task.outputs else 0.012))] = np.nan
        if len(signal.stored.shape) == 1 and name not in task.outputs and rng.random() < 0.3:
            values[0] = np.nan
        present = name in task.outputs or name == task.inputs[0] or rng.random() > 0.2
        recordings[name] = Recording(values, time, np.ones(len(time))) if present else None
    return recordings


def stored(folder, layout, shots, test):
    """Prepare, encode and store some shots' recordings, and open them as training does."""
    shots = [{name: prepare(signal, shot[name]) for name, signal in layout.signals.items()} for shot in shots]
    folder.mkdir(exist_ok=True)

    def write(path, rows, **attributes):
        tables = {table: np.concatenate([shot.tables[table] for shot in rows]) for table in rows[0].tables}
        counts = np.array([[len(shot.tables[table]) for table in tables] for shot in rows])
        write_store(folder / path, range(len(rows)), [(counts, tables)], attributes)
        return path

    def tokens(name, shot):
        return token_rows(layout.protocol, layout.signals[name], layout.chunking, layout.tokens[name], shot[name], test)

    write(
        "windows",
        [window_rows(layout, shot, test) for shot in shots],
        layout=layout.model_dump(),
        tokens={name: write(f"tokens-{name}", [tokens(name, shot) for shot in shots]) for name in layout.tokens},
        timelines={name: write(name, [timeline_rows(shot[name], test) for shot in shots]) for name in layout.signals},
    )
    return shots, WindowSet(folder, "windows", CPU)


def assert_half_close(fast, slow):
    # Float16 rounds to one part in 2,048; the float32 transform adds a little of the largest coefficient.
    assert np.all(np.abs(fast - slow) <= 2**-11 * np.abs(slow) + 2e-6 * max(1, np.abs(slow).max()))


def check_against_reference(folder, rng, layout, aligned):
    shots, data = stored(folder, layout, [random_recordings(rng, layout, aligned) for _ in range(2)], test=True)
    task, chunking, row = layout.task, layout.chunking, 0
    for number, shot in enumerate(shots):
        for index, cut, window in reference.windows(task, layout.protocol.name, layout.signals, shot):
            assert (data.shot[row], data.store["window_index"][row], data.store["cut"][row]) == (number, index, cut)
            batch = data.inputs(np.array([row]))
            for (role, name, slots), tokens in zip(layout.streams, batch.tokens, strict=True):
                length, stride = map(layout.signals[name].samples, (chunking.length, chunking.stride))
                chunks = reference.chunks(window[role, name], length, stride, chunking.max_chunks)
                for token, present, chunk in zip(tokens[0].numpy(), batch.mask[0, slots].tolist(), chunks, strict=True):
                    slow = reference.encode(chunk, layout.tokens[name])
                    assert present == (slow is not None)
                    if present:
                        assert_half_close(token, slow)
            for name in task.outputs:
                truth = data.values("output", name, np.array([row]))[0].permute(1, 2, 0)
                assert np.array_equal(truth.numpy(), window["output", name], equal_nan=True)
            row += 1
    assert row == len(data) > 0


def narrowed(name, **changes):
    return tasks()[name].model_copy(update=changes)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("protocol", ["revised", "paper"])
@pytest.mark.parametrize(
    "task",
    [
        tasks()["1-2"],
        tasks()["1-3"],
        tasks()["2-2"],
        tasks()["3-1"],
        narrowed("3-2", outputs=(FAST,)),
        narrowed("4-4", inputs=("summary-ip", "thomson_scattering-t_e", FAST), actuators=("summary-power_nbi",)),
    ],
    ids=lambda task: task.name,
)
def test_tokens_equal_a_slow_dct_at_every_cut(tmp_path, task, protocol, aligned):
    rng = np.random.default_rng([*task.name.encode(), len(protocol), aligned])
    check_against_reference(tmp_path, rng, random_layout(rng, protocol, task), aligned)


@pytest.mark.parametrize("protocol", ["revised", "paper"])
@pytest.mark.parametrize(("length", "stride", "most"), [(0.01, 0.005, 50), (0.003, 0.007, 50), (0.005, 0.005, 4)])
def test_chunk_length_stride_and_count_are_obeyed(tmp_path, protocol, length, stride, most):
    rng = np.random.default_rng(most)
    task = narrowed("4-4", inputs=("summary-ip", "magnetics-flux_loop_flux"), actuators=("summary-power_nbi",))
    layout = random_layout(rng, protocol, task, Chunking(length=length, stride=stride, max_chunks=most))
    check_against_reference(tmp_path, rng, layout, aligned=False)


def test_mirnov_waveform_tokens_equal_a_slow_dct(tmp_path):
    rng = np.random.default_rng(0)
    layout = random_layout(rng, "paper", narrowed("4-4", inputs=(MIRNOV,), actuators=(), input_length=0.02))
    check_against_reference(tmp_path, rng, layout, aligned=True)


def test_each_stft_chunk_ends_at_the_frame_nearest_its_time(tmp_path):
    rng = np.random.default_rng(1)
    layout = random_layout(rng, "revised", narrowed("4-4", inputs=(MIRNOV,), actuators=()))
    (shot,), data = stored(tmp_path, layout, [random_recordings(rng, layout, aligned=True)], test=True)
    line, batch = shot[MIRNOV], data.inputs(np.arange(len(data)))
    frames = np.pad(line.values, [(0, 0), (0, 0), (10, 0)], constant_values=np.nan)
    assert batch.mask.shape[0] > 50
    for row, position in np.ndindex(batch.mask.shape):
        exact = (data.store["cut"][row] - 0.005 * position - line.time[0]) / 0.001024
        if exact % 1 == pytest.approx(0.5):
            continue  # two frames are equally near
        end = 10 + round(exact)
        slow = reference.encode(frames[..., end - 5 : end], layout.tokens[MIRNOV])
        assert batch.mask[row, position] == (slow is not None)
        if slow is not None:
            assert_half_close(batch.tokens[0][row, position].numpy(), slow)


@pytest.mark.parametrize("protocol", ["revised", "paper"])
@pytest.mark.parametrize("name", ["2-1", "2-3", "3-2"])
def test_training_targets_are_coefficients_when_whole_and_samples_otherwise(tmp_path, protocol, name):
    rng = np.random.default_rng(2)
    layout = random_layout(rng, protocol, tasks()[name])
    shots, data = stored(tmp_path, layout, [random_recordings(rng, layout, False) for _ in range(3)], test=False)
    kinds = set()
    for row in range(len(data)):
        for output, target in zip(layout.task.outputs, data.targets(np.array([row])), strict=True):
            line, codec, cut = shots[data.shot[row]][output], layout.targets[output], data.store["cut"][row]
            first = round((cut - line.time[0]) / layout.signals[output].dt)
            first = first if protocol == "revised" else np.count_nonzero(line.time <= cut)
            index = first + np.arange(codec.shape[2])
            values = np.where((index >= 0) & (index < len(line.time)), line.values.take(index, -1, mode="clip"), np.nan)
            whole, absent = not np.isnan(values).any(), np.isnan(values).all()
            assert (target.whole.item(), target.partial is not None) == (whole, not whole and not absent)
            kinds.add((whole, absent))
            if whole:
                assert_half_close(target.coefficients[0].numpy(), reference.encode(values, codec))
            elif not absent:
                kept = target.values[0].permute(1, 2, 0).numpy()
                assert np.array_equal(kept, values.astype(np.float16), equal_nan=True)
    assert {(True, False), (False, False)} <= kinds


@pytest.mark.parametrize("test", [True, False])
@pytest.mark.parametrize("protocol", ["revised", "paper"])
@pytest.mark.parametrize("name", ["2-2", "3-1", "4-2"])
def test_a_forecasts_inputs_hold_nothing_from_after_the_cut(tmp_path, name, protocol, test):
    rng = np.random.default_rng(3)
    layout = random_layout(rng, protocol, tasks()[name])
    shot = random_recordings(rng, layout, aligned=False)
    _, before = stored(tmp_path / "before", layout, [shot], test)
    row = len(before) // 2
    cut = before.store["cut"][row]
    changed = {
        name: r and Recording(np.where(r.time > cut, r.values * 1.5, r.values), r.time, r.rating)
        for name, r in shot.items()
    }
    _, after = stored(tmp_path / "after", layout, [changed], test)

    def seen(data, row):
        batch = data.inputs(np.array([row]))
        streams = zip(layout.streams, batch.tokens, strict=True)
        return torch.cat([tokens[batch.mask[:, s.slots]].ravel() for s, tokens in streams if s.role == "input"])

    assert torch.equal(seen(before, row), seen(after, row))
    assert not torch.equal(seen(before, len(before) - 1), seen(after, len(before) - 1))


def test_coefficients_that_float16_cannot_hold_saturate_and_are_counted():
    signal, protocol = signals(protocols()["paper"])[MIRNOV], protocols()["paper"]
    line = prepare(signal, Recording(np.full((3, 10_000), 900 * signal.std), np.arange(10_000) * signal.dt))
    rows = token_rows(protocol, signal, Chunking(), DCT3D(shape=(3, 1, 2500), box=(1, 1, 1)), line, False)
    assert np.isfinite(rows.tables["tokens"]).all()
    assert rows.tally["saturated"] == (rows.tables["tokens"] == 65504).sum() > 0
