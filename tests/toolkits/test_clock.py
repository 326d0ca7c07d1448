import subprocess
import sys
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from importlib.resources import files
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.toolkits.clock import (
    calculate_date_time,
    compare_time_zones,
    convert_time,
    count_days_between,
    count_time_until,
    get_current_time,
    get_utc_offset,
    hours_between,
)


def test_current_time_has_the_offset_of_the_city():
    start_time = datetime.now(UTC).replace(microsecond=0)
    result = get_current_time("Kathmandu")
    time = datetime.fromisoformat(result["time"])
    assert start_time <= time <= datetime.now(UTC)
    assert time.utcoffset() == timedelta(hours=5, minutes=45)
    assert result["in_words"].startswith(f"{time:%I:%M %p on %A} ".lstrip("0"))
    assert result["utc_offset"] == "+05:45"


@pytest.mark.parametrize(
    ("location", "zone"),
    [
        ("  SYDNEY ", "Australia/Sydney"),
        ("Sydney, Australia", "Australia/Sydney"),
        ("Sydney, New South Wales, Australia", "Australia/Sydney"),
        ("australia/sydney", "Australia/Sydney"),
        ("São Paulo", "America/Sao_Paulo"),
        ("newyork, U.S.A.", "America/New_York"),
        ("New York City", "America/New_York"),
        ("London, United Kingdom", "Europe/London"),
        ("St. John's", "America/St_Johns"),
        ("Port au Prince", "America/Port-au-Prince"),
        ("Buenos Aires", "America/Argentina/Buenos_Aires"),
        ("Calcutta", "Asia/Kolkata"),
        ("Mumbai", "Asia/Kolkata"),
        ("Bombay", "Asia/Kolkata"),
        ("Asia/Mumbai", "Asia/Kolkata"),
        ("San Francisco", "America/Los_Angeles"),
        ("NYC", "America/New_York"),
        ("München", "Europe/Berlin"),
        ("Lodz", "Europe/Warsaw"),
        ("東京", "Asia/Tokyo"),
        ("Cologne", "Europe/Berlin"),
        ("Mecca", "Asia/Riyadh"),
        ("Valencia", "Europe/Madrid"),
        ("Venice", "Europe/Rome"),
        ("St. Petersburg", "Europe/Moscow"),
        ("Paris", "Europe/Paris"),
        ("Paris, Texas", "America/Chicago"),
        ("Paris TX", "America/Chicago"),
        ("London, Ontario", "America/Toronto"),
        ("Sydney, Nova Scotia", "America/Glace_Bay"),
        ("Perth, Scotland", "Europe/London"),
        ("Perth, WA", "Australia/Perth"),
        ("Hyderabad, Pakistan", "Asia/Karachi"),
        ("Munich, Bavaria", "Europe/Berlin"),
        ("Hong Kong, China", "Asia/Hong_Kong"),
        ("Washington", "America/New_York"),
        ("Washington state", "America/Los_Angeles"),
        ("Georgia", "Asia/Tbilisi"),
        ("Atlanta, Georgia", "America/New_York"),
        ("California", "America/Los_Angeles"),
        ("Arizona", "America/Phoenix"),
        ("Tasmania", "Australia/Hobart"),
        ("Bali", "Asia/Makassar"),
        ("Goa", "Asia/Kolkata"),
        ("Canary Islands", "Atlantic/Canary"),
        ("China", "Asia/Shanghai"),
        ("the UK", "Europe/London"),
        ("Eastern", "America/New_York"),
        ("Pacific Time", "America/Los_Angeles"),
        ("IST", "UTC+05:30"),
        ("PDT", "UTC-07:00"),
        ("GMT+9", "UTC+09:00"),
        ("UTC-03:30", "UTC-03:30"),
        ("France", "Europe/Paris"),
        ("utc", "UTC"),
        ("Ontario", "America/Toronto"),
        ("Ontario, California", "America/Los_Angeles"),
        ("Georgia, US", "America/New_York"),
        ("Essex", "Europe/London"),
        ("Davis", "America/Los_Angeles"),
        ("Leon", "America/Mexico_City"),
        ("Montana", "America/Denver"),
        ("Montana, Bulgaria", "Europe/Sofia"),
        ("Wyoming", "America/Denver"),
        ("Wyoming, US", "America/Denver"),
        ("Wyoming, MI", "America/Detroit"),
        ("New Brunswick", "America/Moncton"),
        ("San Juan", "America/Puerto_Rico"),
        ("San Juan, Argentina", "America/Argentina/San_Juan"),
        ("Hanover", "Europe/Berlin"),
        ("Macedonia", "Europe/Skopje"),
        ("Trinidad", "America/Port_of_Spain"),
        ("Devon", "Europe/London"),
        ("Kent, UK", "Europe/London"),
        ("Crete, Nebraska", "America/Chicago"),
        ("Queenstown, New Zealand", "Pacific/Auckland"),
        ("Manhattan, NY", "America/New_York"),
        ("Australia/Newcastle", "Australia/Sydney"),
        ("Cochin", "Asia/Kolkata"),
        ("South Africa", "Africa/Johannesburg"),
        ("DC", "America/New_York"),
        ("L.A.", "America/Los_Angeles"),
        ("Eastern Time (US & Canada)", "America/New_York"),
    ],
)
def test_location_resolves_to_its_zone(location, zone):
    assert get_current_time(location)["zone"] == zone


