from types import SimpleNamespace

import pytest

from ctr.errors import DataError
from ctr.serving.scoring import Refusal, score


@pytest.mark.parametrize(
    "advice",
    ["; see `columns.categorical` and `reading.decimal`", ": give `reading.date_order` dmy or mdy", ""],
)
def test_a_client_is_told_of_no_setting(advice):
    fault = "row 1: column 'price': 'a; see `b`' cannot be read"

    def predict_one(row):
        raise DataError(fault + advice)

    with pytest.raises(Refusal) as refusal:
        score(SimpleNamespace(predict_one=predict_one), bytearray(b'{"rows": [{}]}'))
    assert str(refusal.value) == fault
