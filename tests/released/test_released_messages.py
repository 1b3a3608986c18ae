import shutil
from pathlib import Path

import pytest

from ctr.errors import SettingError
from ctr.streaming import StreamSettings, stream

FILES = Path(__file__).with_name("v1")


def test_a_stored_join_is_described_by_its_settings(tmp_path):
    state = shutil.copytree(FILES / "joining", tmp_path / "state")
    join = r"`window='\d+s'`, `id='id'`, `time='timestamp'`, "
    join += "`row_event='impression'`, `positive_event='click'`"
    with pytest.raises(SettingError, match=rf"runs with {join}\."):
        stream(FILES / "every-member.ctr", FILES / "events.jsonl", state, StreamSettings(window=7), threads=1)
