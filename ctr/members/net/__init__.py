"""A small network over the tokens' embeddings."""

from ctr.members.net.member import Net, NetSettings

__all__ = ["Net", "NetSettings"]
