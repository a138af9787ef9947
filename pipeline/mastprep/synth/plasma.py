"""A zero-dimensional discharge: a programme, the controllers that follow it, and the plasma that they drive."""

import math
from dataclasses import dataclass

import numpy as np

from tokacore.prepare import Floats

DT = 0.00025  # seconds

# Each coil circuit (solenoid, P2, P4, P5) obeys V = L dI/dt + R I.
_INDUCTANCE = np.array([3e-3, 4e-3, 6e-3, 8e-3])  # H
_RESISTANCE = np.array([0.015, 0.01, 0.02, 0.02])  # ohm
_PLASMA_INDUCTANCE, _MUTUAL = 5e-7, 2.2e-5  # H


@dataclass(frozen=True)
class Discharge:
    time: Floats
    traces: dict[str, Floats]  # each (T,), in SI units, with temperatures in eV

    def __getitem__(self, name: str) -> Floats:
        return self.traces[name]

    def at(self, time: Floats, *names: str) -> list[Floats]:
        return [np.interp(time, self.time, self.traces[name]) for name in names]


def _programme(rng: np.random.Generator, time: Floats, end: float) -> dict[str, Floats]:
    """What the operator asks for. Steps come at random times, so only the actuators can foretell them."""

    def plateaus(rise: float, level: float, change: float) -> Floats:
        step, second = rng.uniform(rise + 0.01, end - 0.11), level * rng.uniform(1 - change, 1 + change)
        return np.interp(time, [0, rise, step, step + 0.04, end - 0.06, end], [0, level, level, second, second, 0])

    beams = np.zeros_like(time)
    for _ in range(2):
        on = rng.uniform(0.04, end - 0.1)
        lit = (time > on) & (time < min(on + rng.uniform(0.06, 0.4), end - 0.03))
        beams += lit * rng.uniform(1e6, 2e6) * (rng.random() < 0.7)
    return {
        "ip_ref": plateaus(rng.uniform(0.05, 0.11), rng.uniform(4.5e5, 8.5e5), 0.25),
        "density_ref": plateaus(rng.uniform(0.08, 0.14), rng.uniform(5e19, 1.5e20), 0.4),  # line integral
        "beams": beams,
        "shaping": plateaus(0.12, rng.uniform(0.55, 1.1), 0.3),
        "height_ref": np.interp(time, [0, 0.05, end], [0, *rng.uniform(-0.18, 0.12, 2)]),  # a slow vertical scan
    }


