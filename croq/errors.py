"""The error that bad input raises."""

from importlib.util import find_spec
from textwrap import shorten


class CroqError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


def excerpt(text: object, width: int = 60) -> str:
    """Quote the start of a user's text for a message."""
    flat = " ".join(str(text).split())
    return repr(flat if len(flat) <= width else flat[: width - 1] + "…")


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error."""
    return shorten(str(error).strip().partition("\n")[0], 300) or type(error).__name__


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise CroqError(
            f'{feature} needs the {extra!r} extra. In croq\'s folder, run: pip install ".[{extra}]"'
        )
