"""The magnetic field of a discharge, from ring currents in a machine of roughly MAST's shape.

The flux map and every magnetic sensor come from one set of currents: the coils, the plasma, and vessel currents
fitted so that the plasma's boundary is a flux surface.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from scipy.special import ellipe, ellipk

from mastprep.synth.plasma import Discharge
from tokacore.prepare import Floats

# A point in the poloidal plane is the complex number R + iZ, in metres.
Points = NDArray[np.inexact]

R, Z = np.linspace(0.06, 2.0, 65), np.linspace(-2.0, 2.0, 65)
_GRID = R + 1j * Z[:, None]
_PLASMA = _GRID[8:57, 5:50:2].ravel()
_VESSEL = 1.0 + 1.5 * np.cos(np.arange(-11, 12) * np.pi / 17) + 2.4j * np.sin(np.arange(-11, 12) * np.pi / 17)
_VESSEL = np.concatenate([_VESSEL, 0.16 + 1j * np.linspace(-1.3, 1.3, 7)])
_SOLENOID = 0.127 + 1j * np.linspace(-1.4, 1.4, 41)
_COILS = np.array([0.3 + 1.6j, 0.48 + 1.6j, 1.1 + 1.1j, 1.5 + 1.1j, 1.65 + 0.5j]).repeat(2)
_COILS[::2] = _COILS[::2].conj()  # lower, then upper: P2 inner, P2 outer, P3, P4, P5
_TURNS = np.array([12, 8, 8, 23, 23]).repeat(2)
_LOOPS = np.concatenate([0.18 + 1j * np.linspace(0.9, -0.9, 5), _COILS[[4, 5, 5, 6, 6, 7, 8, 8, 9, 4]]])
_LOOPS[5:] += np.tile([0.09 + 0.09j, -0.09 - 0.09j], 5)
_COLUMN, _OUTER = 0.18 + 1j * np.linspace(1.5, -1.5, 40), 1.85 + 1j * np.linspace(1.3, -1.3, 18)


def _flux(at: Points, rings: Points) -> Floats:
    """(..., ring) Wb/rad for each ampere. The rings are 4 cm thick, which keeps it finite."""
    at = at[..., None]
    m = 4 * at.real * rings.real / (np.abs(at + rings.conj()) ** 2 + 0.04**2)
    return np.asarray(2e-7 * np.sqrt(at.real * rings.real / m) * ((2 - m) * ellipk(m) - 2 * ellipe(m)))


def _sensed(rings: Points) -> Floats:
    """(sensor, ring): 15 flux loops, then 40 vertical probes on the column, 18 radial and 18 vertical outside."""

    def field(at: Points, step: complex) -> Floats:
        return np.asarray((_flux(at + step, rings) - _flux(at - step, rings)) / (2 * abs(step) * at.real[:, None]))

    loops = 2 * np.pi * _flux(_LOOPS, rings)
    return np.vstack([loops, field(_COLUMN, 1e-3), field(_OUTER, -1e-3j), field(_OUTER, 1e-3)])


@cache
def _responses() -> dict[str, Floats]:
    """(grid point or sensor, current) for each kind of current."""
    rings = {"plasma": _PLASMA, "vessel": _VESSEL, "coils": _COILS, "solenoid": _SOLENOID}
    of = {kind: np.vstack([_flux(_GRID.ravel(), at), _sensed(at)]) for kind, at in rings.items()}
    return of | {"coils": np.column_stack([of["coils"] * _TURNS, 656 * of.pop("solenoid").mean(axis=1)])}


@dataclass(frozen=True)
class Shape:
    """Nested D-shaped surfaces at some times."""

    major: Floats
    minor: Floats
    z: Floats
    kappa: Floats
    delta: Floats

    @classmethod
    def of(cls, discharge: Discharge, time: Floats) -> "Shape":
        return cls(*discharge.at(time, "major", "minor", "z", "kappa", "delta"))

    def boundary(self, angle: Floats) -> Points:
        """(point, T) from (point, 1) or (point, T) angles."""
        across = np.cos(angle) - self.delta * np.sin(angle) ** 2
        return np.asarray(self.major + self.minor * across + 1j * (self.z + self.kappa * self.minor * np.sin(angle)))

    def radius(self, at: Points) -> Floats:
        """(..., T): 0 at the centre and 1 on the boundary."""
        up = (at.imag[..., None] - self.z) / (self.kappa * self.minor)
        return np.asarray(np.hypot((at.real[..., None] - self.major) / self.minor + self.delta * up**2, up))


def coil_currents(discharge: Discharge, time: Floats) -> Floats:
    """(11, T): the ten feeds, then the solenoid. A pair's imbalance is what holds the plasma off the midplane."""
    p2, p4, p5, solenoid, z = discharge.at(time, "p2", "p4", "p5", "sol", "z")
    pairs = [current * (1 + side * z) for current in (p2, 0.8 * p2, 0.1 * p2, 0.6 * p4, 0.35 * p5) for side in (2, -2)]
    return np.array([*pairs, solenoid])


def solve(discharge: Discharge, slices: Floats, fast: Floats) -> tuple[Floats, Points, Floats]:
    """The flux map (Z, R, slice), the magnetic axis (slice,), and the sensors (sensor, fast time)."""
    shape, of, grid = Shape.of(discharge, slices), _responses(), _GRID.size
    ip, q0, beta = discharge.at(slices, "ip", "q0", "beta_pol")
    density = np.maximum(1 - shape.radius(_PLASMA) ** 2, 0) ** (1.4 / q0) * _PLASMA.real[:, None] ** (beta - 0.5)
    per_ampere = of["plasma"] @ (density / density.sum(axis=0))
    psi = (per_ampere[:grid] * ip + of["coils"][:grid] @ coil_currents(discharge, slices)).reshape(65, 65, -1)

    edge = shape.boundary(np.linspace(0, 2 * np.pi, 48, endpoint=False)[:, None]).T  # (slice, point)
    where = np.interp(edge.imag, Z, range(65)), np.interp(edge.real, R, range(65)), np.indices(edge.shape)[0]
    error, design = map_coordinates(psi, where, order=1)[..., None], _flux(edge, _VESSEL)
    error, design = (term - term.mean(axis=1, keepdims=True) for term in (error, design))
    ridge = design.mT @ design + 1e-15 * np.eye(len(_VESSEL))
    vessel = of["vessel"] @ (np.linalg.solve(ridge, -design.mT @ error)[..., 0].T * np.minimum(ip / 1e5, 1))
    psi += vessel[:grid].reshape(psi.shape)

    inside = np.where(shape.radius(_GRID) < 0.8, psi, np.nan)
    low, high = np.nanmin(inside, axis=(0, 1)), np.nanmax(inside, axis=(0, 1))
    weight = np.nan_to_num((inside - low + 1e-9) / (high - low + 1e-9)) ** 12
    axis = np.tensordot(_GRID, weight) / weight.sum(axis=(0, 1))

    def between_slices(rows: Floats) -> Floats:
        return np.array([np.interp(fast, slices, row) for row in rows])

    sensors = between_slices(per_ampere[grid:]) * discharge.at(fast, "ip")[0] + between_slices(vessel[grid:])
    return psi, axis, sensors + of["coils"][grid:] @ coil_currents(discharge, fast)
