"""Tools for the current time in any time zone, and for arithmetic on dates and times.

They accept locations and dates in natural language and return formatted text, so that a model
only copies text. The tools' docstrings are part of the model's prompt. Small models choose
between tools by their examples.
"""

from datetime import UTC, datetime, timedelta

from loopwright.errors import ToolError
from loopwright.toolkits.clock.locations import Location, get_seasonal_offsets, resolve_location
from loopwright.toolkits.clock.times import is_time_of_day, parse_time
from loopwright.tools import tool


@tool(read_only=True, public=True)
def get_current_time(city: str) -> dict[str, str]:
    """Get the time, day, date and UTC offset right now in one city or country.

    Examples:
        What's the time in Oslo, and how long until 9 May in Lyon? -> {"city": "Oslo"}
        What day is it today? -> {"city": "local"}
    """
    location = resolve_location(city or "local")
    now = datetime.now(location.zone)
    day_part = "morning" if now.hour < 12 else "afternoon" if now.hour < 17 else "evening"
    return {
        "zone": str(location.zone),
        "time": now.isoformat(timespec="seconds"),
        "utc_offset": f"{now:%:z}",
        "in_words": f"{_format_time_of_day(now)} on {now:%A} {day_part}",
    }


@tool(read_only=True, public=True)
def count_time_until(when: str) -> str:
    """Count the hours and days from now until, or since, one date or time, with its place if any.

    Examples:
        How many days until May 9, 2033? -> {"when": "May 9, 2033"}
        My exam is in Lyon on 4 June at 7pm. How long until then? -> \
{"when": "4 June at 7pm in Lyon"}
        It ends at 2033-05-09T08:00:00+04:00. How many hours are left? -> \
{"when": "2033-05-09T08:00:00+04:00"}
    """
    now = datetime.now(UTC)
    end, _, has_time = parse_time(when, "local", after=now)
    hours, minutes = divmod(round(abs(end - now) / timedelta(minutes=1)), 60)
    duration = f"{_format_amount(hours, 'hours')} and {_format_amount(minutes, 'minutes')}"
    text = f"{duration} {'until' if end >= now else 'since'} {when}."
    if has_time:
        return text
    # The day count is not a conversion of `duration`, so a model must not combine the two.
    day_count = (end.date() - now.astimezone(end.tzinfo).date()).days
    return f"{text} On the calendar, that date is {_format_day_offset(day_count)}."


@tool(read_only=True, public=True)
def compare_time_zones(city_a: str, city_b: str, date: str = "now") -> str:
    """Get the time difference between two places: how far one is ahead of or behind the other.

    Examples:
        How many hours ahead of Oslo is Pune? -> {"city_a": "Pune", "city_b": "Oslo"}
    """
    location_a, location_b = resolve_location(city_a), resolve_location(city_b)
    value = _parse_date(date, city_a)
    hours = (_get_offset(value, location_a) - _get_offset(value, location_b)) / timedelta(hours=1)
    direction = "ahead of" if hours >= 0 else "behind"
    first_time, second_time = (
        _format_time_of_day(datetime.now(location.zone)) for location in (location_a, location_b)
    )
    date_suffix = "" if date in ("", "now") else f" on {date}"
    return (
        f"{location_a.name} (now {first_time}) is {_format_amount(abs(hours), 'hours')} "
        f"{direction} {location_b.name} (now {second_time}){date_suffix}."
    )


@tool(read_only=True, public=True)
def convert_time(when: str, to_city: str) -> str:
    """Convert a stated time, with its place and any date, to the time in another place.

    Examples:
        It's 5pm in Oslo. What time is it in Pune? -> {"when": "5pm in Oslo", "to_city": "Pune"}
        My exam is in Lyon on 4 June at 7pm. When is that in Cusco? -> \
{"when": "4 June at 7pm in Lyon", "to_city": "Cusco"}
    """
    source, location = parse_time(when, "local"), resolve_location(to_city)
    assert source.location
    result = source.value.astimezone(location.zone)
    label = f"{_format_time_of_day(source.value)} on {source.value:%A} in {source.location.name}"
    return f"{label} is {_format_time(result, location)}."


@tool(read_only=True, public=True)
def calculate_date_time(when: str, city: str) -> str:
    """Get the weekday, date and time of a moment in the past or future.

    Examples:
        What day of the week was 6 March 1974? -> {"when": "6 March 1974", "city": "local"}
        What time will it be in Cusco in 4 hours? -> {"when": "in 4 hours", "city": "Cusco"}
        What date is 9 days after 4 June? -> {"when": "9 days after 4 June", "city": "local"}
    """
    value, location, has_time = parse_time(when, city or "local")
    assert location
    if has_time:
        location = location if city in ("", "local") else resolve_location(city)
        return f"{when}: {_format_time(value.astimezone(location.zone), location)}."
    day_count = (value.date() - datetime.now(location.zone).date()).days
    return f"{when}: {_format_date(value)} ({_format_day_offset(day_count)})."


