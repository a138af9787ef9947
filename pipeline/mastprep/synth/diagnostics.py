"""What each diagnostic records of a discharge, with its noise and its usual gaps."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mastprep.synth.fields import Shape, coil_currents, solve
from mastprep.synth.plasma import Discharge
from tokacore.prepare import Floats

Signals = dict[str, Floats]  # by <group>-<array>, time last
Clock = Callable[[float], Floats]  # the time axis at some dt
RADII = np.linspace(0.3, 1.49, 120)  # of Thomson scattering


def clock(discharge: Discharge, dt: float) -> Floats:
    """Every axis of a shot starts at the same time."""
    return np.arange(discharge.time[0], discharge.time[-1] + 1e-7, dt)


def measure(discharge: Discharge, rng: np.random.Generator) -> Signals:
    times = partial(clock, discharge)
    psi, axis, sensors = solve(discharge, times(0.005), times(0.0002))
    names = ["flux_loop_flux", *(f"b_field_pol_probe_{probe}_field" for probe in ("ccbv", "obr", "obv"))]
    magnetics = zip(names, np.split(sensors, [15, 55, 73]), (2e-3, 1e-3, 5e-4, 3e-4), strict=True)
    return {
        **{f"magnetics-{name}": _digitised(rng, values, noise) for name, values, noise in magnetics},
        **_plant(discharge, rng),
        **_equilibrium(discharge, rng, times(0.005), psi, axis.real, axis.imag),
        **_thomson(discharge, rng, times(0.005)),
        **_fast(discharge, rng, times),
    }


def _digitised(rng: np.random.Generator, values: Floats, noise: float) -> Floats:
    """Add noise and round to a power of two below it, as a digitiser would. It also lets the arrays compress."""
    step = 2.0 ** np.floor(np.log2(noise / 2))
    return np.asarray(np.rint((values + noise * rng.standard_normal(values.shape, np.float32)) / step) * step)


def _late(values: Floats, time: Floats, end: float = np.inf) -> Floats:
    """These digitisers start just before the plasma, and some stop early."""
    return np.where((time < -0.01) | (time > end), np.nan, values)


def _plant(d: Discharge, rng: np.random.Generator) -> Signals:
    currents = coil_currents(d, d.time)
    return {
        "pf_active-coil_current": _digitised(rng, currents[:10], 20),
        "pf_active-solenoid_current": _digitised(rng, currents[10], 30),
        "pf_active-coil_voltage": _digitised(rng, np.array([d[f"v_{coil}"] for coil in ("sol", "p2", "p4", "p5")]), 5),
        "summary-ip": _digitised(rng, d["ip"], 2e3),
        "summary-power_nbi": _digitised(rng, d["power"], 2e3),
        "pulse_schedule-i_plasma": d["ip_ref"],
        "pulse_schedule-n_e_line": d["density_ref"],
        "gas_injection-total_injected": d["gas"],
        "interferometer-n_e_line": _late(_digitised(rng, d["density"], 8e17), d.time),
    }


def _equilibrium(d: Discharge, rng: np.random.Generator, time: Floats, psi: Floats, r: Floats, z: Floats) -> Signals:
    shape = Shape.of(d, time)
    ip, q0, divertor, beta_pol = d.at(time, "ip", "q0", "divertor", "beta_pol")
    vacuum = -rng.uniform(0.38, 0.43) / r
    counts = rng.integers(139, 156, len(time))  # a boundary has a varying number of points
    share = np.arange(counts.max())[:, None] / (counts - 1)
    boundary = np.where(share <= 1, shape.boundary(2 * np.pi * share), complex(np.nan, np.nan))
    corners = shape.boundary(np.array([[-np.pi / 2], [np.pi / 2]])) + np.array([[-0.06 - 0.08j], [-0.06 + 0.08j]])
    scalars = {
        "elongation": shape.kappa,
        "elongation_axis": 1 + (shape.kappa - 1) * (0.45 + 0.1 * q0),
        "triangularity_upper": shape.delta + 0.3 * shape.z,
        "triangularity_lower": shape.delta - 0.3 * shape.z,
        "minor_radius": shape.minor,
        "magnetic_axis_r": r,
        "magnetic_axis_z": z,
        "q95": 6.5e6 * shape.minor**2 * -vacuum * (1 + shape.kappa**2) / (shape.major * np.maximum(ip, 2e5)),
        **{name: d.at(time, name)[0] for name in ("beta_tor", "beta_pol", "beta_normal")},
        "bvac_rmag": vacuum,
        "bphi_rmag": vacuum * (1 + 0.3 * ip / 1e6 * (1 - beta_pol)),
    }
    fitted = {name: values * rng.normal(1, 0.005, len(time)) for name, values in scalars.items()}
    fitted |= {"lcfs_r": boundary.real, "lcfs_z": boundary.imag}
    for name, values in (("x_point_r", corners.real), ("x_point_z", corners.imag)):
        fitted[name] = np.where(divertor > 0.4, values, -9.99)
    converged = (ip > 1e5) & (rng.random(len(time)) > 0.03)
    rating = np.where(time > -0.02, converged, np.nan)
    arrays = {name: np.where(converged, values, np.nan) for name, values in fitted.items()}
    arrays |= {"ip_rating": rating, "psi": np.where(np.isnan(rating), np.nan, _digitised(rng, psi, 5e-5))}
    return {f"equilibrium-{name}": values for name, values in arrays.items()}


def _profiles(d: Discharge, time: Floats, radius: Floats) -> tuple[Floats, Floats]:
    """Electron temperature and density at normalised radii (..., T)."""
    temperature, line, barrier, sawtooth = d.at(time, "temperature", "density", "barrier", "sawtooth")
    dome, pedestal = np.maximum(1 - radius**2, 0), np.clip((1 - radius) / 0.06, 0, 1) * barrier
    core = 0.3 * (sawtooth - 0.5) * (sawtooth > 0) * (1 - (radius / 0.35) ** 2) * np.exp(-((radius / 0.4) ** 2))
    return temperature * (dome**1.5 * (1 + core) + 0.12 * pedestal), line / 3.5 * (dome**0.6 + 0.25 * pedestal)


def _thomson(d: Discharge, rng: np.random.Generator, time: Floats) -> Signals:
    radius = Shape.of(d, time).radius(RADII + 0j)
    seen = (radius < 1) & (d.at(time, "ip")[0] > 5e4) & (rng.random(radius.shape) > 0.04)
    seen &= rng.random((len(RADII), 1)) > 0.03
    return {
        f"thomson_scattering-{name}": np.where(seen, values * rng.normal(1, 0.05, values.shape), np.nan)
        for name, values in zip(("t_e", "n_e"), _profiles(d, time, radius), strict=True)
    }


def _fast(d: Discharge, rng: np.random.Generator, times: Clock) -> Signals:
    """Radiation and fluctuations. A mode rotates with the beams' torque, and slows as it grows."""
    phase = 2 * np.pi * np.cumsum((4e3 + 3e-3 * d["power"]) * np.maximum(1 - d["mode"], 0) * np.gradient(d.time))
    time, stop = times(2e-5), d.time[-1] - rng.uniform(0, 0.03)
    mode, elm, flow, barrier, density = d.at(time, "mode", "elm", "flow", "barrier", "density")
    turn, signals = np.interp(time, d.time, phase), {}

    shape, path = Shape.of(d, d.time), np.linspace(0.2, 1.5, 16)
    for camera, side in (("lower", -1), ("upper", 1)):
        chords = path + 1j * side * np.linspace(0, 0.75, 18)[:, None] * (2.1 - path)  # fans from the outer midplane
        t_e, n_e = _profiles(d, d.time, shape.radius(chords))
        bright = 0.16 * ((n_e / 4e19) ** 2 * np.sqrt(t_e / 1e3) * np.exp(-200 / (t_e + 1))).mean(axis=1)
        volts = np.array([np.interp(time, d.time, chord) for chord in bright]) * (1 + 0.1 * side * mode * np.sin(turn))
        signals[f"soft_x_rays-horizontal_cam_{camera}"] = _late(_digitised(rng, volts, 6e-4), time, stop)

    recycling = (density / 4e20 + flow / 1.5e22) * (1 - 0.6 * barrier) + elm * density / 8e19
    dalpha = np.minimum(_digitised(rng, np.outer([0.7, 1.6, 0.9], recycling), 0.01), 5.0)
    signals["spectrometer_visible-filter_spectrometer_dalpha_voltage"] = _late(dalpha, time)

    around = np.linspace(0, 2 * np.pi, 12, endpoint=False)[:, None]
    pickup = np.interp(time, d.time, np.gradient(d["p5"], d.time)) / 4e5
    saddle = 2 * mode * np.cos(turn - around) - pickup * (1 + 0.3 * np.cos(around))
    signals["magnetics-b_field_tor_probe_saddle_voltage"] = _digitised(rng, saddle, 0.02)

    time = times(2e-6)
    mode, elm, ip = d.at(time, "mode", "elm", "ip")
    wave = 2 * mode * np.cos(np.interp(time, d.time, phase) - around[:3])
    wave += (ip / 3e7 + 0.5 * elm) * rng.standard_normal(wave.shape, np.float32)
    for name, gain in (("pol_probe_omv_voltage", 1.0), ("tor_probe_cc_field", 1.5e-4)):
        signals[f"magnetics-b_field_{name}"] = _late(_digitised(rng, gain * wave, gain * 0.01), time, stop)
    return signals
