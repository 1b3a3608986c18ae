"""Tail probabilities for significance tests, without the cost of importing scipy."""

import math


def binomial_tail(successes: int, trials: int, chance: float) -> float:
    """Return Chernoff's upper bound on the probability of at least `successes` in `trials`.

    Each trial succeeds with probability `chance`. The bound is exact if all of them succeed.

    >>> round(binomial_tail(10, 10, 0.5) * 1024, 6)
    1.0
    """
    if successes <= trials * chance:
        return 1.0
    failures = trials - successes
    exponent = successes * math.log(successes / (trials * chance))
    if failures:
        exponent += failures * math.log(failures / (trials * (1 - chance)))
    return math.exp(-exponent)
