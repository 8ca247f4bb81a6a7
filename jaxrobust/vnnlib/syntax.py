"""A VNN-LIB file as nested lists of words, each with its line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxrobust.errors import InputError

MOST_BYTES = 64 << 20
MOST_DEPTH = 64
_TOKEN = re.compile(r"[()]|[^\s()]+")
_SHOWN = 40


class Form(NamedTuple):
    """A word, or else a list in parentheses."""

    line: int
    word: str
    parts: list["Form"]

    @property
    def head(self) -> str:
        """A list's first word."""
        return self.parts[0].word if self.parts else ""

    @property
    def arguments(self) -> list["Form"]:
        """The rest of a list."""
        return self.parts[1:]

    def __str__(self) -> str:
        return ascii((self.word or f"({self.head} ...)")[:_SHOWN])


class PropertyError(InputError):
    """A fault at one line of a property."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


def read_text(path: Path) -> str:
    """A file's text. Bytes that are not UTF-8 do no harm in a comment."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.")
    if b"\0" in data:
        raise InputError(f"{path} is not UTF-8 text. Decompress it, or save it as UTF-8.")
    return data.decode("utf-8-sig", "replace")


def commands(text: str) -> Iterator[Form]:
    """The outermost lists, in order."""
    opened: list[Form] = []
    for line, content in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        for token in _TOKEN.findall(content.partition(";")[0]):
            if token == "(":
                opened.append(Form(line, "", []))
                if len(opened) > MOST_DEPTH:
                    raise PropertyError(line, f"lists are nested more than {MOST_DEPTH} deep.")
            elif not opened:
                stray = Form(line, token, [])
                raise PropertyError(
                    line, f"{stray} is outside any command. A comment starts with ;"
                )
            elif token != ")":
                opened[-1].parts.append(Form(line, token, []))
            elif len(opened) > 1:
                opened[-2].parts.append(opened.pop())
            else:
                yield opened.pop()
    if opened:
        raise PropertyError(opened[0].line, "a parenthesis that opens here is never closed.")
