"""Write shop.log: four independent services of a web shop, which share one logger that names none of them.

Run it to make the file again. The same seed gives the same lines.
"""

import random
from datetime import datetime, timedelta
from pathlib import Path

START = datetime(2026, 3, 17, 9, 0)
SECONDS = 1200

# Each step of a service: its line, the typical seconds until the next line, and the odds of each next step.
SERVICES = {
    "checkout": {
        "cart": ("INFO  Loaded cart {job} with {few} items", 0.4, {"reserve": 9, "coupon": 3}),
        "coupon": ("INFO  Applied coupon worth {price} EUR", 0.3, {"reserve": 1}),
        "reserve": ("INFO  Reserving stock for order {job}", 0.5, {"charge": 9, "sold out": 1}),
        "sold out": ("WARN  Item {id} is sold out, order {job} cancelled", 3.0, {"cart": 1}),
        "charge": ("INFO  Charging {price} EUR to card ending {id}", 1.1, {"paid": 6, "declined": 1}),
        "declined": ("WARN  Card declined by issuer with code {few}", 1.5, {"charge": 2, "cart": 1}),
        "paid": ("INFO  Payment accepted in {many} ms", 0.3, {"confirm": 1}),
        "confirm": ("INFO  Order {job} confirmed", 3.0, {"cart": 1}),
    },
    "mailer": {
        "take": ("INFO  Dequeued message {job}, {few} waiting", 0.5, {"render": 1}),
        "render": ("DEBUG Rendered newsletter body ({many} bytes)", 0.6, {"connect": 1}),
        "connect": ("INFO  Connecting to relay {address}:587", 1.0, {"sent": 5, "timeout": 1}),
        "timeout": ("ERROR Timed out after {many} ms, will retry", 2.5, {"connect": 1}),
        "sent": ("INFO  Delivered message {job} with status 250", 3.5, {"take": 1}),
    },
    "thumbnails": {
        "fetch": ("INFO  Fetching /uploads/{job}.jpg", 0.9, {"decode": 12, "corrupt": 1}),
        "corrupt": ("ERROR Truncated file, skipping after {many} bytes", 2.0, {"fetch": 1}),
        "decode": ("DEBUG Decoded {many} rows of pixels", 0.6, {"resize": 1}),
        "resize": ("DEBUG Resized to width {many}", 0.5, {"resize": 1, "store": 1}),
        "store": ("INFO  Stored object {hash} in bucket", 0.4, {"purge": 1}),
        "purge": ("INFO  Purged {few} cache keys", 4.0, {"fetch": 1}),
    },
    "replica": {
        "poll": ("DEBUG Polling primary at {address}", 0.8, {"idle": 2, "batch": 3}),
        "idle": ("DEBUG Nothing new since offset {job}", 4.0, {"poll": 1}),
        "batch": ("INFO  Received batch of {many} changes", 1.2, {"commit": 7, "lag": 1}),
        "lag": ("WARN  Running {few} seconds behind", 1.0, {"commit": 1}),
        "commit": ("INFO  Committed up to offset {job}", 3.0, {"poll": 1}),
    },
}


def generate_service_lines(steps, rng):
    """One service's lines with their times. Each return to its first step begins a new job."""
    first = step = next(iter(steps))
    job, clock = rng.randrange(10_000, 90_000), rng.uniform(0, 2)
    while clock < SECONDS:
        line, pause, probabilities = steps[step]
        job += step == first
        values = {
            "job": job,
            "id": rng.randrange(1000, 10_000),
            "few": rng.randrange(2, 10),
            "many": rng.randrange(120, 4000),
            "price": f"{rng.uniform(5, 200):.2f}",
            "address": f"192.0.2.{rng.randrange(10, 14)}",
            "hash": f"{rng.getrandbits(64):016x}",
        }
        yield clock, line.format(**values)
        clock += pause * rng.lognormvariate(0, 0.6)
        [step] = rng.choices(list(probabilities), list(probabilities.values()))


def generate_log(seed=0):
    """Each line of the merged log, with the service that wrote it."""
    rng = random.Random(seed)
    merged = sorted((*entry, name) for name, steps in SERVICES.items() for entry in generate_service_lines(steps, rng))
    return [
        (f"{(START + timedelta(seconds=clock)).isoformat(' ', 'milliseconds')} {line}", name)
        for clock, line, name in merged
    ]


if __name__ == "__main__":
    Path(__file__).with_name("shop.log").write_text("".join(f"{line}\n" for line, _ in generate_log()))
