"""The library's advice names Python's arguments. This gives it in the command line's spelling."""

import re

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_SPELLINGS = {
    rf"bounds=\(({_NUMBER}), ({_NUMBER})\)": r"--bounds \1 \2",
    r"\bbounds=None": "--unbounded",
    r"\bx / 255": "--divide 255",
    rf"\b(eps|levels)=({_NUMBER})": r"--\1 \2",
    r"\bdrop levels\b": "drop --levels",
    r'\bpreset="(\w+)"': r"--preset \1",
    r"\boverwrite=True": "--overwrite",
    r"\bfolder=": "--folder",
    r"^time_limit\b": "--time-limit",
    r"print\(report\.details\(\)\)": "--details",
    r"report\.to_html\(path\)": "--html FILE",
    r"\bpass (?=(?:goal|attacks|context)=)": "call jrb.evaluate in Python with ",
    r"\bPass (?=(?:goal|attacks|fast_gradient)=)": "Call jrb.evaluate in Python with ",
    r"\b(?:pass|use) (np\.moveaxis\(x[^)]*\)|x\.reshape\(.*?-1\)|x\[[^]]*\]|y > 0)": (
        r"save \1 in the data file"
    ),
}
"""Each pattern of advice, and what replaces it."""
_OUTPUT = r'\boutput="(\w+)"(?!\))'
"""Unless it ends a call, which is then Python that the user is to write."""


def for_command_line(text: str, *, takes_output: bool) -> str:
    """Replace each argument that has a flag with that flag.

    Args:
        text: A message or a report.
        takes_output: Whether `--output` applies. A model from Python declares its own.
    """
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return re.sub(_OUTPUT, r"--output \1", text) if takes_output else text
