"""The codec that is sized by its floor."""

import numpy as np
import pytest
import torch

from helpers import CPU
from tokacore.codecs import DCT3D
from tokatrain.coders import coder
from tokatrain.pca import PCA


def chunks(count, seed, shape=(30, 2, 12), rank=4):
    """A few patterns that are rough across channels, each on a ramp in time."""
    patterns = np.random.default_rng(0).normal(size=(rank, *shape[:2]))
    cosines = np.cos(np.pi * np.arange(3)[:, None] * (np.arange(shape[2]) + 0.5) / shape[2])
    weights = np.random.default_rng(seed).normal(size=(count, rank, 3)) / 5
    return np.einsum("nrk,rhw,kt->nhwt", weights, patterns, cosines).astype(np.float32)


def fitted(values, **options):
    return PCA(shape=values.shape[1:], **options).fitted(np.nan_to_num(values), ~np.isnan(values), "cpu")


def lost(codec, values):
    return np.sqrt(np.mean((codec.decode(codec.encode(values)) - values) ** 2))


def test_it_keeps_what_its_floor_needs_on_new_data_and_no_more():
    codec = fitted(chunks(200, 1), floor=0.01)
    assert codec.box == (4, 3)
    assert lost(codec, chunks(50, 2)) < 0.01
    assert lost(DCT3D(shape=codec.shape, box=(10, 2, 3)), chunks(50, 2)) > 0.1


def test_a_lower_floor_keeps_more_up_to_the_limit():
    values = chunks(200, 1) + np.random.default_rng(0).normal(0, 0.03, (200, 30, 2, 12)).astype(np.float32)
    sizes = [fitted(values, **options).size for options in ({"floor": 0.3}, {"floor": 0.04}, {"most": 100}, {})]
    assert sizes[0] < sizes[1] == 12 < sizes[2] <= 100 < sizes[3] == 720


def test_a_channel_stuck_in_one_shot_does_not_take_the_budget():
    values = chunks(200, 1)
    values[:5, 7] = values[-5:, 9] = 300
    assert lost(fitted(values, most=18), chunks(50, 2)) < 0.05


@pytest.mark.parametrize("count", [1, 2, 40])
def test_gaps_and_dead_channels_leave_orthonormal_axes_and_a_centre_of_measured_values(count):
    values = chunks(count, 1) / 10 + 0.5
    values[:, 3], values[::2, 5, :, 4:] = np.nan, np.nan
    learned = fitted(values).learned
    assert learned["axes"] @ learned["axes"].T == pytest.approx(np.eye(len(learned["axes"])), abs=1e-4)
    assert learned["centre"].reshape(30, 2)[5] == pytest.approx(np.nanmean(values[:, 5], axis=(0, 2)), abs=1e-5)


@pytest.mark.parametrize("kind", ["pca", "box", "ranked"])
def test_the_device_codes_as_numpy_does_at_every_sample_or_at_some(kind):
    values, shape = chunks(9, 1), (30, 2, 12)
    boxed = DCT3D(shape=shape, box=(5, 2, 7), ranked=(0, 3, 20, 69) if kind == "ranked" else None)
    codec = fitted(values) if kind == "pca" else boxed
    on_device, tokens, samples = coder(codec, CPU), torch.tensor(codec.encode(values)), torch.tensor([0, 5, 11])
    decoded = torch.tensor(codec.decode(tokens.numpy())).permute(0, 3, 1, 2)
    torch.testing.assert_close(on_device.encode(torch.tensor(values).permute(0, 3, 1, 2)), tokens, atol=1e-4, rtol=0)
    torch.testing.assert_close(on_device.decode(tokens), decoded)
    torch.testing.assert_close(on_device.decode_at(tokens, samples), decoded[:, samples])


def test_with_bursts_zero_coefficients_are_the_quiet_level():
    values = np.full((50, 30, 2, 12), -0.02, np.float32)
    values[::10, 4] = 40
    quiet, plain = (fitted(values, bursts=bursts) for bursts in (True, False))
    assert quiet.decode(np.zeros((1, quiet.size), np.float32)) == pytest.approx(values[1:2], abs=1e-6)
    assert plain.decode(np.zeros((1, plain.size), np.float32)).max() > 0.1
