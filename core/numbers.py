"""How scores and detected times are written. `counted` in errors.py writes counts."""

_TIME_DIGITS = 3  # milliseconds, as in subtitles


def format_score(score: float, signed: bool = False) -> str:
    """Two decimals, and no minus before a zero."""
    return f"{score:{'+' * signed}z.2f}"


def round_span(start: float, end: float, duration: float) -> tuple[float, float]:
    """Round a detected span to milliseconds. It stays within its video, and never becomes empty."""
    first, last = round(start, _TIME_DIGITS), round(end, _TIME_DIGITS)
    if last > duration:
        last = round(last - 10**-_TIME_DIGITS, _TIME_DIGITS)
    return (first, last) if first < last else (start, end)
