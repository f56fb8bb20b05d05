"""Write orders.log, a normal day of an order service, and orders-today.log, a shorter one with four faults."""

import random
from datetime import datetime, timedelta
from pathlib import Path

FAULTS = {
    40: lambda steps: [step for step in steps if not step.startswith("INFO Payment of")],
    90: lambda steps: steps[:3],
    130: lambda steps: [*steps[:2], "ERROR Connection to the warehouse was lost", *steps[2:]],
    170: lambda steps: [*steps[:-2], "INFO Packed item 12", *steps[-2:]],
}


def order(rng):
    items = [rng.randrange(10, 99) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    retries = ["WARN Card was declined, asking again"] * (rng.random() < 0.1)
    return [
        "INFO Received a new basket",
        *(f"INFO Reserved item {item}" for item in items),
        *retries,
        f"INFO Payment of {rng.randrange(5, 300)} EUR taken",
        *(f"INFO Packed item {item}" for item in items),
        "INFO Label printed",
        "INFO Handed to the carrier",
    ]


def write(name, day, orders, faults):
    rng, lines = random.Random(day), []
    for number in range(orders):
        time = datetime(2026, 3, day, 8) + timedelta(seconds=5 * number + rng.random())
        for step in faults.get(number, list)(order(rng)):
            time += timedelta(seconds=rng.uniform(0.1, 4))
            lines.append(f"{time.isoformat(' ', 'milliseconds')} {step} order={1000 * day + number}\n")
    Path(__file__).with_name(name).write_text("".join(sorted(lines)))


if __name__ == "__main__":
    write("orders.log", 2, 400, {})
    write("orders-today.log", 3, 200, FAULTS)
