"""Write checkout.log and checkout-normal.log: ten minutes of a web shop, as `docker compose logs` prints them.

In checkout.log the payment provider times out from 09:06:00 to 09:06:50.
"""

import random
from datetime import datetime, timedelta
from pathlib import Path

DURATION_SECONDS = 600


def generate_arrivals(rng, mean_gap):
    """Yield the times of a Poisson process."""
    time = 0
    while (time := time + rng.expovariate(1 / mean_gap)) < DURATION_SECONDS - 15:
        yield time


def generate_product_request(rng):
    """Yield the delay, service and message of each line of one request."""
    product = rng.randrange(100, 999)
    yield 0, "api", f"INFO Product page requested product={product}"
    if rng.random() < 0.25:
        yield 0.004, "api", f"INFO Cache miss, loading from the catalog product={product}"
    duration = rng.lognormvariate(-3.5, 0.3)
    yield duration, "api", f"INFO Product page rendered duration_ms={duration * 1000:.0f}"


def generate_checkout(rng, is_provider_down):
    yield 0, "api", f"INFO Checkout started items={rng.randrange(1, 6)}"
    yield 0.02, "stock", f"INFO Reserved items in warehouse {rng.randrange(1, 4)}"
    yield 0.01, "payments", f"INFO Charging card amount={rng.randrange(5, 300)}"
    if is_provider_down:
        yield 3, "payments", "ERROR Payment provider timed out after 3000 ms"
    elif rng.random() < 0.06:
        yield 0.3, "payments", "INFO Card declined by the issuer"
    else:
        duration = rng.lognormvariate(-1.2, 0.25)
        yield duration, "payments", f"INFO Payment captured duration_ms={duration * 1000:.0f}"
        yield 0.01, "api", "INFO Order confirmed"
        yield rng.uniform(0.5, 1.5), "mailer", f"INFO Receipt sent to customer{rng.randrange(1000)}@example.com"
        return
    yield 0.02, "stock", "INFO Released the reservation"
    yield 0.01, "api", "WARN Checkout abandoned"


def generate_stock_sync(rng):
    yield 0, "scheduler", "INFO Supplier sync started"
    yield rng.uniform(0.4, 0.6), "scheduler", f"INFO Fetched {rng.randrange(20, 90)} price changes"
    yield rng.uniform(0.1, 0.2), "scheduler", "INFO Supplier sync finished"


def generate_lines(day, outage=(0, 0)):
    """Return the lines of one day's log. The payment provider is down between the two times of `outage`."""
    rng = random.Random(day)
    requests = [(time, generate_product_request(rng)) for time in generate_arrivals(rng, 1.6)]
    requests += [(time, generate_checkout(rng, outage[0] <= time < outage[1])) for time in generate_arrivals(rng, 3)]
    runs = [(time, steps, f" request_id={rng.getrandbits(48):012x}") for time, steps in requests]
    runs += [(time, generate_stock_sync(rng), f" run={day * 1000 + time // 15}") for time in range(2, 590, 15)]
    records = []
    for time, steps, identifier in runs:
        for delay, service, message in steps:
            time += delay * rng.uniform(1, 1.1)
            records.append((datetime(2026, 3, day, 9) + timedelta(seconds=time), service, message + identifier))
    return [
        f"{service + '-1':<12}| {time.isoformat(' ', 'milliseconds')} {message}\n"
        for time, service, message in sorted(records)
    ]


if __name__ == "__main__":
    Path(__file__).with_name("checkout-normal.log").write_text("".join(generate_lines(2)))
    Path(__file__).with_name("checkout.log").write_text("".join(generate_lines(3, outage=(360, 410))))
