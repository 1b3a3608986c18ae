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
SCATTERED = RANDOM.permutation(10**5)
TIMES = 1_700_000_000 + 60 * PLACE


def group_of(click=CLICKS, shuffled=False, roles=None, **columns):
    rows = pd.DataFrame({"ad_id": PLACE * 7 % 31, **columns, "click": click})
    rows = rows.sample(frac=1, random_state=0) if shuffled else rows
    return open_source(rows).infer(Roles(label="click", **roles or {})).group


@pytest.mark.parametrize("name", ["session_id", "sid", "user_id", "c7"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_time_shows_a_group_and_neither_name_nor_order_does(name, shuffled):
    ids = {name: SCATTERED[PLACE // 5]}
    assert group_of(shuffled=shuffled, **ids) is None
    assert group_of(shuffled=shuffled, ts=TIMES, **ids) == name


def test_clicks_that_exclude_each_other_show_the_request_under_any_name():
    assert group_of(ONE_A_REQUEST, shuffled=True, c1=PLACE // 5, user_id=PLACE // 5 % 300) == "c1"


def test_the_session_holds_its_requests():
    assert group_of(ONE_A_REQUEST, ts=TIMES, request_id=PLACE // 5, session_id=PLACE // 20) == "session_id"


def test_ids_that_last_through_a_timed_log_are_no_group():
    assert group_of(ts=TIMES, session_id=PLACE % 500) is None
    assert group_of(ONE_A_REQUEST, ts=TIMES, user_id=PLACE // 5 % 300) is None


def test_the_users_choice_stands():
    assert (
        group_of(roles={"group": "User_ID", "ignore": ("user_id",)}, user_id=PLACE % 9, sid=PLACE // 5)
        == "user_id"
    )
    assert group_of(roles={"group": ""}, ts=TIMES, sid=PLACE // 5) is None
    with pytest.raises(DataError, match="no group column 'visit'"):
        group_of(roles={"group": "visit"})
