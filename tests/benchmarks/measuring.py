"""Timing several ways to do one job, in turns, so that the machine's moods hit all alike."""

import gc
import statistics
import time


def in_turns(rounds, **ways):
    """Each way's seconds in each round, after one round that warms up.

    A way is a function that sets up and returns the work, or that returns the seconds itself.
    """
    seconds = {name: [] for name in ways}
    for number in range(rounds + 1):
        for name in list(ways)[:: 1 if number % 2 else -1]:
            gc.collect()
            work = ways[name]()
            seconds[name].append(timed(work) if callable(work) else work)
    return {name: values[1:] for name, values in seconds.items()}


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median(values):
    return statistics.median(values)


def ratio(seconds, slow, fast):
    """The median of the rounds' ratios."""
    return median([a / b for a, b in zip(seconds[slow], seconds[fast], strict=True)])


def report(work, figures):
    print(f"{work:<46} {figures}", flush=True)
