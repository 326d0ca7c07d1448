"""Model-written time questions, each with checks on the answer that are computed with `zoneinfo`.

The clock tools were tuned on `build_tuning_cases`. Do not tune them on `build_test_cases`.
"""

import re
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

HOUR = timedelta(hours=1)
TIME_PATTERN = re.compile(
    r"(?<![\d:+-])(\d\d?)(?::(\d\d)(?::\d\d)?|(?= ?[ap]\.?m)) ?([ap](?=\.?m))?"
)

# Each expect_* function returns a predicate on the answer and the time when the command started.


def expect_time(get_expected, tolerance_minutes=0):
    def check_answer(answer, now):
        expected = get_expected(now)
        for hour, minute, meridiem in TIME_PATTERN.findall(answer.lower()):
            hour = int(hour) % 12 + 12 * (meridiem == "p") if meridiem else int(hour)
            minutes = (hour - expected.hour) * 60 + int(minute or 0) - expected.minute
            if minutes % 1440 <= tolerance_minutes:
                return True
        return False

    return check_answer


def expect_current_time(zone, offset=timedelta()):
    return expect_time(lambda now: (now + offset).astimezone(ZoneInfo(zone)), 5)


def expect_conversion(value, zone):
    return expect_time(lambda _: value.astimezone(ZoneInfo(zone)))


def expect_amount(get_expected, unit, tolerance=0.0):
    def check_answer(answer, now):
        numbers = re.findall(rf"(\d+(?:\.\d+)?)(?: {unit}|\.$)", answer.replace(",", ""))
        return any(abs(float(number) - get_expected(now)) <= tolerance for number in numbers)

    return check_answer


def expect_hours_until(value):
    """Accept the whole hours too, as they are up to five minutes after the command started."""
    return expect_amount(lambda now: (value - now) / HOUR - 0.3, "hour", 0.8)


def expect_days_until(day):
    return expect_amount(lambda now: (day - now.astimezone().date()).days, "day")


def expect_difference(first_zone, second_zone, value=None):
    def compute_hours(now):
        start_time, end_time = (
            (value or now).astimezone(ZoneInfo(zone)) for zone in (first_zone, second_zone)
        )
        return abs(start_time.utcoffset() - end_time.utcoffset()) / HOUR

    return expect_amount(compute_hours, "hour")


def expect_pattern(get_pattern):
    return lambda answer, now: bool(re.search(get_pattern(now), answer, re.IGNORECASE))


def expect_date(day):
    return expect_pattern(lambda _: rf"\b{day.day}\w* {day:%B}|{day:%B} {day.day}(?!\d)|{day:%F}")


def expect_weekday(day):
    return expect_pattern(lambda _: f"{day:%A}")


def expect_current_weekday(zone):
    return expect_pattern(lambda now: f"{now.astimezone(ZoneInfo(zone)):%A}")


def expect_utc_offset(zone):
    """Match the current UTC offset of `zone`, which must be a nonzero whole number of hours."""

    def build_pattern(now):
        hours = int(now.astimezone(ZoneInfo(zone)).utcoffset() / HOUR)
        sign, direction = (r"\+", "ahead") if hours > 0 else ("[-\u2212\u2013]", "behind")
        return (
            rf"(?:(?:UTC|GMT) ?{sign} ?|(?<!\w){sign})0?{abs(hours)}(?::?00)?(?![:.]?\d)"
            rf"|(?<![\d.]){abs(hours)} hours? {direction}"
        )

    return expect_pattern(build_pattern)


def compute_elapsed_hours(start, end):
    return (end.astimezone(UTC) - start.astimezone(UTC)) / HOUR


def build_time(day, zone, hour=0, minute=0):
    return datetime(day.year, day.month, day.day, hour, minute, tzinfo=ZoneInfo(zone))


def get_future_date(day_count):
    return date.today() + timedelta(day_count)


def find_next_date(month, day):
    today = date.today()
    return date(today.year + ((month, day) < (today.month, today.day)), month, day)


def format_day_first(day):
    return f"{day.day} {day:%B %Y}"


def format_month_first(day):
    return f"{day:%B} {day.day}, {day.year}"


