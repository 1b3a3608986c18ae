"""A model's encoded features as text, for users who keep their own learner."""

from ctr.export.history import History
from ctr.export.text import Format
from ctr.export.writing import Exported, export

__all__ = ["Exported", "Format", "History", "export"]
