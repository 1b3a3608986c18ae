"""Random numbers as pure functions of a name and an index.

There is no generator state, so any stretch of a log can be drawn alone, on any thread, and the
effects of endless ids need no table.
"""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from ctr.dataset.rows import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Draws:
    """A family of independent random streams, each known by a name.

    Each method returns one draw for every element of `index`. The same family, name and index always give the
    same draw.
    """

    family: str

    def salt(self, name: str) -> np.uint64:
        """Return the seed of the stream `name`."""
        digest = blake2b(f"{self.family}/{name}".encode(), digest_size=8).digest()
        return np.uint64(int.from_bytes(digest, "little"))

    def bits(self, name: str, index: Array) -> Array:
        """Return 64 random bits for each index, by SplitMix64."""
        bits = index.astype(np.uint64) * _GOLDEN + self.salt(name)
        bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
        return bits ^ bits >> 31

    def uniform(self, name: str, index: Array) -> Array:
        """Return uniform draws that lie strictly between 0 and 1."""
        return ((self.bits(name, index) >> 12).astype(np.int64) + 0.5) / 2**52

    def near_normal(self, name: str, index: Array) -> Array:
        """Return nearly normal draws with mean 0 and variance 1, each a scaled sum of four uniform draws."""
        parts = self.bits(name, index).view(np.int16).reshape(-1, 4)
        return (parts[:, 0] + 2.0 + parts[:, 1] + parts[:, 2] + parts[:, 3]) * (3**0.5 / 2**16)

    def rank(self, name: str, index: Array, count: int, skew: float) -> Array:
        """Return whole numbers below `count` from a power law, in which 0 is the commonest."""
        return np.minimum(power_law(self.uniform(name, index), count, skew).astype(np.int64), count - 1)

    def choice(self, name: str, index: Array, shares: tuple[float, ...]) -> Array:
        """Return positions in `shares`, each drawn with the probability that its share gives."""
        return np.searchsorted(np.cumsum(shares[:-1]), self.uniform(name, index))


def power_law(quantile: Array, count: int, skew: float) -> Array:
    """Return quantiles of the density proportional to `(1 + x) ** -skew` on [0, count], for `skew` != 1."""
    power = 1 - skew
    return (1 + quantile * ((count + 1) ** power - 1)) ** (1 / power) - 1