# A higher-ranked location has the name of each of these zones' cities.
SHADOWED_ZONES = {
    "America/Argentina/San_Juan",
    "America/Indiana/Petersburg",
    "Antarctica/Davis",
    "Antarctica/Palmer",
    "Pacific/Norfolk",
}


def test_empty_city_is_the_local_zone():
    assert get_current_time("")["zone"] == get_current_time("local")["zone"]


def test_every_iana_zone_and_city_resolves():
    for zone in files("tzdata").joinpath("zones").read_text().split():
        assert get_current_time(zone)["time"][-6:] == datetime.now(ZoneInfo(zone)).isoformat()[-6:]
    for line in files("tzdata.zoneinfo").joinpath("zone.tab").read_text("utf-8").splitlines():
        if not line.startswith("#"):
            zone = line.split("\t")[2]
            city = zone.rpartition("/")[2].replace("_", " ")
            if zone not in SHADOWED_ZONES:
                assert get_current_time(city)["zone"] == zone


@pytest.mark.parametrize(
    ("location", "expected_message"),
    [
        ("Cambridge", "Cambridge, United Kingdom"),
        ("Paris, Narnia", "Paris, France .* Paris, TX"),
        ("Paris, Japan", "Unknown place"),
        ("Europe/Mumbai", "Unknown place"),
        ("Australia", "Australia/Perth"),
        ("GMT+99", "IANA"),
        ("Newcastle", "Australia/Sydney.*Europe/London"),
        ("Queenstown", "Pacific/Auckland"),
        ("Bethlehem", "Asia/Hebron"),
        ("Norfolk", "Europe/London.*America/New_York"),
        ("Kent", "Europe/London"),
        ("Palmer", "America/Anchorage"),
        ("WA", "Australia/Perth"),
        ("Tokyo, London", "Asia/Tokyo.*Europe/London"),
        ("../../etc/passwd", "IANA"),
    ],
)
def test_unknown_or_ambiguous_location_raises_an_error(location, expected_message):
    with pytest.raises(lw.ToolError, match=expected_message):
        get_current_time(location)


@pytest.mark.parametrize(
    "end",
    [
        "2030-01-02T00:00:00+09:00",
        "2030-01-01T15:00Z",
        "2030-01-01 15:00:00 UTC",
        "2030-01-02T00:00 Tokyo",
        "2030-01-02 in Tokyo, Japan",
        "2030-01-02T00:00:00 +09:00",
        "2030-01-02T00:00:00+09:00[Asia/Tokyo]",
        "2030-01-02+09:00",
        "20300102T000000+0900",
        "2030-01-02 12:00 AM Tokyo",
        "January 2, 2030 in Tokyo",
        "Tuesday, 1st of January 2030 at 8.30pm IST",
        "3pm London time on 1 Jan 2030",
        "New Year's Day 2030 at 10 in the morning in New York, NY",
        "1 January 2030 at noon UTC-3",
    ],
)
def test_time_is_parsed_with_its_offset_or_city(end):
    assert hours_between("2030-01-01T00:30:00+11:00", end) == 25.5
    assert hours_between(end, "2030-01-01T00:30:00+11:00") == -25.5


def test_now_is_the_system_time():
    assert hours_between("now", (datetime.now(UTC) + timedelta(hours=5)).isoformat()) > 4.9


def test_daylight_saving_transition_is_counted():
    assert hours_between("2026-03-29 London", "2026-03-30 London") == 23


