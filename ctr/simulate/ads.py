"""The "ads" shape: a readable log of who saw which ad where.

`ctr.simulate.log` has the legend for `world`, `row_draws`, `row` and `turns`.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr.dataset.rows import Array
from ctr.simulate.draws import Draws

_FIRST_SECOND = 1_736_121_600  # Monday 2025-01-06, 00:00 UTC
_DAY = 86_400
_USERS = 1_000_000
_ADS = 5_000
_CAMPAIGNS = 60
_SITES = 400
_DEVICES = ("phone", "desktop", "tablet", "tv")
_HASTE = (1.7, 0.6, 0.4, 0.2)  # of each device: the larger, the sooner its conversions come
_COUNTRIES = ("US", "IN", "BR", "GB", "DE", "JP", "FR", "MX", "CA", "ES", "IT", "KR", "AU", "NL", "SE")
_TOPICS = ("sport", "news", "games", "travel", "food", "music", "tech", "cars", "home", "pets")
_FACTORS = 2  # the rank of each interaction between two columns


def seconds(row_draws: Draws, row: Array, rows_per_day: int) -> Array:
    """Return the time at which each row was shown, in whole epoch seconds that never decrease."""
    return _FIRST_SECOND + ((row + row_draws.uniform("time", row)) * (_DAY / rows_per_day)).astype(np.int64)


def timestamps(second: Array, missing: Array | None = None) -> pa.Array:
    """Return epoch seconds as ISO 8601 text, such as 2025-01-06T00:00:00Z, or null where `missing`."""
    spaced = pa.array(second, pa.timestamp("s"), mask=missing).cast(pa.string())
    return pc.binary_join_element_wise(pc.binary_replace_slice(spaced, 10, 11, "T"), "Z", "")


def draw(
    world: Draws, row_draws: Draws, row: Array, turns: Array, second: Array, ad: Array | None = None
) -> tuple[dict[str, pa.Array], Array]:
    """Return the feature columns of these rows, and their true logits without the intercept.

    If each row's `ad` is given, it is shown at its usual price.
    """
    shown = _impressions(world, row_draws, row, turns, ad)
    effects = _TrueEffects(world, turns)
    logit = _category_logits(effects, shown)
    logit += _interaction_logits(effects, shown)
    logit += _number_logits(effects, shown)
    logit += 0.25 * np.sin(2 * np.pi * (second // 3600 % 24 / 24 + effects.phase("hour")))
    columns = {
        "id": pa.array(row),
        "timestamp": timestamps(second),
        "user_id": _numbered("u", shown["user"]),
        "ad_id": _numbered("ad", shown["ad"]),
        "campaign": _numbered("c", shown["campaign"]),
        "site": _numbered("site", shown["site"]),
        "device": _named(_DEVICES, shown["device"]),
        "country": _named(_COUNTRIES, shown["country"], missing=shown["country"] == len(_COUNTRIES)),
        "position": pa.array(shown["position"]),
        "price": pa.array(shown["price"]),
        "age": pa.array(shown["age"], mask=shown["age"] == 0),
        "scroll_depth": pa.array(shown["scroll_depth"]),
        "interests": _named(_topic_lists(), shown["interests"], missing=shown["interests"] == 0),
    }
    return columns, logit


def draw_conversions(
    world: Draws, row_draws: Draws, row: Array, turns: Array, mean_delay: float, longest_delay: float
) -> tuple[Array, Array]:
    """Return the true logit, without the intercept, that a click on each row converts, and the delay if so.

    Conversions follow the same columns as clicks do, with effects of their own. A delay is the longest one
    times a power of a uniform draw.
    """
    shown = _impressions(world, row_draws, row, turns)
    effects = _TrueEffects(Draws(f"{world.family} conversions"), turns)
    logit = _category_logits(effects, shown) + _interaction_logits(effects, shown)
    power = (longest_delay / mean_delay - 1) * np.array(_HASTE)[shown["device"]]
    delay = longest_delay * row_draws.uniform("conversion delay", row) ** power
    return logit + _number_logits(effects, shown), delay.astype(np.int64)


def _impressions(
    world: Draws, row_draws: Draws, row: Array, turns: Array, ad: Array | None = None
) -> dict[str, Array]:
    """Return each feature of the rows as an array of numbers.

    The attributes of a user or an ad are drawn from `world`, so they are the same for every seed.
    """

    def renewed(name: str, count: int, skew: float) -> Array:
        # Under drift, each popularity rank passes to a new id once a turn, each at a different moment.
        rank = row_draws.rank(name, row, count, skew)
        return rank + count * (turns + world.uniform(f"{name} renewal", rank)).astype(np.int64)

    user = renewed("user", _USERS, 1.05)
    markup = 0.6 * row_draws.near_normal("price", row) if ad is None else 0.0
    ad = renewed("ad", _ADS, 1.1) if ad is None else ad
    # A user's interests are the first zero to three of these topics, kept as a bit mask.
    topics = [world.rank(f"interest {pick}", user, len(_TOPICS), 0.5) for pick in range(3)]
    topic_count = world.choice("interests", user, (0.1, 0.45, 0.3, 0.15))
    interests = np.bitwise_or.reduce([(topic_count > pick) << topic for pick, topic in enumerate(topics)])
    log_price = 3 + 0.6 * world.near_normal("price", ad) + markup
    country = world.rank("country", user, len(_COUNTRIES), 1.2)
    age = (18 + 55 * world.uniform("age", user) ** 1.5).astype(np.int64)
    return {
        "user": user,
        "ad": ad,
        "campaign": world.rank("campaign", ad, _CAMPAIGNS, 0.7),
        "site": row_draws.rank("site", row, _SITES, 1.3),
        "device": row_draws.choice("device", row, (0.55, 0.3, 0.1, 0.05)),
        "country": np.where(row_draws.uniform("no country", row) < 0.03, len(_COUNTRIES), country),
        "position": 1 + row_draws.rank("position", row, 8, 1.1),
        "price": np.round(np.exp(log_price), 1),
        "age": np.where(row_draws.uniform("no age", row) < 0.12, 0, age),
        "scroll_depth": np.round(row_draws.uniform("scroll", row), 2),
        "interests": interests,
    }


class _TrueEffects:
    """The true effects on the logit, as they stand at each row.

    Each whole turn of drift is an *era* with independent effects, which fade into those of the next era.
    """

    def __init__(self, world: Draws, turns: Array) -> None:
        self.world = world
        self.turns = turns
        self.era = turns.astype(np.int64)
        # The squares of the two weights sum to 1, which keeps an effect's variance constant as it fades.
        angle = np.pi / 2 * (turns - self.era)
        self.fading, self.rising = np.cos(angle), np.sin(angle)

    def of(self, name: str, value: Array) -> Array:
        """Return the effect of each row's `value` in the column `name`. Effects have variance 1."""
        index = value + (self.era << 44)
        effect = self.fading * self.world.near_normal(f"{name} effect", index)
        if self.turns.any():
            effect += self.rising * self.world.near_normal(f"{name} effect", index + (1 << 44))
        return effect

    def phase(self, name: str) -> Array:
        """Return a wave's phase at each row, in periods.

        The waves drift at unrelated speeds, so their combined pattern never comes back.
        """
        offset, speed = self.world.uniform(f"{name} phase", np.arange(2))
        return offset + (0.2 + 0.2 * speed) * self.turns

    def bands(self, name: str, value: Array, period: float) -> Array:
        """Return a square wave of `value`: alternating bands of +1 and -1 that repeat every `period`."""
        return np.where((value / period + self.phase(name)) % 1 < 0.5, 1.0, -1.0)


