"""Feature encoding, which turns `Rows` into tokens for the learners and a matrix for the trees."""

from ctr.features.block import Block, Context, register_block
from ctr.features.encoder import Encoded, Encoder
from ctr.features.settings import FeatureSettings
from ctr.features.tokens import Tokens

__all__ = ["Block", "Context", "Encoded", "Encoder", "FeatureSettings", "Tokens", "register_block"]
