"""Synthetic logs, in which the time of the event is known."""

import numpy as np
import pandas as pd
import pytest

from ctr.readers import describe
from tests.readers.reading import infer, read

ROWS, DAY, START = 4000, 86400, 1_740_787_200


class Log:
    """Two weeks of events in time order, and other times that such a log may hold."""

    def __init__(self, seed=0, rows_per_request=1):
        self.random = np.random.default_rng(seed)
        request = np.arange(ROWS) // rows_per_request
        self.event = START + np.sort(self.random.integers(14 * DAY, size=ROWS // rows_per_request))[request]
        self.ids = {"request_id": request, "site": self.random.integers(5, size=ROWS)}

    def of_id(self, name, count, first_day, last_day, unit=1):
        """A time for each of `count` ids, between these days of the log."""
        self.ids[name] = self.random.integers(count, size=ROWS)
        seconds = np.sort(self.random.integers(first_day * DAY, last_day * DAY, size=count))
        return START + seconds[self.ids[name]] // unit * unit

    def of_live_id(self, name, count, days):
        """The start of something that is shown for some days after it."""
        starts = START + np.sort(self.random.integers(-days * DAY, 14 * DAY, size=count))
        born = self.event - self.random.random(ROWS) * days * DAY
        self.ids[name] = np.maximum(np.searchsorted(starts, born) - 1, 0)
        return starts[self.ids[name]]

    def lag(self, days):
        return self.random.exponential(days * DAY, ROWS).astype(int)

    def frame(self, times, layout="in order", anonymous=False):
        """The log, and the names that the `times` have in it."""
        columns = {name: pd.to_datetime(seconds, unit="s") for name, seconds in times.items()}
        columns |= {name: [f"v{id}" for id in ids] for name, ids in self.ids.items()}
        frame = pd.DataFrame(columns)
        frame = frame.iloc[
            {
                "in order": np.arange(ROWS),
                "newest first": np.arange(ROWS)[::-1],
                "shuffled": self.random.permutation(ROWS),
                "by id": np.argsort(list(self.ids.values())[-1], kind="stable"),
            }[layout]
        ]
        if anonymous:
            frame.columns = [f"c{at}" for at in range(len(columns))]
        return frame.assign(click=self.random.integers(2, size=ROWS)), list(frame.columns[: len(times)])


OTHERS = {
    "published_at": lambda log: log.event - log.lag(10),
    "last_seen": lambda log: log.event - log.lag(3),
    "published_time": lambda log: log.of_live_id("article_id", 300, 2),
    "signup_date": lambda log: log.of_id("user_id", 1000, -700, 0, DAY),
    "user_created_at": lambda log: log.of_id("user_id", 20_000, -700, 0),
    "birthday": lambda log: log.of_id("user_id", 1000, -25_000, -6000, DAY),
    "campaign_start": lambda log: log.of_live_id("campaign_id", 40, 10),
    "start": lambda log: log.of_id("campaign_id", 30, -2, 0),
    "campaign_end": lambda log: log.of_live_id("campaign_id", 40, 10) + 12 * DAY,
    "end_date": lambda log: log.of_id("campaign_id", 30, 14, 90, DAY),
    "expires_at": lambda log: log.event + log.lag(7),
    "valid_to": lambda log: log.event + 30 * DAY,
    "date": lambda log: log.event // DAY * DAY,
    "event_date": lambda log: (log.event - 8 * 3600) // DAY * DAY,
    "hour": lambda log: log.event // 3600 * 3600,
    "exported_at": lambda log: np.full(ROWS, START + 20 * DAY),
}
LAYOUTS = ["in order", "newest first", "shuffled", "by id"]


@pytest.mark.parametrize("rows_per_request", [1, 5])
@pytest.mark.parametrize("anonymous", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", OTHERS)
def test_the_event_orders_the_rows_wherever_it_stands(other, layout, anonymous, rows_per_request):
    log = Log(0, rows_per_request)
    frame, (_, event) = log.frame({other: OTHERS[other](log), "shown": log.event}, layout, anonymous)
    assert infer(frame).time == infer(frame[frame.columns[::-1]]).time == event


@pytest.mark.parametrize("anonymous", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_event_is_found_among_many_times(layout, anonymous):
    log = Log(1)
    names = ["date", "published_time", "expires_at", "campaign_start", "exported_at", "user_created_at"]
    frame, names = log.frame(
        {name: OTHERS[name](log) for name in names} | {"ts": log.event}, layout, anonymous
    )
    assert infer(frame).time == names[-1]


@pytest.mark.parametrize("layout", ["in order", "shuffled"])
@pytest.mark.parametrize("other", ["published_at", "signup_date", "user_created_at", "end_date"])
def test_a_mere_date_of_the_event_beats_a_finer_time_of_something_else(other, layout):
    log = Log(2)
    frame, _ = log.frame({other: OTHERS[other](log), "date": log.event // DAY * DAY}, layout)
    assert infer(frame).time == "date"


def test_a_sorted_partition_does_not_beat_the_shuffled_times_in_it():
    log = Log()
    frame, _ = log.frame({"date": log.event // DAY * DAY, "t1": log.event}, "shuffled")
    assert infer(frame.sort_values("date")).time == "t1"


@pytest.mark.parametrize("unit", [1, 3600])
def test_the_first_rows_of_a_large_log_cover_little_time(unit, monkeypatch, write):
    monkeypatch.setattr("ctr.readers.inference.sampler._MOST_PASSED_ROWS", ROWS)
    log = Log()
    times = {"a": log.of_id("user_id", 3000, -700, 0), "b": START + np.arange(ROWS) // 100 // unit * unit}
    frame, _ = log.frame(times)
    assert infer([write(frame.to_csv(index=False))] * 2).time == "b"


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        ("birth_date", (50_000, -25_000, -6000, DAY)),
        ("x", (1000, -25_000, -6000, DAY)),
        ("release_date", (500, -300, 0, DAY)),
        ("signup_time", (1000, -700, 0)),
        ("x", (60, -700, 0, DAY)),
    ],
)
def test_an_attribute_does_not_order_the_rows(name, attribute):
    log = Log()
    seconds = log.of_id("thing", *attribute)
    frame, _ = log.frame({name: seconds})
    schema = infer(frame)
    assert (schema.time, schema.names("time")) == (None, (name,))
    assert "`columns.time`" in describe(schema)
    np.testing.assert_array_equal(read(frame, schema).numbers[:, -1], np.float32(seconds))
    assert infer(frame, time=name).time == name


@pytest.mark.parametrize("anonymous", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("unit", [1, 3600, DAY])
@pytest.mark.parametrize("rows_per_request", [1, 5, 100])
def test_an_only_time_orders_the_rows_though_a_request_fixes_it(rows_per_request, unit, layout, anonymous):
    log = Log(3, rows_per_request)
    frame, (event,) = log.frame({"created_at": log.event // unit * unit}, layout, anonymous)
    assert infer(frame).time == event


def test_gaps_in_the_events_time_do_not_hand_the_order_to_another():
    log = Log()
    frame, _ = log.frame({"a": OTHERS["published_at"](log), "b": log.event, "c": log.event // DAY * DAY})
    frame.loc[7, "b"] = pd.NaT
    assert infer(frame).time == "b"
    assert infer(frame.drop(columns="c")).time == "b"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", ["published_at", "signup_date", "expires_at", "user_created_at"])
def test_the_values_outweigh_misleading_names(other, layout):
    log = Log()
    frame, _ = log.frame({"event_time": OTHERS[other](log), "signup_date": log.event}, layout)
    assert infer(frame).time == "signup_date"


def test_bare_digits_need_their_name_and_say_so(caplog):
    frame = pd.DataFrame({"c7": Log().event * 1000, "click": np.arange(ROWS) % 2})
    assert infer(frame).time is None
    assert "'c7' is not read as times" in caplog.text
    assert infer(frame.rename(columns={"c7": "ts"})).time == "ts"


def test_a_close_call_is_reported(caplog):
    log = Log()
    infer(log.frame({"a": OTHERS["published_at"](log), "b": log.event})[0])
    assert not caplog.text
    infer(log.frame({"a": log.event + 30 * DAY, "b": log.event}, "shuffled")[0])
    assert "ordered by 'b'" in caplog.text
    assert "`columns.time`" in caplog.text
