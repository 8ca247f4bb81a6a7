"""A report is made to be shared, so it names files without the folders that they are in."""

import copy
import dataclasses
import os
import re
from pathlib import PurePath
from typing import Any

_ROOT = r"(?:(?<=file://)|(?<![\w/\\.:~)\]]))(?:[A-Za-z]:|~)?[/\\]"
_LINE = r"\.(?:py|pyx|ipynb):\d"
_FOLDERS_OF_A_SOURCE_LINE = re.compile(
    rf"{_ROOT}(?:(?!\s)[^/\\:\n]+(?<!\s)[/\\]+)+(?=[^/\\:\n]+{_LINE})"
    rf"|(?<![^\s'\"(])(?:[^\s/\\'\"(]+[/\\])+(?=[^\s/\\:]+{_LINE})"
)
"""An absolute path may have spaces. A relative one can be told from prose only without any."""
_ABSOLUTE = re.compile(rf"{_ROOT}(?=[^\s/\\])")
_PARTS = re.compile(r"[^/\\\n]*[/\\]")
_REST = re.compile(r"(?:[^\s/\\'\"]+[/\\]+)*")
_NAME_ENDS = re.compile(r"(?=[\s'\")\],;:]|\.?$|\.\s)")
_LONGEST_NAME = 255
_A_FOLDER = "(a folder)"


def without_folders(value: Any) -> Any:
    """The same text, record or container, with each path in it cut down to the file's name."""
    if type(value) is str or isinstance(value, PurePath):
        return _without_local_folders(_FOLDERS_OF_A_SOURCE_LINE.sub("", str(value)))
    if type(value) is dict:
        return {name: without_folders(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_folders, value))
    if hasattr(value, "_make"):
        return value._make(map(without_folders, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, without_folders(getattr(value, field.name)))
    return value


def _without_local_folders(text: str) -> str:
    """Only the file system can tell a path with spaces from prose, or any path from a URL's."""
    position = 0
    while root := _ABSOLUTE.search(text, position):
        start = root.start()
        end = root.end()
        while (part := _PARTS.match(text, end)) and _is_folder(text[start : part.end()]):
            end = part.end()
        ends = (each.start() for each in _NAME_ENDS.finditer(text, end + 1, end + _LONGEST_NAME))
        folder_end = max((each for each in ends if _is_folder(text[start:each])), default=None)
        if folder_end is not None:  # Its own name may be the user's.
            text = text[:start] + _A_FOLDER + text[folder_end:]
        elif (end > root.end() or root[0].startswith("~")) and (rest := _REST.match(text, end)):
            text = text[:start] + text[rest.end() :]
        position = start + 1
    return text


def _is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112 (these never raise)
