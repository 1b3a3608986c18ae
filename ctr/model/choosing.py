"""Chooses among scored candidates, with or without exploration, and gives the exact chance of each choice."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Number
from typing import Any

import numpy as np

from ctr._core.jit import inline, kernel
from ctr.dataset.rows import Array
from ctr.errors import SettingError
from ctr.readers.rows.candidates import candidate_values

# The least and the most of each way to explore. Below this temperature, exploring is the same as not.
_EXPLORATIONS = {"epsilon": (0.0, 1.0), "temperature": (1e-6, 1e6)}
_LEAST_SCORE = 1e-300  # stands for a score of 0, whose logarithm is not finite


@dataclass(frozen=True)
class Choice:
    """The result of `Model.choose`.

    Attributes:
        probabilities: The probability of each candidate, in the order given.
        order: The positions of the chosen candidates, counted from 0, with the first choice first.
        propensities: For each of `order`, the chance that it had of being chosen for its place, given the
            choices before it. Their product is the chance of the whole list.
        model_version: The `Model.version` that gave the probabilities.
    """

    probabilities: Array
    order: Array
    propensities: Array
    model_version: str


@dataclass(frozen=True)
class ChoiceRule:
    """How to choose. Make one with `of`, which checks what a caller gave. `Model.choose` has the meanings."""

    value: str | None = None
    top: int | None = None
    epsilon: float = 0.0
    temperature: float = 0.0
    seed: str | None = None

    @staticmethod
    def of(value: Any = None, top: Any = None, explore: Any = None, seed: Any = None) -> "ChoiceRule":
        """Return the rule for these options, or raise `SettingError`. Numbers may be JSON's, kept as text."""
        if value is not None and (type(value) is not str or not value.strip()):
            raise SettingError(f"value must be the name of a field of the candidates, not {value!r:.80}")
        if top is not None and not (_is_within(top, 1, 1e18) and float(top).is_integer()):
            raise SettingError(f"top must be a whole number from 1 up, not {top!r:.80}")
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, str | Integral)):
            raise SettingError(
                f"seed must be a whole number or text, such as the request's id, not {seed!r:.80}"
            )
        return ChoiceRule(
            value,
            None if top is None else int(float(top)),
            seed=None if seed is None else str(seed),
            **_checked_exploration(explore),
        )

    def choose(
        self, probabilities: Array, context: Mapping[str, Any], candidates: Sequence[Any], version: str
    ) -> Choice:
        """Choose among a request's `candidates`, given `probabilities` from a model of this `version`."""
        count = len(probabilities)
        scores = probabilities
        if self.value and count:
            scores = scores * candidate_values(context, candidates, self.value)
        top = min(self.top or count, count)
        if self.temperature:
            order, chances = _by_temperature(scores, top, self.temperature, self._random_words(count))
        else:
            order = _best_first(scores, scores.argsort(), top)
            chances = _by_epsilon(order, top, self.epsilon, self._random_words(top if self.epsilon else 0))
        return Choice(probabilities, order[:top], chances, version)

    def _random_words(self, count: int) -> Array:
        """Return random 32-bit words.

        Making one of NumPy's generators would take longer than all the rest of a choice, and the workers of
        a server would inherit a shared one in the same state.
        """
        if self.seed is None:
            random_bytes = os.urandom(4 * count)
        else:
            random_bytes = hashlib.shake_128(self.seed.encode(errors="surrogatepass")).digest(4 * count)
        return np.frombuffer(random_bytes, np.uint32)


def _is_within(number: Any, low: float, high: float) -> bool:
    is_real = isinstance(number, Number) and not isinstance(number, bool | complex)
    return is_real and low <= float(str(number)) <= high


def _checked_exploration(explore: Any) -> dict[str, float]:
    if explore is None:
        return {}
    if not (isinstance(explore, Mapping) and len(explore) == 1 and explore.keys() <= _EXPLORATIONS.keys()):
        raise SettingError(
            f'explore must be like {{"epsilon": 0.05}} or {{"temperature": 0.1}}, not {explore!r:.80}'
        )
    ((name, amount),) = explore.items()
    low, high = _EXPLORATIONS[name]
    if not _is_within(amount, low, high):
        raise SettingError(f"{name} must be a number from {low:g} to {high:g}, not {amount!r:.80}")
    return {name: float(amount)}


@inline
def _uniform(word: int) -> float:
    """Turn a random word into a draw strictly between 0 and 1."""
    return (word + 0.5) / 2.0**32


@kernel
def _best_first(scores: Array, ascending: Array, top: int) -> Array:
    """Reverse an `ascending` order of the scores, and put the earlier of equal ones first, among the `top`.

    NumPy's quickest sort is several times as quick as its stable one, but may leave ties in any order.
    """
    order = ascending[::-1].copy()
    start = 0
    while start < top:
        end = start + 1
        while end < len(order) and scores[order[end]] == scores[order[start]]:
            end += 1
        if end > start + 1:
            order[start:end].sort()
        start = end
    return order


@kernel
def _by_epsilon(order: Array, top: int, epsilon: float, words: Array) -> Array:
    """Fill each place with the best candidate left or, with chance `epsilon`, with any of them.

    This changes `order`, which has the best first, and returns the chances. With no `words`, none is drawn.
    """
    chances = np.ones(top)
    for place in range(len(words)):
        left = len(order) - place
        draw = _uniform(words[place])
        drawn = place + (int(draw / epsilon * left) if draw < epsilon else 0)
        chances[place] = epsilon / left if drawn > place else 1 - epsilon * (left - 1) / left
        chosen = order[drawn]
        for behind in range(drawn, place, -1):
            order[behind] = order[behind - 1]
        order[place] = chosen
    return chances


@kernel
def _by_temperature(scores: Array, top: int, temperature: float, words: Array) -> tuple[Array, Array]:
    """Fill each place from the candidates left, with chances in proportion to score ** (1 / temperature).

    Sorting the log weights after adding Gumbel noise makes all of these draws at once.
    """
    log_weights = np.empty(len(scores))
    keys = np.empty(len(scores))
    for index in range(len(scores)):
        log_weights[index] = math.log(max(scores[index], _LEAST_SCORE)) / temperature
        keys[index] = math.log(-math.log(_uniform(words[index]))) - log_weights[index]
    order = np.argsort(keys, kind="mergesort")
    chances = np.empty(len(scores))
    log_weight_left = -math.inf
    for place in range(len(scores) - 1, -1, -1):
        log_weight_left = np.logaddexp(log_weight_left, log_weights[order[place]])
        chances[place] = math.exp(log_weights[order[place]] - log_weight_left)
    return order, chances[:top]
