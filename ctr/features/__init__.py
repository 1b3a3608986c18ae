"""From `Rows` to what the members learn from: tokens for the learners, a matrix for the trees."""

from ctr.features.encoder import Encoded, Encoder
from ctr.features.probing import Mode

__all__ = ["Encoded", "Encoder", "Mode"]