@pytest.mark.parametrize(
    ("end", "expected_message"),
    [
        ("2030-01-02", "no place or offset"),
        ("2030-01-02T09:00:00", "no place or offset"),
        ("2030-01-02T00:00+11:00 Tokyo", "2030-01-02T00:00:00 Tokyo"),
        ("2026-10-25T01:30 London", "occurs twice"),
        ("2026-03-29T01:30 London", "does not exist"),
        ("2030-02-30T00:00Z", "not a valid date"),
        ("February 30, 2030 in Tokyo", "not a valid date"),
        ("03/04/2030 Tokyo", "name of the month"),
        ("Easter 2030", "not a valid date"),
        ("2030-01-02 09:00 Zalitsha", "Unknown place 'Zalitsha'"),
        ("tomorrow", "no place or offset"),
    ],
)
def test_invalid_or_ambiguous_time_raises_an_error(end, expected_message):
    with pytest.raises(lw.ToolError, match=expected_message):
        hours_between("2030-01-01T00:00Z", end)


@given(
    st.datetimes(datetime(1980, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC)),
    st.integers(-(10**5), 10**5),
    st.sampled_from(["Australia/Lord_Howe", "America/St_Johns", "Europe/Dublin", "Asia/Tokyo"]),
)
def test_hour_count_is_independent_of_the_zone(start, hours, zone):
    end = (start + timedelta(hours=hours)).astimezone(ZoneInfo(zone))
    assert hours_between(start.isoformat(), f"{end.isoformat()} {zone}") == hours


@pytest.mark.parametrize(
    "name",
    [
        "Crete",
        "Tuscany",
        "Asia",
        "Africa",
        "none",
        "time",
        "SST",
        "North",
        "West Coast",
        "Central America",
    ],
)
def test_small_city_with_the_same_name_is_neither_resolved_nor_suggested(name):
    with pytest.raises(lw.ToolError, match=r"^Unknown place [^/]*$"):
        get_current_time(name)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("New Year's Eve 2030 at midnight", "12:00 AM on Wednesday, 1 January 2031"),
        ("2027-02-16T24:00", "12:00 AM on Wednesday, 17 February 2027"),
        ("Wed 20 January 2027 3pm", "3:00 PM on Wednesday, 20 January 2027"),
        ("20 January 2027 at 7:30 in the evening", "7:30 PM on Wednesday, 20 January 2027"),
        ("20 January 2027 at 2 at night", "2:00 AM on Thursday, 21 January 2027"),
        ("20 January 2027 9:00 -05:00", "2:00 PM on Wednesday, 20 January 2027"),
        ("tonight at 8", "8:00 PM"),
        ("tomorrow evening at 7", "7:00 PM"),
        ("Fri 9am", "9:00 AM on Friday"),
    ],
)
def test_every_word_of_a_time_is_applied(when, expected):
    assert f": {expected}" in calculate_date_time(when, "UTC")


@pytest.mark.parametrize(
    ("when", "expected_message"),
    [
        ("Monday 20 January 2027 3pm", "is a Wednesday"),
        ("last Friday of March 2027 9am", "day of the month"),
        ("9:00-10:00", "not a range"),
        ("9-10am", "not a range"),
        ("9am to 5pm", "not a range"),
        ("1500", "not a valid date"),
        ("tonight", "with a time"),
        ("Feb 29 2027 9am", "not a valid date"),
        ("Feb 30 2027 9am", "not a valid date"),
        ("March 45", "not a valid date"),
        ("Friday next week 9am", "not a valid date"),
        ("last Christmas", "not a valid date"),
        ("9999-12-31T23:59", "year must be"),
        ("0001-01-01T00:00+14:00", "year must be"),
    ],
)
def test_contradictory_or_incomplete_time_raises_an_error(when, expected_message):
    with pytest.raises(lw.ToolError, match=expected_message):
        calculate_date_time(when, "New York")


def test_date_without_a_year_is_its_first_occurrence_after_the_start():
    assert count_days_between("2027-01-01", "Feb 29").startswith("424 days ")
    assert count_days_between("1 March 2030", "Christmas").startswith("299 days ")
    assert ", 29 February " in calculate_date_time("Feb 29", "local")


@pytest.mark.parametrize("call", [get_current_time, count_time_until])
def test_long_text_is_rejected_and_not_echoed(call):
    with pytest.raises(lw.ToolError, match="the limit is 200") as exc_info:
        call("a " * 50_000)
    assert len(str(exc_info.value)) < 200


