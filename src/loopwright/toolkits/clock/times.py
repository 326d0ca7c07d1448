"""Parses dates, times and durations in natural language, optionally followed by a location."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

from dateutil import parser
from dateutil.relativedelta import relativedelta, weekday

from loopwright.errors import ToolError
from loopwright.toolkits.clock.locations import Location, check_length, resolve_location

_MAX_WORD_COUNT = 20
_TIMESTAMP_PATTERN = re.compile(
    r"(?P<date>\d{4}-?\d\d-?\d\d)(?P<clock>[T ]\d[\d:.]*)? ?"
    r"(?P<offset>Z\b|[+-]\d[\d:]*)(?P<place>.*)"
)
_ATTACHED_OFFSET_PATTERN = re.compile(r"(?<=:\d\d)(?=Z\b|[+-]\d)")
_RELATIVE_TIME_PATTERN = re.compile(r"(.+? (?:after|before|from)) (.+)", re.IGNORECASE)
_TIME_PATTERN = r"\d\d?(?::\d\d(?: ?[ap]m)?| ?[ap]m)"
_RANGE_PATTERN = re.compile(
    rf"{_TIME_PATTERN}(?:[-–]| [-–] | to | until )\d\d?(?![\d/.-]| [a-z]{{3}})(?::\d\d)?"
    rf"|(?<![\d/.:-])\d\d?[-–]{_TIME_PATTERN}"
    rf"|{_TIME_PATTERN}(?:[-–, ]|to|and)+(?<! -){_TIME_PATTERN}",
    re.IGNORECASE,
)
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_WEEKDAY_PATTERN = re.compile(
    rf"\b(?:(next|last|this|coming) )*({'|'.join(_WEEKDAYS)})(?:s|nes|rs?|ur)?(?:day)?\b\.?"
)
_DAY_PART_PATTERN = re.compile(r"\b(?:in +|at |this )?(morning|afternoon|evening|night)\b")
# Text that matches this pattern is part of an invalid date, even if a town has that name.
_DATE_WORD_PATTERN = re.compile(
    r"\d|(march|may|august|of|at|on|[ap]m),?( \d|$)|\w+ \d\d?\b"
    r"|(jan|feb|mar|apr|june?|july?|aug|sept?|oct|nov|dec)\W*$"
    r"|.*\b(next|last|this|first|every|before|after|week|month|year)\b",
    re.IGNORECASE,
)
_RELATIVE_DAYS = {
    "day after tomorrow": 2, "day before yesterday": -2, "tomorrow": 1, "yesterday": -1,
    "today": 0,
}  # fmt: skip
_RELATIVE_DAY_PATTERN = re.compile("|".join(_RELATIVE_DAYS))
_NUMBER_WORDS = {
    "a": 1, "an": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7,
    "eight": 8, "nine": 9, "ten": 10, "eleven": 11, "twelve": 12, "half an": 0.5,
}  # fmt: skip
_QUANTITY_PATTERN = re.compile(
    rf"(\d+(?:\.\d+)?|\b(?:{'|'.join(_NUMBER_WORDS)})\b)[ -]?"
    r"(year|month|week|day|hour|hr|h|minute|min|m|second|sec)s?(?![a-z])"
)
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DURATION_SUBSTITUTIONS = {
    r"(?<=\d),(?=\d{3})": "",
    r"^(minus |−)": "-",
    r"^pt(?=\d)": "",
    r"(\w+) and a half (hour|day)s?": r"\1 \2 0.5 \2",
    r"(hour|day)s? and a half": r"\1 0.5 \1",
    r"tomorrow at this time|this time tomorrow": "1 day",
}
# Rewrites of expressions that dateutil does not parse, applied in order to lower-case text.
_SUBSTITUTIONS = {
    r"[’']|\bthe\b": "",
    r"end of +(this )?year$": "1 january next year",
    r"\btonight\b": "today night",
    r"\blast night\b": "yesterday night",
    r"^(?=.*\b(eve|today)\b)(.*)\bmidnight\b": r"\2 24:00",
    r"\bmidnight\b": "00:00",
    r"\b(12 ?)?(noon|midday)\b": "12:00",
    r"(?<![\d.:])(\d\d?)\.(\d\d ?[ap]\.?m)": r"\1:\2",
    r"(\d) ?oclock": r"\1:00",
    r"christmas eve": "24 december",
    r"(next )?christmas( day)?": "25 december",
    r"new years eve": "31 december",
    r"(next )?new years?( day)?": "1 january",
    r"halloween": "31 october",
    r"valentines day": "14 february",
}


class LocalTime(NamedTuple):
    """A parsed `value`, naive if `location` is None. `has_time` is false for a bare date."""

    value: datetime
    location: Location | None
    has_time: bool = True


class Duration(NamedTuple):
    """`calendar` units, which keep the time of day across a DST change, and `elapsed` time."""

    calendar: relativedelta
    elapsed: timedelta = timedelta()


class _Expression(NamedTuple):
    """An `offset` from now, a date unless `has_time`. An underspecified one recurs by `period`."""

    offset: Duration
    has_time: bool = True
    period: relativedelta | None = None
    weekday_index: int | None = None  # The weekday that the text states, with 0 for Monday.
    extra_days: int = 0  # 1 for a time after the end of the stated day, such as 24:00.


def parse_time(text: str, default_location: str = "", after: datetime | None = None) -> LocalTime:
    """Parse `text`. Raise ToolError if it is invalid or ambiguous.

    Args:
        text: An ISO 8601 timestamp, or a date and time in words.
        default_location: The location to use if `text` has no offset or location.
        after: If `text` omits the year or date, return its first occurrence from this time on.
    """
    check_length(text)
    try:
        result = _parse_local_time(" ".join(text.split()), default_location, after)
        if not 1 < result.value.year < 9998:  # Zone conversions must not overflow.
            raise ValueError("the year must be from 2 to 9997")
    except (ValueError, OverflowError) as error:
        raise ToolError(f"{text!r} is not a valid date and time: {error}.") from None
    return result


def _parse_local_time(text: str, default_location: str, after: datetime | None) -> LocalTime:
    if (match := _RELATIVE_TIME_PATTERN.fullmatch(text)) and (offset := parse_duration(match[1])):
        start = _parse_local_time(match[2], default_location, after)
        has_time = start.has_time or bool(offset.elapsed)
        return LocalTime(_add_offset(start.value, offset), start.location, has_time)
    spaced_text = _ATTACHED_OFFSET_PATTERN.sub(" ", text)
    if match := _TIMESTAMP_PATTERN.fullmatch(spaced_text):
        return _parse_timestamp(match)
    if _RANGE_PATTERN.search(text):
        raise ValueError('send one time, not a range, and write an offset like "UTC-5"')
    expression, location = _split_expression(spaced_text)
    location = location or (resolve_location(default_location) if default_location else None)
    now = datetime.now(location.zone if location else None).replace(microsecond=0)
    calendar = expression.offset.calendar
    if calendar.hour is None:  # "now", "in 2 hours" and "3 days ago".
        if not (location or calendar):
            location, now = Location("UTC", UTC), now.astimezone(UTC)
        has_time = bool(expression.offset.elapsed) or not calendar
        return LocalTime(_add_offset(now, expression.offset), location, has_time)
    if after:
        after = after.astimezone(now.tzinfo) if now.tzinfo else after.replace(tzinfo=None)
    value = _find_occurrence(expression, now, after if expression.period else None)
    if location and expression.has_time:
        _check_unambiguous(value, location)
    return LocalTime(value.replace(fold=0), location, expression.has_time)


def _find_occurrence(expression: _Expression, now: datetime, after: datetime | None) -> datetime:
    """Return the first existing time, not before `after`, that matches `expression` at `now`."""
    calendar, period = expression.offset.calendar, expression.period or relativedelta()
    for index in range(9):  # Leap years are at most 8 years apart.
        day = (after or now).replace(microsecond=0) + period * index + calendar
        value = day + timedelta(days=expression.extra_days)
        if calendar.day not in (None, day.day):  # relativedelta clamps 29 February.
            continue
        if after and value < after and (expression.has_time or value.date() < after.date()):
            continue
        if expression.weekday_index not in (None, day.weekday()):
            raise ValueError(f"{day.date()} is a {day:%A}. Ask the user which day is correct")
        return value
    raise ValueError("that year has no such day")


def is_time_of_day(text: str) -> bool:
    """Return whether `text` is a time such as "7:30 am" or "noon", with no day or location."""
    expression = _parse_expression(text)
    return expression is not None and expression.period == relativedelta(days=1)


def parse_duration(text: str) -> Duration | None:
    """Parse text such as "2 hours 30 minutes" or "3 days ago". Return None for other text."""
    check_length(text)
    text = text.lower().strip()
    for pattern, replacement in _DURATION_SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    quantities = _QUANTITY_PATTERN.findall(text)
    remainder = _QUANTITY_PATTERN.sub(" ", text)
    stop_word_pattern = (
        r"-?([\s,+]|\b(in|and|from( now| today)?|later|after|ago|before|earlier)\b)*"
    )
    if not quantities or not re.fullmatch(stop_word_pattern, remainder):
        return None
    sign = -1 if re.search("^-|ago|before|earlier", text) else 1
    calendar, elapsed = relativedelta(), timedelta()
    for number, unit in quantities:
        amount = sign * float(_NUMBER_WORDS.get(number, number))
        if unit in ("year", "month", "week", "day"):
            calendar += relativedelta(**{f"{unit}s": amount})  # type: ignore[arg-type]
        else:
            elapsed += timedelta(seconds=amount * _UNIT_SECONDS[unit[0]])
    return Duration(calendar, elapsed)


def _add_offset(start: datetime, offset: Duration) -> datetime:
    """Return `start` plus `offset`. Elapsed time is added in UTC, to count DST transitions."""
    value = start + offset.calendar if offset.calendar else start
    if value.tzinfo is None:
        return value + offset.elapsed
    return (value.astimezone(UTC) + offset.elapsed).astimezone(value.tzinfo)


def _parse_timestamp(match: re.Match[str]) -> LocalTime:
    # Without a time of day, fromisoformat would parse the offset as one.
    local_text = match["date"] + (match["clock"] or "T00:00")
    value = datetime.fromisoformat(local_text + match["offset"])
    if not match["place"]:
        zone = timezone(value.utcoffset() or timedelta())
        return LocalTime(value, Location(str(zone), zone))
    location = resolve_location(match["place"])
    local_value = value.astimezone(location.zone)
    if local_value.utcoffset() != value.utcoffset():
        raise ToolError(
            f"{location.name} does not have the offset {match['offset']} on that date. Call again "
            f'without the offset: "{value:%Y-%m-%dT%H:%M:%S} {match["place"].strip()}".'
        )
    return LocalTime(local_value, location)


def _split_expression(text: str) -> tuple[_Expression, Location | None]:
    """Parse `text`, whose location is the fewest consecutive words that are not a time."""
    words = text.split()
    location_error = None
    if len(words) <= _MAX_WORD_COUNT:
        if expression := _parse_expression(text):
            return expression, None
        for word_count in range(1, len(words)):
            for start in reversed(range(len(words) - word_count + 1)):
                location_text = " ".join(words[start : start + word_count])
                time_text = " ".join(words[:start] + words[start + word_count :])
                # Otherwise "Easter 2030" would be 1 January on Easter Island.
                if time_text.isdigit() or _DATE_WORD_PATTERN.match(location_text):
                    continue
                if expression := _parse_expression(time_text):
                    try:
                        return expression, resolve_location(location_text)
                    except ToolError as error:
                        location_error = location_error or error
    raise location_error or ToolError(
        f'{text!r} is not a valid date and time. Write it like "now", "5pm", "tomorrow at 09:30" '
        'or "20 March 2030 at 3pm", with the name of the month.'
    )


def _parse_expression(text: str) -> _Expression | None:
    text = text.lower().strip(" ,")
    if re.fullmatch(r"(right )?now|(the )?current( date| time)?", text):
        return _Expression(Duration(relativedelta()))
    if duration := parse_duration(text):
        return _Expression(duration)
    for pattern, replacement in _SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    text, extra_days = re.subn(r"(?<![\d:])24:00", "00:00", text)
    if part_match := _DAY_PART_PATTERN.search(text):
        text = re.sub(r"(^|\bat )(\d\d?)(?= *(,|$|on|today|tomorrow|at|in|this))", r"\1\2:00", text)
        text = text.replace(part_match[0], " ")
    offset, period, weekday_index = relativedelta(), relativedelta(days=1), None
    if weekday_match := _WEEKDAY_PATTERN.search(text):
        direction = {"next": 1, "last": -1}.get(weekday_match[1], 0)
        weekday_index = _WEEKDAYS.index(weekday_match[2])
        offset = relativedelta(days=direction, weekday=weekday(weekday_index, direction or 1))
        period = relativedelta(weeks=0 if direction else 1)
        text = text.replace(weekday_match[0], " ")
    if day_match := _RELATIVE_DAY_PATTERN.search(text):
        offset, period = relativedelta(days=_RELATIVE_DAYS[day_match[0]]), relativedelta()
        text = text.replace(day_match[0], " ")
    if year_match := re.search("(next|last|this) year", text):
        offset += relativedelta(years={"next": 1, "last": -1, "this": 0}[year_match[1]])
        text = text.replace(year_match[0], " ")
    text, has_day = text.strip(" ,"), bool(weekday_match or day_match)
    fields = {} if (has_day or year_match) and text in ("", "on") else _parse_fields(text)
    if fields is None or _WEEKDAY_PATTERN.search(text):
        return None
    if "month" in fields or "year" in fields or year_match:  # A date overrides the name of a day.
        if has_day and "day" not in fields:
            raise ValueError("state the day of the month")
        fields = {"month": 1, "day": 1} | fields
        offset = relativedelta(years=offset.years)
        period = relativedelta(years=0 if "year" in fields or year_match else 1)
        has_day = True
    elif "day" in fields:
        return None  # A bare number could be a day or an hour.
    if part_match:
        if "hour" not in fields:
            raise ValueError(f'replace "{part_match[1]}" with a time, such as "at 8pm"')
        if part_match[1] == "night" and fields["hour"] in (0, 1, 2, 3, 4, 5, 12):
            fields["hour"], extra_days = fields["hour"] % 12, int(has_day)
        elif part_match[1] != "morning" and fields["hour"] < 12 and not re.search(r"a\.?m", text):
            fields["hour"] += 12
    midnight = {"hour": 0, "minute": 0, "second": 0}
    offset += relativedelta(**midnight | fields)  # type: ignore[arg-type]
    return _Expression(Duration(offset), "hour" in fields, period, weekday_index, extra_days)


def _parse_fields(text: str) -> dict[str, int] | None:
    """Return the fields that `text` specifies: those that do not depend on dateutil's defaults."""
    is_numeric = bool(re.search(r"(?<![\d/.-])\d\d?([/.-])\d\d?\1\d", text))
    with suppress(ValueError, OverflowError):
        first = parser.parse(text, default=datetime(2000, 1, 1, 0, 0, 0))
        # 03/04/2030 is rejected, because the day-first and month-first readings differ.
        second = parser.parse(text, default=datetime(2004, 3, 3, 1, 1, 1), dayfirst=is_numeric)
        names = ("year", "month", "day", "hour", "minute", "second")
        fields = {name: getattr(first, name) for name in names}
        fields = {name: value for name, value in fields.items() if value == getattr(second, name)}
        if "year" in fields and not is_numeric and str(first.year) not in text:
            return None  # dateutil parses "March 45" as March 2045.
        if "year" in fields and "month" not in fields and first.year < 1900:
            return None  # "1500" is more likely a time of day.
        if fields and not first.tzinfo and (not is_numeric or "month" in fields):
            return fields
    return None


def _check_unambiguous(value: datetime, location: Location) -> None:
    first, second = value.replace(fold=0), value.replace(fold=1)
    first_offset, second_offset = (time.utcoffset() or timedelta() for time in (first, second))
    if first_offset != second_offset:
        problem = "does not exist" if first_offset < second_offset else "occurs twice"
        raise ToolError(
            f"{value:%H:%M} on {value:%Y-%m-%d} {problem} in {location.name}, because the "
            f"clocks change. Tell the user, or call again with {first.isoformat()} or "
            f"{second.isoformat()}."
        )
