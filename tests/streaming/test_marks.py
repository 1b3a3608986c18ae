"""The index of marks, against a search through all of them."""

import zlib
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from ctr.streaming.bookmarks import Mark
from ctr.streaming.sources.marks import MarkIndex

TEXTS = st.text("ab", min_size=1, max_size=5).map(str.encode)


def log_of(text):
    return SimpleNamespace(first_bytes=lambda size: text[:size])


@given(st.lists(st.tuples(st.sampled_from("uvwxyz"), st.none() | TEXTS)), TEXTS)
def test_the_marks_of_all_the_files_that_a_file_starts_with_are_found(changes, text):
    marks, heads = {}, {}
    index = MarkIndex(marks)
    for line, (path, head) in enumerate(changes):
        heads[path] = head
        if head:
            index.put(path, Mark(len(head), zlib.crc32(head), line=line))
        else:
            marks.pop(path, None)
    expected = sorted(mark.line for path, mark in marks.items() if text.startswith(heads[path]))
    for searched in (index, MarkIndex(marks)):
        assert sorted(mark.line for mark in searched.matching(log_of(text))) == expected


def test_a_search_looks_at_no_other_files_marks():
    class Watched(dict):
        def get(self, path):
            looked_at.append(path)
            return self[path]

    looked_at = []
    heads = {str(number): b"click,id\n1,%d\n" % number for number in range(4000)}
    marks = Watched({path: Mark(len(head), zlib.crc32(head)) for path, head in heads.items()})
    assert MarkIndex(marks).matching(log_of(heads["1234"] + b"0,7\n")) == [marks["1234"]]
    assert looked_at == ["1234"]
