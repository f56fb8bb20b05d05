"""Nuisance streams: independent events with an artefact of real logs, in which any reported source is a false one."""

import numpy as np

NUISANCE_KINDS = ("some_duplicates", "all_duplicates", "frequency_shift", "deploy", "drift", "daily_cycle", "bursts")


def generate_nuisance_stream(kind, seed, event_count=4_000, symbol_count=10):
    """Return `event_count` integer symbols with the artefact `kind`, one of `NUISANCE_KINDS`.

    `some_duplicates` writes 5% of the lines twice, and `all_duplicates` every line. `bursts` repeats each line a
    geometric number of times, with a mean from 1 to 5 that depends on its symbol. `frequency_shift` draws new
    frequencies half way, and `deploy` renames three symbols there. `drift` interpolates between two frequency vectors,
    and `daily_cycle` oscillates between them four times.
    """
    rng = np.random.default_rng(seed)
    first, second = rng.dirichlet(np.full(symbol_count, 2.0), 2)
    progress = np.arange(event_count) / event_count
    second_weight = {
        "frequency_shift": progress >= 0.5,
        "drift": progress,
        "daily_cycle": (1 + np.sin(8 * np.pi * progress)) / 2,
    }.get(kind, np.zeros(event_count))
    stream = np.where(
        rng.random(event_count) < second_weight,
        rng.choice(symbol_count, event_count, p=second),
        rng.choice(symbol_count, event_count, p=first),
    )
    match kind:
        case "some_duplicates":
            return np.repeat(stream, 1 + (rng.random(event_count) < 0.05))[:event_count]
        case "all_duplicates":
            return np.repeat(stream, 2)[:event_count]
        case "bursts":
            return np.repeat(stream, rng.geometric(1 / rng.uniform(1, 5, symbol_count)[stream]))[:event_count]
        case "deploy":
            return stream + symbol_count * ((progress >= 0.5) & (stream < 3))
        case "frequency_shift" | "drift" | "daily_cycle":
            return stream
    raise ValueError(f"kind must be one of {NUISANCE_KINDS}, not {kind!r}")
