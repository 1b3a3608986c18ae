import gzip
import os

import pytest

import ctr
from ctr.errors import CTRError
from ctr.schema import ReadOptions
from tests.streaming.running import assert_outlasts_a_stray, assert_same, following, taught

WRITERS = {
    "log.csv.gz": lambda log, path: log.to_csv(path, index=False),
    "log.parquet": lambda log, path: log.to_parquet(path),
    "log.jsonl": lambda log, path: log.to_json(path, orient="records", lines=True),
    "log.txt": lambda log, path: path.write_text(
        "\ufeffClicks\r\n" + log[log.columns[::-1]].to_csv(index=False, sep=";", decimal=",").rstrip()
    ),
}
SPARSE = {
    "log.vw": lambda row: f"{2 * row.click - 1} |s {row.site} |p position:{row.position}\n",
    "log.libsvm": lambda row: f"{row.click} {row.position}:1 {20 + int(row.site[4:])}:1\n",
    "log.ffm": lambda row: f"{row.click} 0:{row.position}:1 1:{20 + int(row.site[4:])}:1\n",
    "log.tsv": lambda row: f"{row.click}\t{row.site}\t{row.position}\n",
}


def append(path, *lines):
    with open(path, "ab") as file:
        file.writelines(lines)


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_table_teaches_the_same(name, stream, trained, log, tmp_path):
    WRITERS[name](log[:900], tmp_path / name)
    stream(tmp_path / name)
    os.utime(tmp_path / name, (1, 1))  # so that the second run has to find its place
    assert_same(stream(tmp_path / name).model, taught(trained, log[:900]))


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_formats_and_tables_without_a_header(name, stream, log, tmp_path):
    path, model = tmp_path / name, tmp_path / "first.ctr"
    path.write_text("".join(map(SPARSE[name], log[:900].itertuples())))
    label = "column_1" if name == "log.tsv" else None
    ctr.save(ctr.train(path, {"search": False, "members": ["ftrl"]}, label=label, threads=1), model)
    path.write_text("".join(map(SPARSE[name], log[900:1800].itertuples())))
    assert_same(stream(path, model=model).model, taught(model, path))


def test_reading_options_apply(stream, trained, log, tmp_path):
    log[:200].to_csv(tmp_path / "log.csv", index=False, header=False)
    run = stream(tmp_path / "log.csv", reading=ReadOptions(names=tuple(log.columns)))
    assert_same(run.model, taught(trained, log[:200]))


def test_a_folder_is_read_in_order_and_each_file_once(stream, trained, log, tmp_path):
    log[:300].to_csv(tmp_path / "day_2.csv", index=False)
    log[300:600].to_json(tmp_path / "day_10.jsonl", orient="records", lines=True)
    stream(tmp_path)  # which also holds the state folder
    log[600:900].to_csv(tmp_path / "day_11.csv", index=False)
    (tmp_path / "day_2.csv.gz").write_bytes(gzip.compress((tmp_path / "day_2.csv").read_bytes()))
    assert_same(stream(tmp_path).model, taught(trained, log[:900]))


def test_a_compressed_file_is_resumed(stream, trained, log, lines, tmp_path):
    for part in (lines[:300], lines[300:700]):
        append(tmp_path / "log.jsonl.gz", gzip.compress(b"".join(part)))
        run = stream(tmp_path / "*.gz")
    assert_same(run.model, taught(trained, log[:700]))


def test_following_waits_for_a_half_written_line_and_publishes_when_idle(stream, trained, log, tmp_path):
    path, state = tmp_path / "log.csv", tmp_path / "state"
    text = log[:450].to_csv(index=False).encode().splitlines(keepends=True)
    path.write_bytes(text[0][:9])
    with following(stream, path, state) as published:
        published(0)
        append(path, text[0][9:], *text[1:251], text[251][:-4])
        published(250)
        append(path, text[251][-4:], *text[252:])
        published(450)
    assert not (state / "dead-letters.jsonl").exists()
    assert_same(ctr.load(state / "model.ctr"), taught(trained, log[:450]))


def test_rotation_while_following_loses_nothing(stream, trained, log, lines, tmp_path):
    path, state = tmp_path / "log.jsonl", tmp_path / "state"
    append(path, *lines[:200])
    with following(stream, path, state) as published:
        published(200)
        path.rename(f"{path}.1")
        append(f"{path}.1", *lines[200:300])
        append(path, *lines[300:500])
        published(500)
    assert_same(ctr.load(state / "model.ctr"), taught(trained, log[:500]))