@tool(read_only=True, public=True)
def count_days_between(start: str, end: str) -> str:
    """Count the days between two stated dates.

    Examples:
        How many days from 4 June 2033 to 9 May 2034? -> \
{"start": "4 June 2033", "end": "9 May 2034"}
    """
    start_time = parse_time(start, "local")
    end_time = parse_time(end, "local", after=start_time.value)
    if start_time.has_time and end_time.has_time:
        raise ToolError("For times of day, call hours_between.")
    if (
        end_time.value.date() < start_time.value.date()
    ):  # A start without a year may be last year's.
        earlier_start = parse_time(start, "local", after=end_time.value - timedelta(days=365))
        start_time = (
            earlier_start
            if f"{earlier_start.value:%m-%d}" == f"{start_time.value:%m-%d}"
            else start_time
        )
    amount = _format_amount(abs((end_time.value.date() - start_time.value.date()).days), "days")
    return f"{amount} between {start} and {end}."


@tool(read_only=True, public=True)
def hours_between(iso_a: str, iso_b: str) -> float:
    """Count the hours between two times. Each is "now", or is followed by its city or offset.

    Examples:
        A trip leaves Lyon at 7pm on 4 June and reaches Pune at 9am on 5 June. How long is it? -> \
{"iso_a": "7pm on 4 June in Lyon", "iso_b": "9am on 5 June in Pune"}
        How many hours remain until 9 May in Lyon? -> {"iso_a": "now", "iso_b": "9 May in Lyon"}
    """
    start = parse_time(iso_a)
    end = parse_time(iso_b, after=start.value)
    texts = [text for text, time in ((iso_a, start), (iso_b, end)) if not time.location]
    if len(texts) == 2 and all(map(is_time_of_day, texts)):
        return round((end.value - start.value) / timedelta(hours=1), 2)
    if texts:
        raise ToolError(
            f"There is no place or offset in {' and '.join(map(repr, texts))}. Call again with "
            f"the city that the user named after each time, or else like '{texts[0]} local'."
        )
    # Subtracting two times in one zone would ignore a DST transition between them.
    return round((end.value.timestamp() - start.value.timestamp()) / 3600, 2)


@tool(read_only=True, public=True)
def get_utc_offset(city: str, date: str = "now") -> str:
    """Get one place's UTC offset, daylight saving status and next clock change."""
    location = resolve_location(city)
    value = _parse_date(date, city).astimezone(location.zone)
    offset = _get_offset(value, location)
    # tzdata's dst() is negative in winter for Ireland, so compare with the other season instead.
    is_daylight = offset > min(get_seasonal_offsets(location.zone, value.year))
    status = "is" if is_daylight else "is not"
    summary = (
        f"At {_format_time(value, location)}, the offset is UTC{value:%:z} ({location.zone}). "
        f"It {status} on daylight saving time."
    )
    noon = value.replace(hour=12)
    for day in (noon + timedelta(days=day_count) for day_count in range(367)):
        if day.timestamp() > value.timestamp() and _get_offset(day, location) != offset:
            direction = "forward" if _get_offset(day, location) > offset else "back"
            return f"{summary} The clocks next go {direction} on {_format_date(day)}."
    return f"{summary} The clocks do not change."


clock = (
    get_current_time,
    count_time_until,
    compare_time_zones,
    convert_time,
    calculate_date_time,
    count_days_between,
    hours_between,
    get_utc_offset,
)


def _parse_date(text: str, city: str) -> datetime:
    """Parse `text` in `city`. A bare date means noon, which follows any DST transition that day."""
    value, _, has_time = parse_time(text or "now", city)
    return value if has_time else value.replace(hour=12)


def _get_offset(value: datetime, location: Location) -> timedelta:
    return value.astimezone(location.zone).utcoffset() or timedelta()


def _format_amount(amount: float, unit: str) -> str:
    number = f"{amount:.2f}".rstrip("0").rstrip(".")
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}"


def _format_day_offset(day_count: int) -> str:
    if day_count == 0:
        return "today"
    return f"{_format_amount(abs(day_count), 'days')} {'ago' if day_count < 0 else 'from today'}"


def _format_time_of_day(value: datetime) -> str:
    return f"{value.hour % 12 or 12}:{value:%M} {'AM' if value.hour < 12 else 'PM'}"


def _format_date(value: datetime) -> str:
    return f"{value:%A}, {value.day} {value:%B %Y}"


def _format_time(value: datetime, location: Location) -> str:
    return f"{_format_time_of_day(value)} on {_format_date(value)} in {location.name}"
