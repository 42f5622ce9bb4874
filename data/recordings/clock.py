"""Which columns tell the time, and whether it passes evenly."""

import re
import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from latentbench.data.recordings import cells
from latentbench.data.recordings.table import Table
from latentbench.errors import UsageError

#: The share of a step by which times may jitter. It allows for rounding, and for months.
TOLERANCE = 0.25
DAY = 86_400.0

_UNIT = r"(?: (?:in )?(?:[mnuµμ]?s|m?secs?|(?:milli)?seconds?|min|minutes?|h|hours?|days?|utc))?"
_TIME = (
    r"(?:(?:elapsed|unix|frame|sample|relative|local|utc) ?)?"
    rf"(?:date ?time|time ?stamps?|times?|time ?vec|dates?|zeit|datum|temps|tiempo|fecha){_UNIT}"
)
_COUNT = (
    r"(?:sub ?frame|frames?|samples?|(?:time ?)?steps?|time ?point|index|idx|row)"
    r"(?: ?(?:number|num|no|nr|index|idx|id|count))?|row index|unnamed 0|(?:.* )?coords"
)
#: Counts that no signal is ever named after.
_SURE_COUNTS = ("row index", "unnamed 0", "sub frame", "subframe")
#: Names that mean a time or a count of steps.
CLOCK_NAME = re.compile(f"{_TIME}|{_COUNT}")
#: Names that mean one only over numbers that keep rising: T may be a temperature.
LOOSE_NAME = re.compile(
    rf"(?:t|ts|tt|tvec|taxis|tout|elapsed|)(?:{_UNIT})|[mn]?s|secs?|seconds|id|no|k|n"
)
CALENDAR = ("year", "month", "week", "day", "hour", "minute", "second")

#: The name of a clock, and each row's time by it.
type Reading = tuple[str, pd.Series]


def words_of(name: str) -> str:
    """A name in plain lower-case words, without any unit in brackets."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"\(.*\)|\[\D*\]", "", name).lower()))


def is_clock(name: str, column: pd.Series) -> bool:
    """For a column of numbers, of datetimes or of text."""
    if column.dtype.kind in "mM":
        return True
    words = words_of(name)
    if column.dtype.kind != "f":
        times = cells.share_matching(column, f"{cells.TIME_OF_DAY}|{cells.DATE}")
        return bool(re.fullmatch(_TIME, words)) or times > 0.5
    known = column.to_numpy()[np.isfinite(column.to_numpy())]
    changes = np.diff(known)
    whole = (known % 1 == 0).all()
    if re.fullmatch(_TIME, words) or words in _SURE_COUNTS or (words in CALENDAR and whole):
        return len(known) > 0
    if re.fullmatch(_COUNT, words):  # "steps" may be a pedometer's.
        return len(known) > 0 and bool(whole and _mostly(changes >= 0, 0.75))
    if not LOOSE_NAME.fullmatch(words_of(re.sub(r"[][()]", " ", name))):
        return False
    moves = changes[changes != 0]
    steady = _mostly(moves > 0, 0.8) or (len(moves) > 10 and (moves < 0).all())
    regular = len(moves) > 0 and _mostly(np.isclose(moves, np.median(moves), TOLERANCE, 0), 0.5)
    return len(moves) > 0 and bool((changes > 0).all() or (steady and regular))


def is_ramp(column: pd.Series) -> bool:
    changes = np.diff(column)
    return len(changes) > 3 and changes[0] > 0 and np.allclose(changes, changes[0], 0.01, 0)


def _mostly(holds: np.ndarray, share: float) -> bool:
    return bool(holds.sum() >= share * len(holds))


def step_numbers(
    table: Table, clocks: Mapping[str, pd.Series], sequence: pd.Series, *, fill_gaps: bool
) -> tuple[pd.Series, float | None]:
    """Each row's step within its sequence, and the time that a step takes, if that is known."""
    complaints = []
    for name, times in _readings(clocks):
        try:
            return _steps(table, name, times, sequence, fill_gaps)
        except UsageError as complaint:
            complaints.append((times.isna().sum(), complaint))
    if complaints:
        raise min(complaints, key=lambda pair: pair[0])[1]
    if clocks:
        table.notes.append("the times could not be read, so the rows are taken as evenly spaced")
    return sequence.groupby(sequence).cumcount(), None


def _steps(
    table: Table, name: str, times: pd.Series, sequence: pd.Series, fill_gaps: bool
) -> tuple[pd.Series, float | None]:
    as_is = "--time none takes the rows as evenly spaced"
    if times.isna().any():
        raise UsageError(
            f"{table.cell(name, times.isna())} holds no time; mend it or choose rows with --rows, "
            f"or {as_is}"
        )
    changes = times.groupby(sequence).diff()
    if (back := changes <= 0).any():
        raise UsageError(
            f"time repeats or goes back at {table.cell(name, back)}; sort the rows by time, or "
            f"name the column that tells sequences apart with --id, or {as_is}"
        )
    if changes.isna().all():
        return sequence * 0, None
    usual = changes.quantile(0.5, interpolation="lower")
    step = changes[changes.between(usual / 1.6, usual * 1.6)].mean()
    strides = (changes / step).fillna(1)
    jitter = (strides - (strides.round().clip(lower=1) if fill_gaps else 1)).abs()
    if (uneven := jitter > TOLERANCE).any():
        raise UsageError(
            f"uneven time steps: {table.cell(name, uneven)} comes {changes[uneven].iloc[0]:.6g} "
            f"after the step before, where the usual step is {usual:.6g}; resample the data, or "
            f"--fill-gaps inserts missing steps into whole gaps, or {as_is}"
        )
    inserted = int(strides.round().sum()) - len(strides)
    table.notes.append(
        f"time is {name!r}, in steps of {step:.6g}"
        + (f" give or take {jitter.max():.0%}" if jitter.max() > 0.01 else "")
        + (f", with {inserted} missing steps inserted" if inserted else "")
    )
    return strides.round().astype(int).groupby(sequence).cumsum() - 1, step


