"""Sizes in bytes, as people type and read them."""

import re
from argparse import ArgumentTypeError
from fractions import Fraction

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def parse_size(text: str) -> int:
    """Return the bytes in "8", "64K" or "1.5GiB". The units are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.upper())
    nbytes = int(Fraction(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if not nbytes:
        raise ArgumentTypeError(
            f"{text!r} is not a size of a byte or more. Write one such as 8, 16K, 64M or 1G."
        )
    return nbytes


def format_size(nbytes: float) -> str:
    unit = max((unit for unit in _UNITS if _UNITS[unit] <= nbytes), key=_UNITS.__getitem__)
    return f"{nbytes / _UNITS[unit]:.4g} {unit}iB" if unit else f"{nbytes:g} B"