def build_tuning_cases():
    near_date, middle_date, far_date = map(get_future_date, (13, 40, 170))
    return [
        (
            "What's the current time in Sydney, and how many hours until "
            f"{format_month_first(middle_date)} in Tokyo?",
            expect_current_time("Australia/Sydney"),
            expect_hours_until(build_time(middle_date, "Asia/Tokyo")),
        ),
        (
            f"What time is it in Nairobi, and how many hours until {middle_date}T09:00:00+00:00?",
            expect_current_time("Africa/Nairobi"),
            expect_hours_until(build_time(middle_date, "UTC", 9)),
        ),
        (
            "What time is it in Mumbai and in San Francisco?",
            expect_current_time("Asia/Kolkata"),
            expect_current_time("America/Los_Angeles"),
        ),
        (
            "What's the time in Lima, and how long until my meeting in Berlin on "
            f"{format_day_first(near_date)} at 3pm?",
            expect_current_time("America/Lima"),
            expect_hours_until(build_time(near_date, "Europe/Berlin", 15)),
        ),
        (
            "How many hours ahead of Chicago is Dubai?",
            expect_difference("Asia/Dubai", "America/Chicago"),
        ),
        (
            f"How many hours are left until {near_date}T18:30:00Z?",
            expect_hours_until(build_time(near_date, "UTC", 18, 30)),
        ),
        ("What's the time in Paris, Texas?", expect_current_time("America/Chicago")),
        (
            "When it's 9am in Bombay, what time is it in Seoul?",
            expect_conversion(build_time(near_date, "Asia/Kolkata", 9), "Asia/Seoul"),
        ),
        (
            "A call is at 4:30 pm New York time on March 20, 2030. What time is that in London?",
            expect_conversion(
                build_time(date(2030, 3, 20), "America/New_York", 16, 30), "Europe/London"
            ),
        ),
        ("How many days until Christmas?", expect_days_until(find_next_date(12, 25))),
        ("What day of the week is 14 July 2031?", expect_weekday(date(2031, 7, 14))),
        ("What day is it in Auckland right now?", expect_current_weekday("Pacific/Auckland")),
        ("What is Kathmandu's UTC offset?", expect_pattern(lambda _: r"\+0?5:45")),
        (
            "What time will it be in Reykjavík in 90 minutes?",
            expect_current_time("Atlantic/Reykjavik", 1.5 * HOUR),
        ),
        (
            "How many days are there between 3 February 2030 and 19 June 2030?",
            expect_amount(lambda _: (date(2030, 6, 19) - date(2030, 2, 3)).days, "day"),
        ),
        (
            "Convert 14:00 UTC to JST.",
            expect_conversion(build_time(near_date, "UTC", 14), "Asia/Tokyo"),
        ),
        (
            "A flight leaves Los Angeles at 10pm on 5 May 2030 and lands in Sydney at 6am on 7 "
            "May 2030. How many hours does it take?",
            expect_amount(
                lambda _: (
                    (
                        build_time(date(2030, 5, 7), "Australia/Sydney", 6)
                        - build_time(date(2030, 5, 5), "America/Los_Angeles", 22)
                    )
                    / HOUR
                ),
                "hour",
            ),
        ),
        ("What's the date 100 days from today?", expect_date(get_future_date(100))),
        (
            "What will the time difference between Phoenix and Madrid be on "
            f"{format_day_first(far_date)}?",
            expect_difference(
                "America/Phoenix", "Europe/Madrid", build_time(far_date, "America/Phoenix", 12)
            ),
        ),
        (
            f"How many hours until 8am on {near_date} in Vancouver?",
            expect_hours_until(build_time(near_date, "America/Vancouver", 8)),
        ),
        ("Tell me the local time in Kraków, please.", expect_current_time("Europe/Warsaw")),
        (
            "I want to phone a friend in Saigon. What does her clock say at the moment?",
            expect_current_time("Asia/Ho_Chi_Minh"),
        ),
        (
            "Current time in Portland, Maine and in Casablanca?",
            expect_current_time("America/New_York"),
            expect_current_time("Africa/Casablanca"),
        ),
        ("what time is it in queensland", expect_current_time("Australia/Brisbane")),
        (
            f"Give me the time in Bogotá and the number of hours until {middle_date}T07:15:00Z.",
            expect_current_time("America/Bogota"),
            expect_hours_until(build_time(middle_date, "UTC", 7, 15)),
        ),
        (
            f"Our certificate expires at {near_date}T23:00:00+05:30. How many hours do we have?",
            expect_hours_until(build_time(near_date, "Asia/Kolkata", 23)),
        ),
        (
            "What time is it in Cairo, and how many hours remain until "
            f"{format_month_first(far_date)} at 6:45 pm in Seattle?",
            expect_current_time("Africa/Cairo"),
            expect_hours_until(build_time(far_date, "America/Los_Angeles", 18, 45)),
        ),
        (
            f"The concert starts at noon on {format_day_first(near_date)} in Osaka. "
            "In how many hours is that?",
            expect_hours_until(build_time(near_date, "Asia/Tokyo", 12)),
        ),
        (
            "How far behind Singapore is Honolulu?",
            expect_difference("Asia/Singapore", "Pacific/Honolulu"),
        ),
        (
            "What's the time difference between India and Germany?",
            expect_difference("Asia/Kolkata", "Europe/Berlin"),
        ),
        (
            "If it is 7:15 pm in Cape Town, what is the time in Beijing?",
            expect_conversion(
                build_time(near_date, "Africa/Johannesburg", 19, 15), "Asia/Shanghai"
            ),
        ),
        (
            "What time is it in Boston when it's 10am in Amsterdam on 30 October 2030?",
            expect_conversion(
                build_time(date(2030, 10, 30), "Europe/Amsterdam", 10), "America/New_York"
            ),
        ),
        (
            "What is 2030-08-09T21:40:00Z in Melbourne time?",
            expect_conversion(build_time(date(2030, 8, 9), "UTC", 21, 40), "Australia/Melbourne"),
        ),
        (
            "The webinar is at 11am PST. When is that in Manila?",
            expect_conversion(build_time(near_date, "Etc/GMT+8", 11), "Asia/Manila"),
        ),
        (
            f"My passport runs out on {format_month_first(far_date)}. How many days away is that?",
            expect_days_until(far_date),
        ),
        ("Which weekday was November 9, 1989?", expect_weekday(date(1989, 11, 9))),
        (
            "What's today's date in Samoa?",
            expect_date(datetime.now(ZoneInfo("Pacific/Apia")).date()),
        ),
        (
            "What date is six weeks after 20 August 2030?",
            expect_date(date(2030, 8, 20) + timedelta(weeks=6)),
        ),
        (
            "How many hours pass in London between 10pm on 30 March 2030 and 7am on 31 March 2030?",
            expect_amount(
                lambda _: (
                    (
                        build_time(date(2030, 3, 31), "Europe/London", 7).astimezone(UTC)
                        - build_time(date(2030, 3, 30), "Europe/London", 22)
                    )
                    / HOUR
                ),
                "hour",
            ),
        ),
        (
            "What offset from UTC does Adelaide have on 1 July 2030?",
            expect_pattern(lambda _: r"\+0?9:30|9\.5 hours"),
        ),
        ("What time is it in Lagos?", expect_current_time("Africa/Lagos")),
        (
            "Do you know the current time in Rio de Janeiro?",
            expect_current_time("America/Sao_Paulo"),
        ),
        (
            "What's the time in Hanoi and in Denver?",
            expect_current_time("Asia/Ho_Chi_Minh"),
            expect_current_time("America/Denver"),
        ),
        ("Time now in Bangalore?", expect_current_time("Asia/Kolkata")),
        ("What time is it right now in München?", expect_current_time("Europe/Berlin")),
        (
            f"What time is it in Istanbul, and how many hours until {far_date}T12:00:00+02:00?",
            expect_current_time("Europe/Istanbul"),
            expect_hours_until(build_time(far_date, "Etc/GMT-2", 12)),
        ),
        (
            f"How many hours from now is {near_date}T03:45:00-08:00?",
            expect_hours_until(build_time(near_date, "Etc/GMT+8", 3, 45)),
        ),
        (
            "What is the time in Toronto, and how long until my interview in Lisbon on "
            f"{format_day_first(near_date)} at 11am?",
            expect_current_time("America/Toronto"),
            expect_hours_until(build_time(near_date, "Europe/Lisbon", 11)),
        ),
        (
            f"How many hours until {format_month_first(far_date)} at 9:30 pm in Houston?",
            expect_hours_until(build_time(far_date, "America/Chicago", 21, 30)),
        ),
        ("How many hours behind Tokyo is Paris?", expect_difference("Asia/Tokyo", "Europe/Paris")),
        (
            "Is Karachi ahead of Athens, and by how many hours?",
            expect_difference("Asia/Karachi", "Europe/Athens"),
        ),
        (
            "What is the time difference between Miami and Bangkok?",
            expect_difference("America/New_York", "Asia/Bangkok"),
        ),
        (
            "It's 6pm in Dubai. What time is it in Jakarta?",
            expect_conversion(build_time(near_date, "Asia/Dubai", 18), "Asia/Jakarta"),
        ),
        (
            "My meeting is at 8:30 am on 12 June 2031 in San Diego. What time is that in Rome?",
            expect_conversion(
                build_time(date(2031, 6, 12), "America/Los_Angeles", 8, 30), "Europe/Rome"
            ),
        ),
        (
            "Convert 3pm Singapore time to Nairobi time.",
            expect_conversion(build_time(near_date, "Asia/Singapore", 15), "Africa/Nairobi"),
        ),
        (f"How many days until {format_day_first(far_date)}?", expect_days_until(far_date)),
        ("What day of the week will 1 January 2040 be?", expect_weekday(date(2040, 1, 1))),
        ("Which day of the week is it in Anchorage?", expect_current_weekday("America/Anchorage")),
        ("What is the UTC offset of Tehran?", expect_pattern(lambda _: r"\+0?3:30|3\.5 hours")),
        (
            "What time will it be in Perth five hours from now?",
            expect_current_time("Australia/Perth", 5 * HOUR),
        ),
        ("What's the local time in Accra?", expect_current_time("Africa/Accra")),
        ("Can you tell me what time it is in Chennai?", expect_current_time("Asia/Kolkata")),
        (
            "What time is it in Dallas and in Milan?",
            expect_current_time("America/Chicago"),
            expect_current_time("Europe/Rome"),
        ),
        ("Is it morning in Wellington? Give the time.", expect_current_time("Pacific/Auckland")),
        (
            f"What time is it in Santiago, and how many hours until {far_date}T16:00:00Z?",
            expect_current_time("America/Santiago"),
            expect_hours_until(build_time(far_date, "UTC", 16)),
        ),
        (
            f"The deadline is {near_date}T17:00:00-03:00. How many hours away is it?",
            expect_hours_until(build_time(near_date, "Etc/GMT+3", 17)),
        ),
        (
            "What's the time in Doha, and how long until a call in Atlanta on "
            f"{format_day_first(near_date)} at 2pm?",
            expect_current_time("Asia/Qatar"),
            expect_hours_until(build_time(near_date, "America/New_York", 14)),
        ),
        (
            f"How many hours until 7am on {format_month_first(far_date)} in Barcelona?",
            expect_hours_until(build_time(far_date, "Europe/Madrid", 7)),
        ),
        (
            "How many hours ahead of Montreal is Shanghai?",
            expect_difference("Asia/Shanghai", "America/Toronto"),
        ),
        (
            "By how many hours is Las Vegas behind Dublin?",
            expect_difference("America/Los_Angeles", "Europe/Dublin"),
        ),
        (
            "What is the time difference between Hong Kong and Zurich?",
            expect_difference("Asia/Hong_Kong", "Europe/Zurich"),
        ),
        (
            "When it is noon in Riyadh, what time is it in Taipei?",
            expect_conversion(build_time(near_date, "Asia/Riyadh", 12), "Asia/Taipei"),
        ),
        (
            "What is 9:45 am Lagos time in Kuala Lumpur?",
            expect_conversion(build_time(near_date, "Africa/Lagos", 9, 45), "Asia/Kuala_Lumpur"),
        ),
        (
            "The match starts at 8pm in Manchester on 3 September 2031. When is that in Delhi?",
            expect_conversion(build_time(date(2031, 9, 3), "Europe/London", 20), "Asia/Kolkata"),
        ),
        (
            f"How many days are left until {format_month_first(far_date)}?",
            expect_days_until(far_date),
        ),
        (
            "How many days is it from 10 April 2031 to 2 October 2031?",
            expect_amount(lambda _: (date(2031, 10, 2) - date(2031, 4, 10)).days, "day"),
        ),
        ("On what weekday does 29 February 2032 fall?", expect_weekday(date(2032, 2, 29))),
        ("What will the date be in 45 days?", expect_date(get_future_date(45))),
        ("What UTC offset does Yangon use?", expect_pattern(lambda _: r"\+0?6:30|6\.5 hours")),
        (
            "What time was it in Helsinki three hours ago?",
            expect_current_time("Europe/Helsinki", -3 * HOUR),
        ),
        ("What time is it in Marseille?", expect_current_time("Europe/Paris")),
        ("I need the current time in Islamabad.", expect_current_time("Asia/Karachi")),
        (
            "What's the time in Kyoto and in Philadelphia?",
            expect_current_time("Asia/Tokyo"),
            expect_current_time("America/New_York"),
        ),
        ("How late is it in Calgary right now?", expect_current_time("America/Edmonton")),
        (
            f"What's the time in Manila, and how many hours until {far_date}T06:00:00+00:00?",
            expect_current_time("Asia/Manila"),
            expect_hours_until(build_time(far_date, "UTC", 6)),
        ),
        (
            f"The release freezes at {near_date}T10:30:00+09:00. How many hours are left?",
            expect_hours_until(build_time(near_date, "Asia/Tokyo", 10, 30)),
        ),
        (
            "What time is it in Quito, and how long until a lecture in Vienna on "
            f"{format_day_first(near_date)} at 4pm?",
            expect_current_time("America/Guayaquil"),
            expect_hours_until(build_time(near_date, "Europe/Vienna", 16)),
        ),
        (
            f"How many hours until {format_month_first(far_date)} in Brisbane?",
            expect_hours_until(build_time(far_date, "Australia/Brisbane")),
        ),
        (
            "How many hours ahead of Denver is Nairobi?",
            expect_difference("Africa/Nairobi", "America/Denver"),
        ),
        (
            "How many hours is Buenos Aires behind Seoul?",
            expect_difference("America/Argentina/Buenos_Aires", "Asia/Seoul"),
        ),
        (
            "What's the time difference between Stockholm and Seattle?",
            expect_difference("Europe/Stockholm", "America/Los_Angeles"),
        ),
        (
            "If it's 8am in Bangkok, what time is it in Abu Dhabi?",
            expect_conversion(build_time(near_date, "Asia/Bangkok", 8), "Asia/Dubai"),
        ),
        (
            "Convert 10:15 pm in Johannesburg to Tokyo time.",
            expect_conversion(build_time(near_date, "Africa/Johannesburg", 22, 15), "Asia/Tokyo"),
        ),
        (
            "Our demo is at 2pm on 17 July 2031 in Chicago. What time will that be in Warsaw?",
            expect_conversion(
                build_time(date(2031, 7, 17), "America/Chicago", 14), "Europe/Warsaw"
            ),
        ),
        (f"How many days to go until {format_day_first(far_date)}?", expect_days_until(far_date)),
        (
            "Count the days between June 5, 2031 and January 20, 2032.",
            expect_amount(lambda _: (date(2032, 1, 20) - date(2031, 6, 5)).days, "day"),
        ),
        ("What day of the week was 12 April 1961?", expect_weekday(date(1961, 4, 12))),
        ("What date will it be three weeks from now?", expect_date(get_future_date(21))),
        ("What's the UTC offset in Kabul?", expect_pattern(lambda _: r"\+0?4:30|4\.5 hours")),
        (
            "In 2 hours, what time will it be in Lisbon?",
            expect_current_time("Europe/Lisbon", 2 * HOUR),
        ),
    ]


