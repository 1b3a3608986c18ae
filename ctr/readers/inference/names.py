"""Every word by which a column's name hints at what it holds.

A hint only breaks a tie between readings that the values leave open, so a renamed column is read alike.
"""

import re
from enum import StrEnum

PANDAS_INDEX = r"Unnamed: \d+|__index_level_\d+__"
"""A regular expression for the names that pandas gives to an index in a file."""


class Hint(StrEnum):
    """What a name may suggest. Each value is a regular expression for one whole word of the name."""

    ID = r"ids?|g?uu?id|idx|index|key|no|nr|code|hash|token|zip|ip|cat(egory|egorical)?|(user|item|row|bid)id"
    REQUEST = r"(req(uest)?|sess(ion)?|imp(ression)?|auction|visit|pageview|query|search|srch)(id)?|[sq]id"
    LASTING_ID = r"(user|customer|member|visitor|account|device|cookie|ip|item|product|article|ad|url)(id)?"
    QUANTITY = r"age|price|bid|cost|amount|count|total|days|seconds|length|size|depth|score|n|num"
    DURATION = r"duration|length|elapsed|dwell|watch(ed)?|spent|away|since|runtime|delay|wait|age"
    VERSION = r"version|ver|build|release|sdk|firmware|osv"
    TIME = r".*(time|stamp|date)|ts|dt|at|hour|day|epoch|created|updated|when|utc|t"
    DATE = r".*(date|day|when).*"
    HOUR = r".*hour.*"
    EVENT_TIME = r"imp|impr.*|event|req|request.*|shown|served?|log|logged|view|viewed|bid|ts|timestamp"
    OTHER_TIME = (
        r"birth.*|born|dob|sign(ed)?(up)?|regist.*|joined|publi[sc].*|releas.*|launch.*|expir.*|deadline"
        r"|install.*|first|last|prev.*|next|since|until|campaign|account|updated|modified|ingest.*|export.*"
    )
    """The time of a user, an item, a campaign or the export, rather than of the event."""
    OUTCOME = r"ctr|clicks?|cost|spen[dt]|e?cp[acmv]|conv(ersions?)?|cvr|revenue|roas|interactions?|results?"
    """A figure that an ad platform works out from the clicks."""
    PROPENSITY = r"propensity|pscore"
    KNOWN_BEFORE = r"max|bid|target|budget|cap|hist.*|past|prev.*|prior|last|lag.*|expected|pred.*"

    def is_in(self, name: str) -> bool:
        """Return whether any word of the name gives this hint."""
        return any(re.fullmatch(self, word) for word in words(name))

    def ends(self, name: str) -> bool:
        """Return whether the name's last word gives this hint, as in `user_id` but not `id_count`."""
        return any(re.fullmatch(self, word) for word in words(name)[-1:])


def words(name: str) -> list[str]:
    """Split a name in snake or camel case into lower-case words, leaving out digits.

    >>> words("userID_hash2")
    ['user', 'id', 'hash']
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_pandas_index(name: str) -> bool:
    """Return whether this is what pandas calls the index that it has written to a file."""
    return bool(re.fullmatch(PANDAS_INDEX, name))
