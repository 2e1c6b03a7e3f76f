"""Show a number as a spreadsheet's format does, for the formats that options come in."""

import re
from decimal import Decimal, localcontext
from fractions import Fraction

# Padding, quoting and colour codes, and a currency symbol's locale.
_DECORATION = re.compile(r'[_*].|["\\]|\[\$|-[0-9A-Fa-f]+\]|\[[^$\]]*\]|\]')
_FIXED = re.compile(r"([^#0?]*)(#,##)?(0+)(?:\.(0+))?([^#0?,]*)")
_SCIENTIFIC = re.compile(r"0(?:\.(0+))?E\+0+")
_FRACTION = re.compile(r"(#\s+)?\?+/(\?+)")


def is_partial_date(number_format: str) -> bool:
    form = _DECORATION.sub("", number_format).lower()
    return ("d" in form) != ("y" in form)


def format_number(value: float, number_format: str) -> str | None:
    """Return None for any other format. A negative number always gets a minus sign."""
    form = _DECORATION.sub("", number_format.partition(";")[0]).strip()
    sign, size = "-" * (value < 0), abs(value)
    if match := _SCIENTIFIC.fullmatch(form):
        return f"{value:.{len(match[1] or '')}E}"
    if match := _FRACTION.fullmatch(form):
        fraction = Fraction(size).limit_denominator(10 ** len(match[2]) - 1)
        parts = divmod(fraction, 1) if match[1] else (fraction,)
        return sign + (" ".join(str(part) for part in parts if part) or "0")
    if match := _FIXED.fullmatch(form):
        before, thousands, whole, decimals, after = match.groups("")
        width = len(whole) + len(decimals) + bool(decimals)
        with localcontext(rounding="ROUND_HALF_UP"):
            number = Decimal(str(size)) * (100 if "%" in after else 1)
            return f"{sign}{before}{number:0{width}{thousands and ','}.{len(decimals)}f}{after}"
    return None
