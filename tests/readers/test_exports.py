"""Synthetic exports in the layouts of ad platforms, against the counts of the rows that were put in them."""

import io
import logging
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ctr.dataset.rows import Rows
from ctr.errors import DataError
from ctr.readers import open_source
from ctr.schema import ReadOptions, Roles
from tests.readers.reading import assert_same, infer, read

ROLES = Roles(label="click", impressions="shown")
TITLES = 'Search terms report\n"May 1, 2024 - May 31, 2024"\n'


@pytest.fixture
def report():
    random = np.random.default_rng(0)
    shown = random.integers(1, 60, 600)
    names = {"ad": [f"ad{n // 20}" for n in range(600)], "device": random.choice(["pc", "tv"], 600)}
    return pd.DataFrame(names | {"shown": shown, "click": random.binomial(shown, 0.05)})


def counted(data, **options):
    """The rows, clicks and impressions that are read, and the rows of totals that are left out."""
    source = open_source(data, ReadOptions(**options))
    rows = Rows.concat(list(source.rows(source.infer(ROLES), labelled=True)))
    return len(rows), round((rows.labels * rows.weights).sum()), rows.weights.sum(), source.skips.totals


def sums(frame, totals=0):
    return len(frame), frame.click.sum(), frame.shown.sum(), totals


def total_of(frame, ad, device):
    return pd.DataFrame([{"ad": ad, "device": device} | frame[["shown", "click"]].sum().to_dict()])


def with_totals(report, layout):
    ads = [rows for _, rows in report.groupby("ad", sort=False)]
    scopes = pd.DataFrame({"ad": [f"Total: scope {n}" for n in range(300)], "device": "pc", "shown": 2})
    parts = {
        "many": [report, total_of(report, "Total: Account", "--"), scopes.assign(click=1)],
        "many bare": [report, scopes.assign(ad="Total", device="", click=1)],
        "opening": [total_of(report, "Total: Account", ""), scopes.assign(click=0), report],
        "below each": [part for rows in ads for part in (rows, total_of(rows, rows.ad.iloc[0], "Total"))],
        "above each": [part for rows in ads for part in (total_of(rows, "Subtotal", ""), rows)],
        "by device": [report, *(total_of(rows, "Total", name) for name, rows in report.groupby("device"))],
    }
    return pd.concat(parts[layout])


@pytest.mark.parametrize("block_bytes", [1500, 2048, 1 << 20])
@pytest.mark.parametrize("layout", ["many", "many bare", "opening", "below each", "above each", "by device"])
def test_totals_are_left_out_wherever_they_are(layout, block_bytes, report, write, monkeypatch, caplog):
    monkeypatch.setattr("ctr.readers.io.text.BLOCK_BYTES", block_bytes)
    export = with_totals(report, layout)
    totals = len(export) - len(report)
    with caplog.at_level(logging.INFO, "ctr"):
        assert counted(write(TITLES + export.to_csv(index=False))) == sums(report, totals)
    assert f"Left out {totals} rows of totals." in caplog.messages
    assert counted(export) == sums(report, totals)


@pytest.mark.parametrize(("word", "device"), [("Toplam:", "pc"), ("Razem", "--")])
def test_totals_in_another_language_are_found_by_their_sum(word, device, report):
    totals = [total_of(report, f"{word} A", device), total_of(report[:5], f"{word} B", device)]
    assert counted(pd.concat([report, *totals])) == sums(report, 2)


@pytest.mark.parametrize("name", ["Total", "total", "Total - Brand", "Total: summer sale"])
@pytest.mark.parametrize("rows", [slice(300, 301), slice(100, 400), slice(5, 590, 40)])
def test_an_ad_that_is_called_total_is_kept(name, rows, report):
    report.iloc[rows, 0] = name
    report["cpc"] = np.where(report.click, "0.4", "--")
    assert counted(report) == sums(report)
    schema = open_source(report).infer(ROLES)
    assert len(read(report.drop(columns=["shown", "click"]), schema, labelled=False)) == len(report)