@pytest.mark.parametrize("pattern", ["log.jsonl", "log.jsonl*"])
def test_rotations_while_stopped_lose_nothing(pattern, stream, trained, log, lines, tmp_path):
    path = tmp_path / "log.jsonl"
    append(path, *lines[:200])
    stream(tmp_path / pattern)
    append(f"{path}.2.gz", gzip.compress(b"".join(lines[:300])))
    os.utime(f"{path}.2.gz", (1, 1))
    append(f"{path}.1", *lines[300:400])
    path.write_bytes(b"".join(lines[400:600]))
    assert_same(stream(tmp_path / pattern).model, taught(trained, log[:600]))


@pytest.mark.parametrize("now", [slice(0, 100), slice(500, 1200), slice(0, 0)])
def test_a_truncated_or_replaced_file_stops_the_stream(now, stream, trained, log, lines, tmp_path):
    path = tmp_path / "log.jsonl"
    append(path, *lines[:500])
    stream(path)
    path.write_bytes(b"".join(lines[now]))
    with pytest.raises(CTRError, match="truncated or replaced since its first 500 lines"):
        stream(path)
    assert_same(ctr.load(tmp_path / "state/model.ctr"), taught(trained, log[:500]))
    for _ in range(2):
        assert stream(path, new_source=True).summary["rows"] == 500 + len(lines[now])


def test_a_log_of_other_columns_is_refused(stream, log, tmp_path):
    log[:50].drop(columns="site").to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(CTRError, match="no column 'site'"):
        stream(tmp_path / "log.csv")
    log[:50].drop(columns="click").to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    with pytest.raises(CTRError, match="no label column 'click'"):
        stream(tmp_path / "log.jsonl")


def test_a_run_just_after_a_rotation_does_not_lose_the_next_file(stream, trained, log, lines, tmp_path):
    path = tmp_path / "log.jsonl"
    append(path, *lines[:200])
    stream(path)
    for start in (200, 400):
        for number in (1, 0):
            older = tmp_path / f"log.jsonl.{number}".removesuffix(".0")
            if older.exists():
                older.rename(f"{path}.{number + 1}")
                os.utime(f"{path}.{number + 1}", (start - number, start - number))
        path.touch()
        stream(path)
        append(path, *lines[start : start + 200])
    assert_same(stream(path).model, taught(trained, log[:600]))


def test_a_copy_under_way_is_not_learned_again(stream, trained, log, lines, tmp_path):
    append(tmp_path / "log.jsonl", *lines[:10])
    stream(tmp_path / "log*")
    append(tmp_path / "log.jsonl", *lines[10:500])
    stream(tmp_path / "log*")
    append(tmp_path / "log.jsonl-20250101", *lines[:300])
    assert_same(stream(tmp_path / "log*").model, taught(trained, log[:500]))


def test_parquet_bytes_are_text(stream, trained, log, tmp_path):
    log[:300].assign(site=[site.encode() for site in log.site[:300]]).to_parquet(tmp_path / "log.parquet")
    assert_same(stream(tmp_path / "log.parquet").model, taught(trained, log[:300]))


def test_a_stray_first_event_does_not_stop_the_stream(stream, lines, tmp_path, caplog):
    path = tmp_path / "log.jsonl"
    assert_outlasts_a_stray(stream, path, lambda some: append(path, *some), lines, tmp_path / "state", caplog)


def test_a_followed_log_of_other_events_is_refused(stream, tmp_path):
    append(tmp_path / "log.jsonl", b'{"ping": 1}\n' * 30)
    with pytest.raises(CTRError, match="no label column 'click'"):
        stream(tmp_path / "log.jsonl", follow=True)


def test_a_late_writer_to_a_rotated_log_is_read(stream, lines, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_bytes(b"".join(lines[:100]))
    with following(stream, path, tmp_path / "state") as published, path.open("ab", buffering=0) as writer:
        published(100)
        path.rename(tmp_path / "log.jsonl.1")
        path.write_bytes(b"".join(lines[100:200]))
        published(200)
        writer.write(b"".join(lines[200:250]))
        published(250)
    assert stream(path).summary["rows"] == 250


def test_a_truncated_file_is_set_aside_until_it_is_whole(stream, lines, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    packed = gzip.compress(b"".join(lines[:300]))
    (folder / "1.jsonl.gz").write_bytes(packed[:-200])
    (folder / "2.jsonl").write_bytes(b"".join(lines[300:500]))
    for _ in range(2):
        assert [stream(folder).summary[name] for name in ("rows", "bad_files")] == [200, 1]
    (folder / "1.jsonl.gz").write_bytes(packed)
    assert stream(folder).summary["rows"] == 500
