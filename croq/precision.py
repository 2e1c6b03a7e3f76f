"""The names of number formats. The command line's help reads them, so this imports no library."""

from typing import Literal, TypeAlias

Dtype: TypeAlias = Literal["auto", "bfloat16", "float16", "float32"]
Quantisation: TypeAlias = Literal["4bit", "8bit", "int8", "fp8"]
