"""Run every topic, or those named, and print each figure beside its target. With `speed`, run only their timings."""

import sys
import time
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from benchmarks.harness import Figure, describe_machine, get_data_directory

SPEED = "speed"


def find_topics() -> list[str]:
    """The modules that define `measure_figures`. None is imported yet, so that a broken one stops only itself."""
    directory = Path(__file__).parent
    modules = [module.name for module in iter_modules([str(directory)]) if not module.ispkg]
    sources = {name: (directory / f"{name}.py").read_text(encoding="utf-8") for name in modules}
    return [name for name, source in sources.items() if "\ndef measure_figures(" in source]


def measure_topic(topic: str, timings_only: bool) -> Iterator[Figure]:
    """A topic that fails ends with a missed figure."""
    start = time.perf_counter()
    try:
        module = import_module(f"benchmarks.{topic}")
        yield from module.measure_speed() if timings_only else module.measure_figures()
    except Exception as error:
        traceback.print_exc()
        yield Figure("the topic stopped", type(error).__name__, holds=False)
    yield Figure("the topic took", f"{time.perf_counter() - start:.0f} s")


def main(arguments: list[str]) -> int:
    """The exit status is 1 when a figure misses its target or a topic fails, and 2 for an unknown topic."""
    topics, selected = find_topics(), [word for word in arguments if word != SPEED]
    if unknown := [name for name in selected if name not in topics]:
        print(f"No topic {', '.join(unknown)}. Choose from {', '.join([*topics, SPEED])}.", file=sys.stderr)
        return 2
    print(describe_machine())
    if get_data_directory() is None:
        print("UNBRAID_DATA names no directory, so figures on real data are left out.")
    missed = 0
    for topic in selected or topics:
        print(f"\n{topic:<70} {'measured':>20}  target", flush=True)
        for figure in measure_topic(topic, SPEED in arguments):
            status = {True: "holds", False: "MISSED", None: ""}[figure.holds]
            print(f"  {figure.name:<68} {figure.measured:>20}  {figure.target:<12} {status}".rstrip(), flush=True)
            missed += figure.holds is False
    print(f"\nTargets missed: {missed}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
