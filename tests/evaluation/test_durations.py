from datetime import timedelta

import pytest

from ctr._core.durations import seconds
from ctr.errors import SettingError


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0", 0), (90, 90), ("30m", 1800), (" 1.5 H ", 5400), ("2w", 1209600), (timedelta(days=1), 86400)],
)
def test_lengths(text, expected):
    assert seconds(text) == expected


@pytest.mark.parametrize("text", ["", "30", "m", "soon", "-1h", "nan", "inf", "5ms", None])
def test_what_is_no_length(text):
    with pytest.raises(SettingError, match="not a length of time"):
        seconds(text)
