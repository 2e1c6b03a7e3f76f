"""Shade each token by the size of its set: the darker, the less sure the model was."""

from collections.abc import Sequence

from rich.text import Text

from croq.reports.console import plain
from croq.reports.drawing import write_html
from croq.storage import StrPath
from ncp_tokens.generation import Token

# The largest size of each shade, its name and its colour. Black text reads well on all.
SHADES = (
    (1, "1", "#ffffff"),
    (10, "2–10", "#fff5d6"),
    (100, "11–100", "#ffdf8e"),
    (1000, "101–1,000", "#ffb35c"),
    (float("inf"), "over 1,000", "#f97d58"),
)


def colour(size: float) -> str:
    return next(shade for most, _, shade in SHADES if size <= most)


def shaded(token: Token) -> Text:
    return plain(token.text, f"#000000 on {colour(token.set_size)}")


def legend() -> Text:
    keys = (plain(f" {name} ", f"#000000 on {shade}") for _, name, shade in SHADES)
    return Text.assemble("Tokens in the set: ", *keys)


def write_page(path: StrPath, title: str, about: str, prompt: str, tokens: Sequence[Token]) -> None:
    write_html(
        path,
        "ncp_tokens/shaded.html.jinja",
        title=title,
        headline=[about],
        holds=True,
        plots={},
        sections=[],
        prompt=prompt,
        tokens=tokens,
        shades=SHADES,
        colour=colour,
    )