def _build_first_test_cases():
    concert = build_time(get_future_date(6), "Europe/Vienna", 20)
    release = build_time(get_future_date(3), "Asia/Seoul", 14)
    new_year = build_time(date(date.today().year + 1, 1, 1), "Pacific/Auckland")
    flight = build_time(get_future_date(4), "America/Denver", 7)
    call = build_time(get_future_date(19), "America/Chicago", 10)
    webinar = build_time(get_future_date(52), "UTC", 16, 30)
    undated_time = build_time(date.today(), "Asia/Singapore", 21)
    wedding_date, weekday_date = get_future_date(117), get_future_date(203)
    start_date, end_date = get_future_date(24), get_future_date(97)
    shift_start = build_time(date.today(), "UTC", 7, 30)
    shift_end = build_time(date.today(), "UTC", 18, 30)
    return [
        # Current time or day.
        ("what time is it in Barcelona right now", expect_current_time("Europe/Madrid")),
        ("Can you tell me the time in Kenya?", expect_current_time("Africa/Nairobi")),
        (
            "I need the current time in both Seattle and Bangkok.",
            expect_current_time("America/Los_Angeles"),
            expect_current_time("Asia/Bangkok"),
        ),
        ("What day of the week is it in Wellington?", expect_current_weekday("Pacific/Auckland")),
        # Current time and hours until an event.
        (
            "What time is it in Toronto? Also, how many hours until my concert in Vienna at 8 pm "
            f"on {format_month_first(concert)}?",
            expect_current_time("America/Toronto"),
            expect_hours_until(concert),
        ),
        (
            "Give me the time in Lisbon and the number of hours left until our Seoul release at "
            f"{release.isoformat()}.",
            expect_current_time("Europe/Lisbon"),
            expect_hours_until(release),
        ),
        (
            "What's the time in Mumbai, and how many hours are there until the new year starts "
            "in Auckland?",
            expect_current_time("Asia/Kolkata"),
            expect_hours_until(new_year),
        ),
        # Hours or days until an event.
        ("How many days till Halloween?", expect_days_until(find_next_date(10, 31))),
        (
            f"My sister gets married on {format_day_first(wedding_date)}. How many days away is "
            "that?",
            expect_days_until(wedding_date),
        ),
        (
            f"My flight leaves Denver at 7am on {flight:%B} {flight.day}. How many hours do I "
            "have until then?",
            expect_hours_until(flight),
        ),
        # Difference between two locations.
        (
            "What's the time difference between Boston and Rome?",
            expect_difference("America/New_York", "Europe/Rome"),
        ),
        (
            "How many hours ahead of Amsterdam is Beijing?",
            expect_difference("Europe/Amsterdam", "Asia/Shanghai"),
        ),
        (
            "I live in Vancouver and my parents are in the Philippines. How many hours apart "
            "are we?",
            expect_difference("America/Vancouver", "Asia/Manila"),
        ),
        # Conversion of a stated time.
        (
            "When it's 9pm in Singapore, what time is it in Dubai?",
            expect_conversion(undated_time, "Asia/Dubai"),
        ),
        (
            f"I have a call at 10 am Chicago time on {format_month_first(call)}. What time is "
            "that in Munich?",
            expect_conversion(call, "Europe/Berlin"),
        ),
        (
            f"Convert 16:30 UTC on {webinar:%F} to Sao Paulo time",
            expect_conversion(webinar, "America/Sao_Paulo"),
        ),
        # Weekday, date arithmetic and elapsed time.
        (
            f"What day of the week does {format_month_first(weekday_date)} fall on?",
            expect_weekday(weekday_date),
        ),
        ("What will the date be 45 days from today?", expect_date(get_future_date(45))),
        (
            f"How many days are there between {format_day_first(start_date)} and "
            f"{format_day_first(end_date)}?",
            expect_amount(lambda _: (end_date - start_date).days, "day"),
        ),
        (
            "If I work from 7:30 am to 6:30 pm, how many hours is that?",
            expect_amount(lambda _: compute_elapsed_hours(shift_start, shift_end), "hour"),
        ),
    ]


