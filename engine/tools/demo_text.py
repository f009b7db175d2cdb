"""English text that every Python has: the prose of its own documentation."""

import re
from pydoc_data.topics import topics


def python_prose() -> str:
    paragraphs = (part for text in dict.fromkeys(topics.values()) for part in text.split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z][a-z]* [^|=]{80,}\Z", part))
    return "\n".join(dict.fromkeys(line for line in prose if line.isascii())) + "\n"
