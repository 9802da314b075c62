"""usage: suite.py DEVICE [TEST...]

Runs rdma-core's tests, which are in the working folder's tests/, and prints each one's name and outcome.
A test that is not named gets only so long, since one that waits for what a model lacks waits for ever.
"""

import random
import signal
import sys
import time
import unittest
from collections.abc import Iterator
from types import FrameType

PATIENCE = 60


def each_test(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from each_test(test)
        else:
            yield test


def give_up(signal_number: int, frame: FrameType | None) -> None:
    raise TimeoutError


def main(device: str, names: list[str]) -> None:
    sys.path[:0] = [".", "tests"]
    sys.argv[1:] = ["--dev", device, "--gid", "0"]
    import tests

    tests.parser.parse_args()
    loader = unittest.TestLoader()
    signal.signal(signal.SIGALRM, give_up)
    for test in each_test(loader.loadTestsFromNames(names) if names else loader.loadTestsFromModule(tests)):
        random.seed(test.id())  # Many tests choose their sizes and flags at random.
        result, start = unittest.TestResult(), time.monotonic()
        signal.alarm(0 if names else PATIENCE)
        test.run(result)
        signal.alarm(0)
        outcome = "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        print(test.id(), outcome, f"{time.monotonic() - start:.1f}", flush=True)
        for _, trace in result.errors + result.failures:
            print(test.id(), trace.splitlines()[-1], file=sys.stderr, flush=True)


main(sys.argv[1], sys.argv[2:])