def _readings(clocks: Mapping[str, pd.Series]) -> list[Reading]:
    """The rows' times by the best clock, in seconds for dates: once for each way to read a date."""
    numbers = {name: column for name, column in clocks.items() if column.dtype.kind == "f"}
    calendar = {words_of(n): numbers[n] for n in numbers if words_of(n) in CALENDAR}
    counted = _counted({n: numbers[n] for n in numbers if words_of(n) not in CALENDAR})
    dates: list[Reading] = []
    of_day = None
    for name in (name for name in clocks if name not in numbers):
        if (seconds := _time_of_day(name, clocks[name])) is not None:
            of_day = of_day or (name, seconds)
        elif not dates:
            dates = [(name, _seconds(stamps)) for stamps in _dates(clocks[name])]
    if dates and "hour" in calendar and not of_day:
        of_day = dates[0][0], 3600 * calendar["hour"] + 60 * calendar.get("minute", 0)
    if not dates and {"year", "month"} <= calendar.keys():
        parts = pd.DataFrame({"day": 1, **calendar}).drop(columns="week", errors="ignore")
        dates = [(str(calendar["year"].name), _seconds(pd.to_datetime(parts, errors="coerce")))]
    if of_day:
        name, seconds = of_day
        midnights = [day // DAY for _, day in dates] or [(seconds.diff() < -DAY / 2).cumsum()]
        return [(name, DAY * days + seconds) for days in midnights]
    # A date that repeats only labels a session, whose own clock is a number.
    if dates and not (counted and dates[0][1].dropna().duplicated().any()):
        return dates
    return counted or (list(numbers.items()) if len(numbers) == 1 else [])


def _counted(numbers: Mapping[str, pd.Series]) -> list[Reading]:
    """The best of the clocks that are plain numbers, if any: a time before a count of frames."""
    times = [name for name in numbers if not re.fullmatch(_COUNT, words_of(name))]
    named = {words_of(name).replace(" ", ""): name for name in numbers}
    if not times and {"frame", "subframe"} <= named.keys():
        within = numbers[named["subframe"]]
        return [(named["frame"], numbers[named["frame"]] + within / (within.max() + 1))]
    surest = [name for name in times if re.fullmatch(_TIME, words_of(name))] or times or numbers
    finest = sorted(surest, key=lambda name: -numbers[name].nunique())[:1]
    return [(name, numbers[name]) for name in finest]


def _seconds(stamps: pd.Series) -> pd.Series:
    return (stamps - stamps.min().normalize()).dt.total_seconds()


def _time_of_day(name: str, column: pd.Series) -> pd.Series | None:
    if column.dtype.kind in "mM":
        return column.dt.total_seconds() if column.dtype.kind == "m" else None
    # "10.03.04" may be either, and is a date if its column says so.
    year = r"\d+" if re.search("dat|fecha|day", words_of(name)) else r"\d{4}"
    is_date = cells.share_matching(column, rf"\d+\.\d+\.{year}") > 0.5
    if is_date or not cells.share_matching(column, cells.TIME_OF_DAY) > 0.9:
        return None
    parts = column.str.extract(f"^{cells.TIME_OF_DAY}$")
    first, second, third = (parts[i].astype(float) for i in range(3))
    fraction = parts[3].str.replace(",", ".").astype(float).fillna(0)
    hours = first.where(parts[4].isna(), first % 12 + 12 * (parts[4].str.lower() == "pm"))
    seconds = 3600 * hours + 60 * second + third.fillna(0) + fraction
    # "01:30.50" is minutes and seconds, where "18.00.00" is a time of day.
    is_lap = column.str.fullmatch(r"\d+:\d\d[.,]\d+")
    lap = column.where(is_lap).str.replace(r"^\d+:", "", regex=True).str.replace(",", ".")
    return seconds.where(~is_lap, 60 * first + lap.astype(float))


def _dates(column: pd.Series) -> list[pd.Series]:
    """Month first and day first. Dates serve only to check the steps, so either may be right."""
    if column.dtype.kind == "M":
        return [column]
    if column.isna().all():
        return []
    first = column.dropna().iloc[0]
    with warnings.catch_warnings(action="ignore"):
        formats = {guess_datetime_format(first, dayfirst=order): order for order in (False, True)}
        if re.match(r"\d{4}-\d\d", first):
            ways = [("ISO8601", False)]
        else:
            ways = [(form, order) for form, order in formats.items() if form]
            ways = ways or [("mixed", False), ("mixed", True)]
        readings = [
            pd.to_datetime(column, format=form, dayfirst=order, utc=True, errors="coerce")
            for form, order in ways
        ]
    return [reading for reading in readings if reading.notna().mean() > 0.5]
