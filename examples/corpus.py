"""Real English text that needs no download: the language reference that ships with Python."""

import re
from pydoc_data.topics import topics


def sentences(count: int) -> list[list[str]]:
    """Up to `count` different sentences of 5 to 24 lower-case words."""
    text = " ".join(topics.values()).lower()
    split = (tuple(re.findall(r"[a-z]+", sentence)) for sentence in re.split(r"\.\s", text))
    return [list(words) for words in dict.fromkeys(split) if 5 <= len(words) <= 24][:count]


def characters(width: int) -> list[list[int]]:
    """The text as rows of `width` ASCII codes."""
    codes = " ".join(" ".join(topics.values()).split()).encode("ascii", "replace")
    return [list(codes[i : i + width]) for i in range(0, len(codes) - width, width)]
