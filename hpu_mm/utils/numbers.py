"""Formats byte counts, and divides integers with rounding up."""


def format_bytes(size: int) -> str:
    """Formats a number of bytes in the largest binary unit that fits, up to GiB, such as "1.50 GiB"."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.2f} {unit}"
    return f"{size} B"


def cdiv(dividend: int, divisor: int) -> int:
    """Divides two integers, and rounds the quotient up."""
    return -(-dividend // divisor)
