"""Exports a model's encoded features as libffm, libsvm or Vowpal Wabbit text, for use in other learners."""

from ctr.export.history import History
from ctr.export.text import Format
from ctr.export.writing import Exported, export

__all__ = ["Exported", "Format", "History", "export"]
