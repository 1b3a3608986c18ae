"""The "ads" shape: a readable log of who saw which ad where."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr.dataset.rows import Array
from ctr.simulate.draws import Draws

_FIRST_SECOND = 1_736_121_600  # Monday 2025-01-06, 00:00 UTC
_DAY = 86_400
_USERS, _ADS, _CAMPAIGNS, _SITES = 1_000_000, 5_000, 60, 400
_DEVICES = ("phone", "desktop", "tablet", "tv")
_COUNTRIES = ("US", "IN", "BR", "GB", "DE", "JP", "FR", "MX", "CA", "ES", "IT", "KR", "AU", "NL", "SE")
_TOPICS = ("sport", "news", "games", "travel", "food", "music", "tech", "cars", "home", "pets")
_FACTORS = 2


def seconds(dice: Draws, row: Array, rows_per_day: int) -> Array:
    """When each row was shown, in whole epoch seconds that never go back."""
    return _FIRST_SECOND + ((row + dice.uniform("time", row)) * (_DAY / rows_per_day)).astype(np.int64)


def timestamps(second: Array) -> pa.Array:
    spaced = pa.array(second, pa.timestamp("s")).cast(pa.string())
    return pc.binary_join_element_wise(pc.binary_replace_slice(spaced, 10, 11, "T"), "Z", "")


def draw(
    world: Draws, dice: Draws, row: Array, turns: Array, second: Array
) -> tuple[dict[str, pa.Array], Array]:
    """The feature columns of these rows, and their logits before the intercept."""
    seen = _impressions(world, dice, row, turns)
    effects = _TrueEffects(world, turns)
    logit = _categories(effects, seen) + _interactions(effects, seen) + _numbers(effects, seen)
    logit += 0.25 * np.sin(2 * np.pi * (second // 3600 % 24 / 24 + effects.phase("hour")))
    columns = {
        "id": pa.array(row),
        "timestamp": timestamps(second),
        "user_id": _numbered("u", seen["user"]),
        "ad_id": _numbered("ad", seen["ad"]),
        "campaign": _numbered("c", seen["campaign"]),
        "site": _numbered("site", seen["site"]),
        "device": _named(_DEVICES, seen["device"]),
        "country": _named(_COUNTRIES, seen["country"], missing=seen["country"] == len(_COUNTRIES)),
        "position": pa.array(seen["position"]),
        "price": pa.array(seen["price"]),
        "age": pa.array(seen["age"], mask=seen["age"] == 0),
        "scroll_depth": pa.array(seen["scroll_depth"]),
        "interests": _named(_topic_lists(), seen["interests"], missing=seen["interests"] == 0),
    }
    return columns, logit


def _impressions(world: Draws, dice: Draws, row: Array, turns: Array) -> dict[str, Array]:
    """Rows as numbers. What belongs to a user or an ad comes from the world, so it is alike in all logs."""

    def renewed(name: str, count: int, skew: float) -> Array:
        # Each rank passes to a new id once a turn, at a moment of its own.
        rank = dice.rank(name, row, count, skew)
        return rank + count * (turns + world.uniform(f"{name} renewal", rank)).astype(np.int64)

    user, ad = renewed("user", _USERS, 1.05), renewed("ad", _ADS, 1.1)
    picks = [world.rank(f"interest {pick}", user, len(_TOPICS), 0.5) for pick in range(3)]
    picked = world.choice("interests", user, (0.1, 0.45, 0.3, 0.15))
    country = world.rank("country", user, len(_COUNTRIES), 1.2)
    age = (18 + 55 * world.uniform("age", user) ** 1.5).astype(np.int64)
    return {
        "user": user,
        "ad": ad,
        "campaign": world.rank("campaign", ad, _CAMPAIGNS, 0.7),
        "site": dice.rank("site", row, _SITES, 1.3),
        "device": dice.choice("device", row, (0.55, 0.3, 0.1, 0.05)),
        "country": np.where(dice.uniform("no country", row) < 0.03, len(_COUNTRIES), country),
        "position": 1 + dice.rank("position", row, 8, 1.1),
        "price": np.round(np.exp(3 + 0.6 * world.bell("price", ad) + 0.6 * dice.bell("price", row)), 1),
        "age": np.where(dice.uniform("no age", row) < 0.12, 0, age),
        "scroll_depth": np.round(dice.uniform("scroll", row), 2),
        "interests": np.bitwise_or.reduce([(picked > at) << topic for at, topic in enumerate(picks)]),
    }


class _TrueEffects:
    """The world's true effects, as they stand at each row."""

    def __init__(self, world: Draws, turns: Array) -> None:
        self.world, self.turns = world, turns
        self.era = turns.astype(np.int64)
        # Squares that sum to 1 keep the variance of an effect while it fades into the next era's.
        angle = np.pi / 2 * (turns - self.era)
        self.fading, self.rising = np.cos(angle), np.sin(angle)

    def of(self, name: str, value: Array) -> Array:
        """An effect of variance 1 for each value."""
        index = value + (self.era << 44)
        effect = self.fading * self.world.bell(f"{name} effect", index)
        if self.turns.any():
            effect += self.rising * self.world.bell(f"{name} effect", index + (1 << 44))
        return effect

    def phase(self, name: str) -> Array:
        """Where a wave stands, in periods. Waves move at unrelated speeds, so no pattern comes back."""
        offset, speed = self.world.uniform(f"{name} phase", np.arange(2))
        return offset + (0.2 + 0.2 * speed) * self.turns

    def bands(self, name: str, value: Array, period: float) -> Array:
        """Stripes of +1 and -1 along a number."""
        return np.where((value / period + self.phase(name)) % 1 < 0.5, 1.0, -1.0)