def _build_second_test_cases():
    match_start = build_time(get_future_date(9), "Europe/London", 15)
    maintenance = build_time(get_future_date(5), "America/New_York", 22, 30)
    conference = build_time(get_future_date(27), "Asia/Hong_Kong", 9)
    deadline = build_time(get_future_date(2), "Europe/Paris", 17)
    interview = build_time(get_future_date(11), "Europe/Dublin", 14, 30)
    livestream = build_time(get_future_date(64), "America/Los_Angeles", 18)
    undated_time = build_time(date.today(), "Asia/Tokyo", 11)
    lease_date, birth_date = get_future_date(146), date(1994, 8, 17)
    departure = build_time(get_future_date(33), "UTC", 18)
    arrival = build_time(get_future_date(35), "UTC", 9)
    return [
        # Current time or day.
        ("Do you know what time it is in Cape Town?", expect_current_time("Africa/Johannesburg")),
        ("current time in vietnam", expect_current_time("Asia/Ho_Chi_Minh")),
        (
            "What time is it now in Istanbul, and what about Miami?",
            expect_current_time("Europe/Istanbul"),
            expect_current_time("America/New_York"),
        ),
        (
            "Which day of the week is it in Honolulu at the moment?",
            expect_current_weekday("Pacific/Honolulu"),
        ),
        # Current time and hours until an event.
        (
            "Tell me the time in Buenos Aires and how many hours remain before the match kicks "
            f"off in Manchester on {format_day_first(match_start)} at 3pm.",
            expect_current_time("America/Argentina/Buenos_Aires"),
            expect_hours_until(match_start),
        ),
        (
            f"Maintenance in our New York office starts at {maintenance.isoformat()}. How many "
            "hours from now is that, and what time is it currently in Warsaw?",
            expect_current_time("Europe/Warsaw"),
            expect_hours_until(maintenance),
        ),
        (
            "What's the local time in Houston? And how many hours to go until 9:00 am on "
            f"{format_month_first(conference)} in Hong Kong?",
            expect_current_time("America/Chicago"),
            expect_hours_until(conference),
        ),
        # Hours or days until an event.
        ("how many more days until Valentine's Day?", expect_days_until(find_next_date(2, 14))),
        (
            f"My lease ends on {lease_date:%B} {lease_date.day}. How many days do I have left?",
            expect_days_until(lease_date),
        ),
        (
            f"The application is due {format_day_first(deadline)} at 17:00 Paris time. How many "
            "hours are left?",
            expect_hours_until(deadline),
        ),
        # Difference between two locations.
        (
            "How far behind Athens is Mexico City, in hours?",
            expect_difference("Europe/Athens", "America/Mexico_City"),
        ),
        (
            "time difference between Melbourne and San Francisco",
            expect_difference("Australia/Melbourne", "America/Los_Angeles"),
        ),
        (
            "I'm travelling from Zurich to Osaka. What's the time difference?",
            expect_difference("Europe/Zurich", "Asia/Tokyo"),
        ),
        # Conversion of a stated time.
        (
            "What is 11 am Tokyo time in New Delhi?",
            expect_conversion(undated_time, "Asia/Kolkata"),
        ),
        (
            f"My interview is on {format_day_first(interview)} at 2:30 pm in Dublin. I'm in "
            "Montreal, so what time will that be for me?",
            expect_conversion(interview, "America/Toronto"),
        ),
        (
            f"A livestream starts at 6pm Pacific time on {format_month_first(livestream)}. When "
            "is that in Brisbane?",
            expect_conversion(livestream, "Australia/Brisbane"),
        ),
        # Weekday, time arithmetic, elapsed time and UTC offset.
        (
            f"I was born on {format_day_first(birth_date)}. What day of the week was that?",
            expect_weekday(birth_date),
        ),
        (
            "What time will it be in Stockholm 5 hours from now?",
            expect_current_time("Europe/Stockholm", 5 * HOUR),
        ),
        (
            f"How many hours is it from 6 pm on {format_month_first(departure)} to 9 am on "
            f"{format_month_first(arrival)}, both UTC?",
            expect_amount(lambda _: compute_elapsed_hours(departure, arrival), "hour"),
        ),
        ("What UTC offset is Santiago, Chile on right now?", expect_utc_offset("America/Santiago")),
    ]


def build_test_cases():
    return _build_first_test_cases() + _build_second_test_cases()
