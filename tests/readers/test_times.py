from datetime import UTC, datetime, timedelta, timezone
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr.errors import DataError
from ctr.readers import from_records
from ctr.readers.cells import Cells
from ctr.readers.times import _LAYOUTS, read_times
from tests.readers.reading import infer, read, schema_of

INSTANT = datetime(2014, 10, 23, 15, tzinfo=UTC).timestamp()


def times_file(write, texts, name="time"):
    return write(f"click,{name}\n" + "".join(f'1,"{text}"\n' for text in texts))


@pytest.mark.parametrize(
    "text",
    [
        *(
            "2014-10-23T15:00:00Z",
            "2014-10-23 15:00",
            "2014-10-23 20:30:00.000+05:30",
            "2014/10/23 15:00:00 UTC",
        ),
        *("20141023T150000Z", "1414076400", "1414076400000", "1414076400000000", "1414076400000000000"),
        *("14102315", "2014102315", "201410231500", "20141023150000", "1414076400.0"),
        *("23/10/2014 15:00", "10/23/14 3:00 PM", "23 Oct 2014 15:00", "Thu, 23 Oct 2014 08:00:00 -0700"),
        *("23.10.2014 15:00", "Thu, 23 Oct 2014 15:00:00 GMT"),
    ],
)
def test_spellings_of_one_instant(text, write):
    rows = read(times_file(write, [text]))
    assert rows.time.tolist() == [INSTANT]
    assert rows.keys.tolist() == [[16, 4]]  # 15:00 on a Thursday
    assert rows.numbers.tolist() == [[15]]


@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), st.integers(-720, 840))
def test_iso_times_match_python(naive, minutes):
    moment = naive.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    rows = from_records([{"t": moment}], schema_of(t="time"), labelled=False)
    assert rows.keys.tolist() == [[moment.astimezone(UTC).hour + 1, moment.astimezone(UTC).isoweekday()]]
    assert read_times(Cells.of([moment.isoformat()])).seconds(None)[0] == pytest.approx(
        moment.timestamp(), abs=1e-6
    )


def test_the_calendar_matches_python():
    def midnight(year, month, day):
        try:
            return datetime(year, month, day, tzinfo=UTC).timestamp()
        except ValueError:
            return np.nan

    years = (0, 1, 399, 400, 1600, 1900, 1969, 2000, 2023, 2024, 2100, 2399, 9999)
    dates = list(product(years, range(14), (0, 1, 28, 29, 30, 31, 32)))
    seconds = read_times(Cells.of(["{:04}-{:02}-{:02}".format(*date) for date in dates])).seconds(None)
    np.testing.assert_allclose(seconds, [midnight(*date) for date in dates], rtol=1e-15)


@pytest.mark.parametrize("layout", [*_LAYOUTS, "%B %d, %Y %I:%M %p", "%d-%b-%Y %H:%M"])
@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), st.integers(-720, 840))
def test_month_names_give_the_instant_that_was_written(layout, naive, minutes):
    zone = timezone(timedelta(minutes=minutes if "%z" in layout else 0))
    moment = naive.replace(second=naive.second if "%S" in layout else 0, microsecond=0, tzinfo=zone)
    assert read_times(Cells.of([moment.strftime(layout)])).seconds(None)[0] == moment.timestamp()


@pytest.mark.parametrize(
    "text", ["2023-02-29", "2014-10-23 24:01", "soon", "May", "23 Oct 2014 15:00 CST", "12", "1e30"]
)
def test_what_is_no_time_is_refused(text, write):
    schema = infer(times_file(write, ["2014-10-23"]))
    with pytest.raises(DataError, match=r"line 3: column 'time': .* is not a time"):
        read(times_file(write, ["2014-10-23", text]), schema)


def test_day_and_month_order_belongs_to_the_file(write):
    schema = infer(times_file(write, ["25/12/2024"]))
    first_of_february = datetime(2024, 2, 1, tzinfo=UTC).timestamp()
    assert read(times_file(write, ["01/02/2024", "13/02/2024"]), schema).time[0] == first_of_february
    assert read(times_file(write, ["02/01/2024", "02/13/2024"]), schema).time[0] == first_of_february
    ambiguous = times_file(write, ["01/02/2024"])
    assert read(ambiguous, schema, date_order="dmy").time[0] == first_of_february
    with pytest.raises(
        DataError, match=r"line 2: .*'01/02/2024' could be day or month first.*`reading.date_order`"
    ):
        read(ambiguous, schema)


def test_the_schema_remembers_how_digits_tell_the_time(write):
    for sample, instant in (
        (["20102100"], datetime(2020, 10, 11, 12)),
        (["20101231"], datetime(2010, 11, 12)),
    ):
        schema = infer(times_file(write, sample))
        assert (
            from_records([{"time": 20101112}], schema, labelled=False).time
            == instant.replace(tzinfo=UTC).timestamp()
        )


def test_spreadsheet_days_and_elapsed_seconds(write):
    assert read(times_file(write, ["41935.625"], "date")).time.tolist() == [INSTANT]
    path = times_file(write, [0, 40000, 14102315])
    assert read(path, infer(path, time="time")).time.tolist() == [0, 40000, 14102315]


def test_a_time_with_gaps_does_not_order_the_rows():
    data = [
        {"click": 1, "paid": None, "shown": "2024-01-01"},
        {"click": 0, "paid": "2024-01-02", "shown": "2024-01-01"},
    ]
    assert infer(data).time == "shown"
    rows = read(data, infer(data, time="paid"))
    assert np.isnan(rows.time[0])
    assert rows.keys[0].tolist() == [0, 0, 1, 1]