def test_a_whole_export_may_be_of_an_advertiser_called_total(report):
    assert counted(report.assign(ad="Total")) == sums(report)


@pytest.mark.parametrize("none", ["", " ", "-", " --", "\u2014", None])
def test_a_blank_or_a_dash_is_no_clicks(none, report, write):
    export = report.assign(click=report.click.astype(object).where(report.click > 0, none))
    assert counted(write(export.to_csv(index=False))) == counted(export) == sums(report)


def test_clicks_need_their_impressions_to_be_given(report):
    report.loc[7, ["shown", "click"]] = np.nan
    assert counted(report) == sums(report)
    report.loc[7, "click"] = 1
    with pytest.raises(DataError, match="row 8: column 'shown': '' is not a count"):
        counted(report)


def test_more_clicks_than_impressions_are_all_counted(report, caplog):
    report.loc[[3, 200, 599], ["shown", "click"]] = [[1, 2], [0, 1], [2, 5]]
    with caplog.at_level(logging.INFO, "ctr"):
        assert counted(report) == (600, report.click.sum(), report.shown.sum() + 1 + 1 + 3, 0)
    assert "3 of 600 rows have more clicks than impressions" in caplog.text
    alone = read(report[3:4], open_source(report).infer(ROLES))
    assert (alone.labels.tolist(), alone.weights.tolist()) == ([1], [2])


@pytest.mark.parametrize("most_shown", [3, 60])
def test_swapped_columns_are_refused_in_training(most_shown, report):
    swapped = report.assign(click=report.shown.clip(upper=most_shown), shown=report.click.clip(upper=1))
    with pytest.raises(DataError, match=r"more clicks than 'shown' has impressions.*swapped"):
        counted(swapped, skip_bad_rows=True)


def test_swapped_columns_are_refused_later(report):
    schema = open_source(report).infer(ROLES)
    with pytest.raises(DataError, match=r"row 1: .*too many.*swapped"):
        read(report.assign(click=report.shown, shown=report.click), schema)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_gives_the_encoding(encoding, report, log, write, small_blocks):
    text = "\ufeff" + TITLES + with_totals(report, "many").to_csv(index=False, sep="\t")
    assert counted(write(text.replace("\n", "\r\n").encode(encoding))) == sums(report, 301)
    path = write(("\ufeff" + log.to_csv(index=False)).encode(encoding))
    assert_same(read(path), read(log))
    assert_same(Rows.concat([read(shard, infer(log)) for shard in open_source(path).shards(3)]), read(log))


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"sheet {number}")
        for row in rows:
            sheet.append(row)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize("options", [{}, {"decimal": ",", "separator": ";", "encoding": "cp1252"}])
def test_a_workbook_is_read_as_its_frame(options, log, tmp_path, small_blocks):
    log.to_excel(tmp_path / "log.xlsx", index=False, startrow=2, startcol=1)
    assert_same(read(tmp_path / "log.xlsx", **options), read(log))


def test_a_workbook_may_have_titles_totals_and_further_sheets(report, write, caplog):
    titles = [["Ad report"], ["From", datetime(2024, 5, 1)], []]
    rows = [*titles, list(report), *with_totals(report, "many").to_numpy().tolist()]
    assert counted(write(workbook(rows, [["notes"]]), "report.xlsx")) == sums(report, 301)
    assert caplog.text.count("only the first sheet, 'sheet 0', is read. To read 'sheet 1'") == 1


def test_an_error_in_a_cell_is_not_a_blank(report, write):
    rows = [[], list(report), *report.to_numpy().tolist()]
    rows[9][3] = "#REF!"
    with pytest.raises(DataError, match="line 10: column 'click': '#REF!' is not a count"):
        counted(write(workbook(rows), "report.xlsx"))


def test_an_empty_or_truncated_workbook(write):
    with pytest.raises(DataError, match="it is empty"):
        read(write(workbook([]), "log.xlsx"))
    with pytest.raises(DataError, match=r"log\.xlsx: it cannot be read as a workbook"):
        read(write(workbook([["click"], [1]])[:-200], "log.xlsx"))