def _category_logits(effects: _TrueEffects, shown: dict[str, Array]) -> Array:
    """Return the sum of the position's effect and each category's own effect."""
    spreads = {"user": 0.3, "ad": 0.35, "campaign": 0.3, "site": 0.35, "device": 0.2, "country": 0.2}
    logit = -0.4 * np.log(shown["position"])
    for name, spread in spreads.items():
        logit += spread * effects.of(name, shown[name])
    return logit


def _interaction_logits(effects: _TrueEffects, shown: dict[str, Array]) -> Array:
    """Return the sum of low-rank pairs, an interest in the campaign's topic, and a three-way effect."""
    topic = effects.world.rank("topic", shown["campaign"], len(_TOPICS), 0.5)
    logit = 0.7 * (shown["interests"] >> topic & 1)
    for left, right in (("campaign", "site"), ("campaign", "country"), ("device", "site")):
        for factor in range(_FACTORS):
            name = f"{left} x {right} {factor}"
            logit += (
                0.25 * effects.of(f"{name} left", shown[left]) * effects.of(f"{name} right", shown[right])
            )
    signs = [
        np.sign(effects.of(f"three-way {name}", shown[name])) for name in ("device", "position", "country")
    ]
    return logit + 0.3 * np.prod(signs, axis=0)


def _number_logits(effects: _TrueEffects, shown: dict[str, Array]) -> Array:
    """Return the numbers' effects: a wave and two chequerboards.

    These shapes suit trees. Under drift, their edges move away from the splits that the trees learned.
    """
    price = np.log(shown["price"])
    depth = shown["scroll_depth"]
    age = shown["age"]  # 0 if missing
    wave = np.sin(2 * np.pi * (price / 3 + effects.phase("price")))
    by_depth = effects.bands("price by depth", price, 3) * effects.bands("depth by price", depth, 1)
    by_age = effects.bands("age by depth", age, 50) * effects.bands("depth by age", depth, 0.8)
    return 0.3 * wave + 0.5 * by_depth + np.where(age == 0, -0.2, 0.35 * by_age)


def _numbered(prefix: str, number: Array) -> pa.Array:
    """Return each number as text after `prefix`, such as "ad17"."""
    return pc.binary_join_element_wise(prefix, pa.array(number).cast(pa.string()), "")


def _named(names: Sequence[str], position: Array, missing: Array | None = None) -> pa.Array:
    """Return `names[position]` for each row, or null where `missing` is true."""
    return pa.array(names).take(pa.array(position, mask=missing))


@cache
def _topic_lists() -> list[str]:
    """Return the text of every set of topics, such as "sport|news", indexed by the set's bit mask."""
    masks = range(1 << len(_TOPICS))
    return ["|".join(topic for bit, topic in enumerate(_TOPICS) if mask >> bit & 1) for mask in masks]
