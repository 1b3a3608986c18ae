import logging

import numpy as np
import pandas as pd
import pytest

from ctr.errors import DataError
from ctr.readers import open_source
from ctr.schema import Roles

SIZE = 6000
PLACE = np.arange(SIZE)
RANDOM = np.random.default_rng(0)
CLICKS = (RANDOM.random(SIZE) < 0.2).astype(int)
ONE_A_REQUEST = (np.repeat(RANDOM.integers(5, size=SIZE // 5), 5) == PLACE % 5).astype(int)


def group_of(click=CLICKS, shuffled=False, roles=None, **columns):
    rows = pd.DataFrame({"ad_id": PLACE * 7 % 31, **columns, "click": click})
    rows = rows.sample(frac=1, random_state=0) if shuffled else rows
    return open_source(rows).infer(Roles(label="click", **roles or {})).group


@pytest.mark.parametrize(
    "name", ["session_id", "SessionID", "request", "impression_id", "bid_request_id", "sid"]
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_request_or_session_is_known_by_its_name(name, shuffled):
    assert group_of(shuffled=shuffled, **{name: PLACE // 5}) == name


@pytest.mark.parametrize("name", ["user_id", "item_id", "session_depth", "session_user_id", "c7"])
def test_a_file_sorted_by_something_that_recurs_has_no_group(name):
    assert group_of(**{name: PLACE // 5}) is None


def test_ids_that_stand_together_unsorted_are_a_group_and_sorted_ones_are_mentioned(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ctr"), "propagate", True)
    scattered = RANDOM.permutation(10**5)[PLACE // 5]
    assert (group_of(c7=scattered), group_of(user_id=scattered)) == ("c7", None)
    assert not caplog.messages
    assert group_of(c7=PLACE // 5) is None
    assert "sorted by 'c7'" in caplog.text


def test_a_query_is_a_group_only_if_its_rows_stand_together():
    assert group_of(query_id=PLACE // 5) == "query_id"
    assert group_of(query_id=PLACE // 5, shuffled=True) is None


def test_clicks_that_exclude_each_other_show_the_request_under_any_name():
    assert group_of(ONE_A_REQUEST, shuffled=True, c1=PLACE // 5, user_id=PLACE // 5 % 300) == "c1"


def test_the_session_holds_its_requests():
    assert group_of(ONE_A_REQUEST, request_id=PLACE // 5, session_id=PLACE // 20) == "session_id"


def test_ids_that_last_through_a_timed_log_are_no_group():
    ts = 1_700_000_000 + 60 * PLACE
    assert group_of(ts=ts, session_id=PLACE // 5) == "session_id"
    assert group_of(ts=ts, session_id=PLACE % 500) is None
    assert group_of(ONE_A_REQUEST, ts=ts, user_id=PLACE // 5 % 300) is None


def test_the_users_choice_stands():
    assert (
        group_of(roles={"group": "User_ID", "ignore": ("user_id",)}, user_id=PLACE % 9, sid=PLACE // 5)
        == "user_id"
    )
    assert group_of(roles={"group": ""}, sid=PLACE // 5) is None
    with pytest.raises(DataError, match="no group column 'visit'"):
        group_of(roles={"group": "visit"})