def simulate(rng: np.random.Generator) -> Discharge:
    start, end = -rng.uniform(0.055, 0.07), rng.uniform(0.27, 0.57)
    time = start + DT * np.arange(int((end + 0.05 - start) / DT))
    programme = _programme(rng, time, end)
    # Hidden properties of the shot, which a model can only infer from how it has behaved so far.
    confinement, impurity, fuelling = rng.uniform(0.8, 1.25, 3)
    threshold, beta_limit, locks = rng.uniform(1.8e6, 3.5e6), rng.uniform(0.8, 2.8), rng.random() < 0.6
    precharge, push = rng.uniform(1.5e4, 2.4e4), rng.uniform(0.93, 1.07)

    coils = np.zeros(4)
    ip = density = energy = gas = z = barrier = sawtooth = elm_clock = elm = mode = 0.0
    q0, quench, rows = 2.5, math.inf, []
    noise = rng.standard_normal((len(time), 2))
    for i, t in enumerate(time.tolist()):
        ip_ref, density_ref, beams, shaping, height_ref = (float(trace[i]) for trace in programme.values())
        alive, ma = t < quench, max(ip, 5e4) / 1e6
        size = min(1.0, ma / 0.35) ** 0.3  # the column grows with its current
        divertor = min(max(float(coils[1]) / (1.4e4 * ma), 0.0), 1.3)
        kappa, delta = 1.3 + 0.55 * divertor + 0.06 * (q0 - 1), 0.17 + 0.22 * divertor
        minor = 0.56 * size * (1.04 - 0.05 * divertor)
        volume = 2 * math.pi**2 * 0.85 * minor**2 * kappa
        pressure = energy / (1.5 * volume)
        beta_pol = pressure * (2 * math.pi * minor) ** 2 * (1 + kappa**2) / 2 / (2e-7 * math.pi * (1e6 * ma) ** 2)
        beta_tor = 100 * pressure * 8e-7 * math.pi / 0.47**2
        beta_normal = beta_tor * minor * 0.47 / ma
        balance = -1.1e4 * ma * (1 + 0.3 * beta_pol)  # the P4 and P5 current that would hold the column in place
        outward = min(max(1 - float(coils[2] + coils[3]) / (2 * balance), -0.2), 0.2)
        major = 0.21 + minor + 0.05 * divertor + 0.35 * (outward + 0.1)
        temperature = 5 + 1.3 * pressure / (1.6e-19 * (density / 4.5 + 3e18))  # on axis

        # Controllers set the voltages; the solenoid's swing then drives the plasma current.
        loop = ip * impurity * 1.6e-6 * (0.4 + (250 / (temperature + 150)) ** 1.5)
        swing = -(_PLASMA_INDUCTANCE * (ip_ref - ip) / 0.004 + loop) / _MUTUAL
        hold = push * balance * ip / (1e6 * ma)
        slopes = (np.array([precharge * (t < 0), 1.4e4 * shaping * ip_ref / 1e6, hold, hold]) - coils) / 0.008
        if 0 <= t < end:
            slopes[0] = swing
        volts = np.clip(_INDUCTANCE * slopes + _RESISTANCE * coils, -2000, 2000) if alive else np.zeros(4)
        slopes = (volts - _RESISTANCE * coils) / _INDUCTANCE
        coils = coils + DT * slopes
        drive = (-_MUTUAL * float(slopes[0]) - loop) / _PLASMA_INDUCTANCE
        ip = max(ip + DT * (drive if alive and 0 <= t < end else -ip / 0.003), 0.0)

        # Fuelling and heating, against losses that a transport barrier cuts and a mode worsens.
        beams, on = beams * alive, min(ip / 1e5, 1.0)
        flow = max(0.0, density_ref / 0.04 + (density_ref - density) / 0.03) * alive
        gas += DT * 7 * flow
        tau = confinement * 0.034 * (ma / 0.7) * (1 + 0.5 * barrier) / (1 + 1.5 * mode) / math.sqrt(1 + beams / 2e6)
        power = loop * ip + 0.6 * beams * on
        density += DT * (on * (fuelling * flow + 1.5e14 * beams) - density / (0.04 * (1 + barrier) if alive else 0.004))
        energy += DT * (power * alive - energy / (max(tau, 0.002) if alive else 0.0006))
        barrier += DT * ((power + 0.4 * beams > threshold and divertor > 0.55) - barrier) / 0.008

        # Current diffuses inwards; once q0 is below 1, the core crashes periodically.
        q0 += DT * on * (min(0.45 / ma, 2.5) - q0) / 0.11
        sawtooth = (sawtooth + DT / (0.008 + 0.012 * temperature / 1000)) % 1 if q0 < 1 else 0.0
        elm_clock, elm = elm_clock + DT * (barrier > 0.7) * power / 3e4 * (1 + noise[i, 0]), elm * 0.7
        if elm_clock > 1:
            elm_clock, elm, energy, density = 0.0, 1.0, 0.96 * energy, 0.98 * density
        mode += DT * 90 * (mode + 0.02) * on * (min(beta_normal / beta_limit - 1 + 8 * mode, 0.7) - 0.6 * mode)
        mode = max(mode, 0.0) * (1.0 if alive and on > 0.5 else 0.9)
        if locks and alive and mode > 0.95:
            quench = t
        z += DT * ((height_ref - z) / 0.01 - 6 * locks * mode**2 + 0.6 * noise[i, 1]) * on

        rows.append(
            dict(
                zip(("sol", "p2", "p4", "p5", "v_sol", "v_p2", "v_p4", "v_p5"), (*coils, *volts), strict=True),
                **{"ip": ip, "density": density, "temperature": temperature, "gas": gas, "flow": flow, "power": beams},
                **{"major": major, "minor": minor, "z": z, "kappa": kappa, "delta": delta, "divertor": divertor},
                **{"beta_pol": beta_pol, "beta_tor": beta_tor, "beta_normal": beta_normal, "q0": q0},
                **{"barrier": barrier, "sawtooth": sawtooth, "elm": elm, "mode": mode},
            )
        )
        if t > max(quench + 0.05, start + 0.3):
            break
    traces = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return Discharge(time[: len(rows)], traces | {name: trace[: len(rows)] for name, trace in programme.items()})
