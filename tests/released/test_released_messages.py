import shutil
from pathlib import Path

import pytest

from ctr.errors import SettingError
from ctr.streaming import StreamSettings, stream

FILES = Path(__file__).with_name("v1")


def test_a_stored_join_is_described_by_its_settings(tmp_path):
    state = shutil.copytree(FILES / "joining", tmp_path / "state")
    with pytest.raises(SettingError, match=r"runs with `window='\d+s'`, `id='id'`, `time='timestamp'`\."):
        stream(FILES / "every-member.ctr", FILES / "events.jsonl", state, StreamSettings(window=7), threads=1)
