"""How the time to load a config grows with its models, and how soon input past each limit is refused."""

import resource
import time

from rigfit.config import parse_config
from rigfit.errors import ConfigError
from tests.support.configs import OVERSIZED, OVERSIZED_ENVIRON, large_config

REPEATS = 5


def seconds_to_read(text: str) -> float:
    started = time.process_time()
    parse_config(text, environ=OVERSIZED_ENVIRON)
    return time.process_time() - started


def seconds_to_refuse(text: str) -> float:
    started = time.process_time()
    try:
        parse_config(text, environ=OVERSIZED_ENVIRON)
    except ConfigError:
        return time.process_time() - started
    raise SystemExit("An oversized config was accepted.")


def main() -> None:
    print(f"first load, with the reader's imports: {seconds_to_read('') * 1000:.0f} ms")
    loads = {count: min(seconds_to_read(large_config(count)) for _ in range(REPEATS)) for count in (50, 100, 500)}
    for count, seconds in loads.items():
        print(f"{count} models: {seconds * 1000:.0f} ms")
    print(f"10 times the models cost {loads[500] / loads[50]:.1f} times as much")
    for name, build in OVERSIZED.items():
        print(f"refused {name}: {seconds_to_refuse(build()) * 1000:.0f} ms")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
