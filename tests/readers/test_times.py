from datetime import UTC, datetime, timedelta, timezone
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctr
from ctr.errors import DataError
from ctr.evaluation.reading import ExtraColumns, read_chunks
from ctr.readers import LineParser, from_records, open_source
from ctr.readers.rows.stream_batches import BatchParser
from ctr.readers.values.cells import Cells
from ctr.readers.values.times import _LAYOUTS, read_times
from ctr.schema import ReadOptions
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
        *("23/Oct/2014:15:00:00 +0000", "[23/Oct/2014:08:00:00 -0700]", "23/OCT/2014:15:00:00.000"),
        *("20141023150000000", "20141023150000000000", "2.014102315e+16"),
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


def test_digits_with_milliseconds_are_exact():
    moments = pd.Timestamp("2014-10-23 14:59:59.990") + pd.to_timedelta(np.arange(0, 3000), "ms")
    digits = [int(moment.strftime("%Y%m%d%H%M%S%f")[:17]) for moment in moments]
    rows = read(pd.DataFrame({"click": 1, "time": digits}))
    np.testing.assert_allclose(rows.time, [moment.timestamp() for moment in moments], rtol=0, atol=1e-6)
    # A model that was trained to read them as epoch microseconds goes on doing so.
    assert read_times(Cells.of(["20141023150000000"]), "epoch").seconds(None)[0] == 20141023150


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


@pytest.mark.parametrize(
    "layout", [*_LAYOUTS, "%B %d, %Y %I:%M %p", "%d-%b-%Y %H:%M", "%d/%b/%Y:%H:%M:%S %z"]
)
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
    schema = infer(times_file(write, ["2024-12-25"]))
    first_of_february = datetime(2024, 2, 1, tzinfo=UTC).timestamp()
    assert read(times_file(write, ["01/02/2024", "13/02/2024"]), schema).time[0] == first_of_february
    assert read(times_file(write, ["02/01/2024", "02/13/2024"]), schema).time[0] == first_of_february
    ambiguous = times_file(write, ["01/02/2024"])
    assert read(ambiguous, schema, date_order="dmy").time[0] == first_of_february
    with pytest.raises(
        DataError, match=r"line 2: .*'01/02/2024' could be day or month first.*`reading.date_order`"
    ):
        read(ambiguous, schema)


def _from_lines(records, schema, options):
    lines = [f"{record['time']}\n".encode() for record in records]
    parser = LineParser(schema, options, b"time\n" + b"".join(lines), "log.csv")
    return parser.parse(lines, labelled=False)[0].time


def _from_batch(records, schema, options):
    batch = pa.RecordBatch.from_pylist(records)
    return BatchParser(schema, options, batch, "log").parse(batch, labelled=False)[0].time


def _for_evaluation(records, schema, options):
    model = ctr.Model(schema, [], None)
    chunks = read_chunks(open_source(records, options), [model], ExtraColumns("click", time="time"), 1)
    return next(chunks).values.times["time"]


@pytest.mark.parametrize("path", ["file", "frame", "dicts", _from_lines, _from_batch, _for_evaluation])
@pytest.mark.parametrize(
    ("trained_on", "beside", "given", "month"),
    [
        ("25/12/2024", "03/03/2024", None, 2),
        ("12/25/2024", "03/03/2024", None, 1),
        ("25/12/2024", "02/13/2024", None, 1),
        ("25/12/2024", "03/03/2024", "mdy", 1),
    ],
)
def test_date_order_is_the_given_one_then_the_inputs_then_trainings(
    path, trained_on, beside, given, month, write
):
    schema = infer(times_file(write, [trained_on]))
    records = [{"click": 1, "time": text} for text in ("01/02/2024", beside)]
    inputs = {
        "file": times_file(write, ["01/02/2024", beside]),
        "frame": pd.DataFrame(records),
        "dicts": records,
    }
    if path in inputs:
        seconds = read(inputs[path], schema, date_order=given).time
    else:
        seconds = path(records, schema, ReadOptions(date_order=given))
    assert datetime.fromtimestamp(seconds[0], UTC).month == month


def test_training_proves_the_date_order_by_all_its_first_rows(write, small_blocks):
    path = times_file(write, ["01/02/2024"] * 1000 + ["13/02/2024"])
    assert read(path).time[0] == datetime(2024, 2, 1, tzinfo=UTC).timestamp()
    both = [
        write(f"click,time\n1,{day}\n", f"{at}.csv") for at, day in enumerate(["13/02/2024", "02/13/2024"])
    ]
    assert infer(both).columns[0].date_order is None


def test_a_saved_model_reads_single_records_in_the_order_it_was_given(tmp_path):
    days = [f"{day:02}/{month:02}/2025" for month in range(1, 13) for day in range(1, 13)] * 5
    weekend = pd.to_datetime(days, dayfirst=True).day_of_week > 4
    rows = pd.DataFrame({"day": days, "click": np.random.default_rng(0).random(720) < 0.1 + 0.4 * weekend})
    settings = {"members": ["ftrl"], "search": False, "reading.date_order": "dmy"}
    ctr.save(ctr.train(rows, settings, label="click", threads=1), tmp_path / "model.ctr")
    schema = ctr.load(tmp_path / "model.ctr").schema
    records = [{"day": text} for text in ("01/02/2025", "02/13/2025")]
    expected = [datetime(2025, 2, day, tzinfo=UTC).timestamp() for day in (1, 13)]
    assert from_records(records, schema, labelled=False).time.tolist() == expected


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