def test_one_hour_is_singular():
    end = datetime.now(UTC) + timedelta(hours=1, minutes=21, seconds=20)
    assert count_time_until(end.isoformat()).startswith("1 hour and 21 minutes ")


def test_error_for_an_unknown_location_suggests_no_similar_name():
    with pytest.raises(lw.ToolError) as exc_info:
        get_current_time("Dubaii")
    assert "Dubai" not in str(exc_info.value).replace("Dubaii", "")


def test_end_without_a_date_is_its_next_occurrence_after_the_start():
    assert hours_between("10pm Tokyo", "6:30am Tokyo") == 8.5


def test_two_times_of_day_need_no_location():
    assert (hours_between("7:30 am", "6:30 pm"), hours_between("10pm", "6am")) == (11, 8)


def test_two_dates_without_locations_raise_an_error_whose_correction_works():
    with pytest.raises(lw.ToolError, match="like '1 May 2030 10pm local'"):
        hours_between("1 May 2030 10pm", "2 May 2030 6am")
    assert hours_between("1 May 2030 10pm local", "2 May 2030 6am local") == 8


@pytest.mark.parametrize(
    ("when", "to_city", "expected"),
    [
        (
            "4:30 pm New York time on March 20, 2030",
            "London",
            "8:30 PM on Wednesday, 20 March 2030",
        ),
        ("4:30 pm on April 20, 2030 in New York", "London", "9:30 PM on Saturday, 20 April 2030"),
        ("1 May 2030 at 9am from Seattle", "Munich", "6:00 PM on Wednesday, 1 May 2030"),
        ("2030-08-09T21:40:00Z", "Seoul", "6:40 AM on Saturday, 10 August 2030"),
        ("25/12/2030 11am PST", "UTC+1", "8:00 PM on Wednesday, 25 December 2030"),
    ],
)
def test_time_is_converted(when, to_city, expected):
    assert f" is {expected} in " in convert_time(when, to_city)


@pytest.mark.parametrize(
    ("city_a", "city_b", "day", "expected"),
    [
        ("Dubai", "Chicago", "15 January 2030", " is 10 hours ahead of Chicago"),
        ("Dubai", "Chicago", "10 March 2030", "is 9 hours ahead of Chicago"),
        ("Delhi", "Kathmandu", "now", "is 0.25 hours behind Kathmandu"),
        ("Oslo", "Rome", "now", "is 0 hours ahead of Rome"),
    ],
)
def test_time_difference_has_a_direction(city_a, city_b, day, expected):
    assert expected in compare_time_zones(city_a, city_b, day)


@pytest.mark.parametrize(
    ("city", "day", "offset", "status", "transition"),
    [
        ("Dublin", "1 January 2030", "+00:00", "is not on", "forward on Sunday, 31 March 2030"),
        ("Dublin", "1 July 2030", "+01:00", "is on", "back on Sunday, 27 October 2030"),
        ("Sydney", "1 January 2030", "+11:00", "is on", "back on Sunday, 7 April 2030"),
        ("Tokyo", "now", "+09:00", "is not on", "do not change"),
    ],
)
def test_time_zone_has_offset_status_and_next_transition(city, day, offset, status, transition):
    result = get_utc_offset(city, day)
    assert f"UTC{offset}" in result and status in result and transition in result


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("24 hours after 30 March 2030 at noon", "1:00 PM on Sunday, 31 March 2030"),
        ("a day after 30 March 2030 at noon", "12:00 PM on Sunday, 31 March 2030"),
        ("2h 30min after 1 May 2030 at 11pm", "1:30 AM on Thursday, 2 May 2030"),
        ("PT90M from 1 May 2030 at noon", "1:30 PM"),
        ("two and a half hours after 1 May 2030 at noon", "2:30 PM"),
        ("an hour and a half after 1 May 2030 at noon", "1:30 PM"),
        ("2 days before 3 May 2030", "Wednesday, 1 May 2030 ("),
        ("one month from 31 January 2030", "Thursday, 28 February 2030 ("),
        ("1,000 days before 1 March 2030", "Saturday, 5 June 2027 ("),
        ("2 hours after 1 May 2030 at noon in Tokyo", "6:00 AM on Wednesday, 1 May 2030 in London"),
    ],
)
def test_duration_is_added(when, expected):
    assert calculate_date_time(when, "London").startswith(f"{when}: {expected}")