def _categories(effects: _TrueEffects, seen: dict[str, Array]) -> Array:
    spreads = {"user": 0.3, "ad": 0.35, "campaign": 0.3, "site": 0.35, "device": 0.2, "country": 0.2}
    logit = -0.4 * np.log(seen["position"])
    for name, spread in spreads.items():
        logit += spread * effects.of(name, seen[name])
    return logit


def _interactions(effects: _TrueEffects, seen: dict[str, Array]) -> Array:
    """Low-rank pairs, a match of interests with the campaign's topic, and one three-way effect."""
    topic = effects.world.rank("topic", seen["campaign"], len(_TOPICS), 0.5)
    logit = 0.7 * (seen["interests"] >> topic & 1)
    for left, right in (("campaign", "site"), ("campaign", "country"), ("device", "site")):
        for factor in range(_FACTORS):
            name = f"{left} x {right} {factor}"
            logit += 0.25 * effects.of(f"{name} left", seen[left]) * effects.of(f"{name} right", seen[right])
    three = [
        np.sign(effects.of(f"three-way {name}", seen[name])) for name in ("device", "position", "country")
    ]
    return logit + 0.3 * np.prod(three, axis=0)


def _numbers(effects: _TrueEffects, seen: dict[str, Array]) -> Array:
    """A wave and two chequerboards: work for trees, whose edges drift away from the splits they learned."""
    price, depth, age = np.log(seen["price"]), seen["scroll_depth"], seen["age"]
    wave = np.sin(2 * np.pi * (price / 3 + effects.phase("price")))
    by_depth = effects.bands("price by depth", price, 3) * effects.bands("depth by price", depth, 1)
    by_age = effects.bands("age by depth", age, 50) * effects.bands("depth by age", depth, 0.8)
    return 0.3 * wave + 0.5 * by_depth + np.where(age == 0, -0.2, 0.35 * by_age)


def _numbered(prefix: str, number: Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(number).cast(pa.string()), "")


def _named(names: Sequence[str], position: Array, missing: Array | None = None) -> pa.Array:
    return pa.array(names).take(pa.array(position, mask=missing))


@cache
def _topic_lists() -> list[str]:
    """The text of every set of topics, by its bit mask."""
    masks = range(1 << len(_TOPICS))
    return ["|".join(topic for at, topic in enumerate(_TOPICS) if mask >> at & 1) for mask in masks]
