import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from ctr.dataset.rows import Rows
from ctr.errors import DataError, SettingError
from ctr.readers import from_records, limits, open_source
from ctr.schema import Roles
from tests.readers.reading import assert_same, infer, items_of, keys_of, read, schema_of


def item(column, name, value=1):
    return column, *keys_of(name), value


def test_libsvm_matches_scikit_learn_and_its_matrix(tmp_path, small_blocks):
    path, labels = tmp_path / "data", np.arange(300) % 2 * 2 - 1
    matrix = sparse.random(300, 5000, density=0.001, random_state=0, format="csr")
    dump_svmlight_file(matrix, labels, str(path), query_id=np.arange(300) // 10, comment="made up")
    loaded, loaded_labels, queries = load_svmlight_file(path, query_id=True, zero_based=True)
    rows = read(path, keep=["qid"])
    assert rows.items.offsets.tolist() == loaded.indptr.tolist()
    assert rows.items.key.tolist() == keys_of(*map(str, loaded.indices))
    assert rows.items.value.tolist() == loaded.data.astype(np.float32).tolist()
    assert rows.label.tolist() == (loaded_labels > 0).tolist()
    assert rows.text["qid"].tolist() == [*map(str, queries)]
    assert open_source(matrix).infer(Roles(label="click"), labels) == infer(path, group="")
    assert infer(path).group == "qid"
    plain = infer(path, group="")
    assert_same(read(matrix.tocsc(), plain, labelled=False), read(path, plain, labelled=False))
    assert_same(Rows.concat([read(shard, infer(path)) for shard in open_source(path).shards(3)]), rows)


def test_libffm_fields_are_columns(write):
    path = write("1 10:7:0.5 2:08:1 2:9:0 # note\r\n\n0\t2:7:2\n", "data")
    assert infer(path).item_names == ("2", "10")
    assert items_of(read(path)) == [[item(1, "7", 0.5), item(0, "8")], [item(0, "7", 2)]]
    assert len(read(write("2:7:1\n", "test"), infer(write("1 2:7:1", "train")), labelled=False)) == 1


def test_vowpal_wabbit_lines(write):
    lines = ["1 2 'first |a:2 x:3 y | 05 #z", "-1 3|b x:red x=red q:0 r:nan |a x x", "0 |a null"]
    path = write("\n".join(lines), "data")
    rows = read(path, keep=["tag"])
    assert (infer(path).item_names, infer(path).weight) == (("a", "features", "b"), "weight")
    assert (rows.label.tolist(), rows.weight.tolist()) == ([1, 0, 0], [2, 1, 1])
    assert rows.text["tag"].tolist() == ["first", "3", ""]
    assert items_of(rows) == [
        [item(0, "x", 6), item(0, "y", 2), item(1, "5"), item(1, "#z")],
        [item(2, "x:red"), item(2, "x=red"), item(0, "x"), item(0, "x")],
        [(0, 1, 1)],
    ]


def test_unlabelled_lines_can_be_scored_but_not_learned(write):
    path = write("|a x\n'id |a y\n1|a z\n", "data")
    assert read(path, labelled=False, keep=["tag"]).text["tag"].tolist() == ["", "id", "1"]
    with pytest.raises(DataError, match=r"line 1: .*the label ''"):
        read(path)


@pytest.mark.parametrize(
    ("name", "line", "reason"),
    [
        ("vw", "1 2 0.5 |a x", "a base (initial prediction) is not supported"),
        ("vw", "1:2:0.5 |a x", "contextual-bandit"),
        ("vw", "shared |a x", "shared examples are not supported"),
        ("vw", "1 tag |a x", "the weight 'tag' is not a number"),
        ("vw", "1 1 0 4 |a x", "only a label, a weight and a tag"),
        ("vw", "1 |a x:3abc", "the value '3abc' is not a number"),
        ("vw", "1 |a:foo x", "scale 'foo'"),
        ("vw", "1 |a :2", "':2' is not a supported vw feature"),
        ("vw", "1", "there is no |"),
        ("libsvm", "1,2 3:1", "multi-label"),
        ("libsvm", "1 3:1 4", "'4' is not a supported libsvm feature"),
        ("libsvm", "1 3:", "'3:' is not a supported"),
        ("libsvm", "1 cost:2 3:1", "'cost:2' is not a supported"),
        ("libffm", "1 3:1", "'3:1' is not a supported libffm feature"),
        ("libffm", "1 -1:3:1", "is not a supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, line, reason, write):
    good = {"vw": "1 |a x\n", "libsvm": "1 1:1\n", "libffm": "1 1:1:1\n"}[name]
    path = write(good * 2 + line + "\n" + good, "data")
    with pytest.raises(DataError, match=f"line 3: .*{re.escape(reason)}"):
        read(path, labelled=False)
    assert len(read(path, skip_bad_rows=True)) == 3


def test_ignored_and_new_namespaces(write, caplog):
    schema = infer(write("1 |a x |last x |junk x\n", "train.vw"), ignore=("junk",))
    [[known, new]] = items_of(read(write("1 |junk x |last x |new x\n", "test.vw"), schema))
    assert known == item(1, "x")
    assert new[1] not in (0, known[1])
    assert "namespaces or fields that the schema lacks" in caplog.text


def test_records_hold_a_mapping_for_each_namespace(write):
    path = write("1 |a x:0.5 7 |b null\n0 |b y:2\n", "data.vw")
    records = [
        {"a": {"x": 0.5, 7: 1, "z": 0}, "b": {"null": 1}, "click": 1},
        {"a": None, "b": {"y": 2}, "click": 0},
    ]
    assert_same(from_records(records, infer(path), labelled=True), read(path))
    with pytest.raises(DataError, match="column 'a': 'x' is not a mapping"):
        from_records([{"a": "x", "b": {}}], infer(path), labelled=False)


def test_a_comment_in_another_encoding_spoils_no_row(write):
    assert len(read(write(b"1 1:1\n# caf\xe9\n0 2:1\n", "data"))) == 2


def test_side_files(write):
    path = write("1 1:1\n0 1:2\n1 2:1\n", "rank.train")
    write("2\n1\n", "rank.train.query")
    write("1\n2\n3\n", "rank.train.weight")
    rows = read(path.parent, keep=["qid"])
    assert (rows.label.tolist(), rows.weight.tolist()) == ([1, 0, 1], [1, 2, 3])
    assert rows.text["qid"][0] == rows.text["qid"][1] != rows.text["qid"][2]
    write("2\n2\n", "rank.train.query")
    with pytest.raises(DataError, match="3 rows, but the sizes"):
        read(path)


def test_a_model_refuses_another_kind_of_file(write):
    libsvm, libffm = write("1 1:1\n", "a"), write("1 1:1:1\n", "b")
    with pytest.raises(DataError, match="trained on another format"):
        read(libffm, infer(libsvm))
    with pytest.raises(DataError, match="the model reads a table"):
        read(libsvm, schema_of(site="category"))
    with pytest.raises(SettingError, match="does not apply to sparse formats"):
        infer(libsvm, time="t")


def test_limits(write):
    with pytest.raises(DataError, match="fields or namespaces, and the limit"):
        infer(write("1 " + " ".join(f"{field}:1:1" for field in range(limits.FIELDS + 1)), "data"))
    with pytest.raises(DataError, match="line 1: there are more features than the limit"):
        infer(write("1" + " 1:1" * (limits.ITEMS + 1), "data"))


def test_the_peers_own_samples(datasets):
    for path in [*(datasets / "formats").iterdir(), datasets / "ranking/rank.test"]:
        assert len(read(path, labelled=False)) == sum(bool(line.strip()) for line in path.open()), path


@pytest.mark.parametrize("lines", ["1 3:0.5 7:1\n0 2:1\n", "1 0:3:0.5 1:7:1\n0 0:2:1\n"])
def test_commas_may_part_the_features_as_for_xlearn(lines, write):
    assert_same(read(write(lines.replace(" ", ","), "commas")), read(write(lines, "spaces")))


def test_words_after_a_colon_are_part_of_a_vowpal_wabbit_feature(write):
    path = write("1 |a url:http://x.org:80/p c:NA d:nan\n", "data.vw")
    kept = [(0, key, 1) for key in keys_of("url:http://x.org:80/p", "c:NA")]
    assert items_of(read(path)) == [kept]
    assert items_of(read(path, replace(infer(path), drops_missing_words=True))) == [kept[:1]]