@pytest.mark.parametrize(("day_count", "expected"), [(-40, "40 days ago"), (1, "1 day from today")])
def test_date_has_its_distance_from_today(day_count, expected):
    assert f"({expected})" in calculate_date_time(str(date.today() + timedelta(day_count)), "local")


def test_location_in_the_time_takes_precedence_over_the_local_zone():
    result = calculate_date_time("2 hours after 1 May 2030 at noon in Tokyo", "local")
    assert "2:00 PM on Wednesday, 1 May 2030 in Tokyo" in result


@pytest.mark.parametrize(
    "duration", ["soon", "1 day -2 hours", "1.5 months", "99999 years", "9" * 30 + " hours"]
)
def test_invalid_duration_raises_an_error(duration):
    with pytest.raises(lw.ToolError, match=r"not a valid date|Unknown place"):
        calculate_date_time(f"{duration} after now", "UTC")


def test_weekday_of_absolute_and_relative_dates():
    assert "Sunday" in calculate_date_time("20 July 1969", "local")
    assert f"{date.today() + timedelta(2):%A}" in calculate_date_time(
        "the day after tomorrow", "local"
    )
    next_week = date.today() + timedelta(7)
    assert f"{next_week.day} {next_week:%B}" in calculate_date_time(f"next {next_week:%A}", "local")


def test_start_without_a_year_is_its_last_occurrence_before_the_end():
    end = f"8 January {date.today().year}"
    assert count_days_between("Christmas", end).startswith("14 days ")


@pytest.mark.parametrize("when", ["5 Jan 27", "Jan 5 '27", "5 June 28"])
def test_month_is_not_parsed_as_a_location(when):
    with pytest.raises(lw.ToolError, match=r"not a valid date|Unknown place \"'27"):
        calculate_date_time(when, "London")


def test_suggested_location_resolves_when_it_is_copied_whole():
    with pytest.raises(lw.ToolError) as exc_info:
        get_current_time("Australia")
    suggestion = str(exc_info.value).partition("Choose a place: ")[2].partition(";")[0]
    assert get_current_time(suggestion)["zone"] == "Australia/Sydney"


def test_days_between_dates_include_leap_days_and_cross_the_year_end():
    assert count_days_between("1 February 2028", "March 1, 2028").startswith("29 days ")
    assert count_days_between("20 December", "2 January").startswith("13 days ")


def test_time_until_a_timestamp_uses_its_offset():
    end = datetime.now(ZoneInfo("Asia/Kathmandu")) + timedelta(hours=50, seconds=17)
    assert count_time_until(end.isoformat()).startswith("50 hours and 0 minutes until ")


def test_time_until_a_date_counts_calendar_days_to_its_next_occurrence():
    today = datetime.now(ZoneInfo("Asia/Tokyo")).date()
    day = today + timedelta(300)
    assert count_time_until(f"{day:%B} {day.day} in Tokyo").endswith(" 300 days from today.")


@pytest.mark.parametrize(
    ("day_count", "direction", "expected"),
    [
        (29, "until", "29 days from today"),
        (1, "until", "1 day from today"),
        (0, "since", "today"),
        (-10, "since", "10 days ago"),
    ],
)
def test_time_until_a_date_states_calendar_days_apart_from_the_duration(
    day_count, direction, expected
):
    when = f"{datetime.now(ZoneInfo('Asia/Tokyo')).date() + timedelta(day_count)} in Tokyo"
    duration, calendar_sentence = count_time_until(when).split(f" {direction} {when}. ")
    assert "hour" in duration and "day" not in duration
    assert calendar_sentence == f"On the calendar, that date is {expected}."


FRAGMENTS = "0|9|31|9999|0001-01-01|:|-|+|,|Z|pm|May|ago|after|days|in|Lima|é| "


@given(st.lists(st.sampled_from(FRAGMENTS.split("|")), max_size=8))
def test_arbitrary_text_raises_only_tool_errors(words):
    for text in ("".join(words), " ".join(words)):
        with suppress(lw.ToolError):
            assert "Tokyo" in convert_time(text, "Tokyo")
        with suppress(lw.ToolError):
            assert "hour" in count_time_until(text)


def test_iana_city_does_not_load_the_other_data_sets():
    program = (
        "import sys; from loopwright.toolkits.clock import get_current_time as get; get('Oslo');"
        "print(sorted({'pycountry', 'tzlocal'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
