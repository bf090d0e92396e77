//! Dates, times and intervals, from PostgreSQL's text or ISO 8601. PostgreSQL's years run from
//! 4713 BC to beyond 290,000, which is more than a calendar library takes.

use jiff::{Span, civil::Date};

pub const SECOND: i128 = 1_000_000;
pub const DAY: i128 = 86_400 * SECOND;
/// The calendar repeats after 400 years, so any date can be worked out in one such era.
const ERA_DAYS: i128 = 146_097;
const ERA_START: Date = Date::constant(2000, 1, 1);
const ERA_START_DAY: i128 = 10_957;

/// Microseconds since 1970 in UTC, of a date with or without a time and an offset.
pub fn instant(text: &str) -> Option<i128> {
    let (text, before_christ) = text
        .strip_suffix(" BC")
        .map_or((text, false), |t| (t, true));
    let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "00:00:00"));
    let mut parts = date.rsplitn(3, '-');
    let (day, month) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let year = i128::from(parts.next()?.parse::<i32>().ok()?);
    let years = if before_christ { 1 - year } else { year } - 2000;
    let date = Date::new(2000 + years.rem_euclid(400) as i16, month, day).ok()?;
    let days = i128::from((date - ERA_START).get_days()) + years.div_euclid(400) * ERA_DAYS;
    Some((days + ERA_START_DAY) * DAY + clock(time)?)
}

/// Microseconds since midnight in UTC. An offset can take it outside the day.
pub fn clock(text: &str) -> Option<i128> {
    let text = text.trim_end_matches('Z');
    match text.find(['+', '-']) {
        Some(at) => Some(span(&text[..at])? - span(&text[at..])?),
        None => span(text),
    }
}

/// Reads `[+-]H[:M[:S[.F]]]`.
fn span(text: &str) -> Option<i128> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let parts = text.trim_start_matches(['+', '-']).splitn(3, ':');
    let parts = parts
        .zip([3600, 60, 1])
        .map(|(part, unit)| Some(seconds(part)? * unit));
    Some(sign * parts.sum::<Option<i128>>()?)
}

/// A decimal number of seconds, in microseconds.
fn seconds(text: &str) -> Option<i128> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let micros: i128 = format!("{whole}{fraction:0<6.6}").parse().ok()?;
    (micros.abs() < 1 << 80).then_some(micros)
}

/// Such as `2024-02-29`, with a sign before a year that does not have four digits.
pub fn iso_date(micros: i128) -> String {
    let days = micros.div_euclid(DAY) - ERA_START_DAY;
    let date = ERA_START + Span::new().days(days.rem_euclid(ERA_DAYS) as i64);
    let year = i128::from(date.year()) + days.div_euclid(ERA_DAYS) * 400;
    let sign = match year {
        ..0 => "-",
        0..10_000 => "",
        10_000.. => "+",
    };
    format!(
        "{sign}{:04}-{:02}-{:02}",
        year.abs(),
        date.month(),
        date.day()
    )
}

/// The time of day with `digits` after the point, or with as many as it needs if that is zero.
pub fn iso_time(micros: i128, digits: usize) -> String {
    let micros = micros.rem_euclid(DAY);
    let whole = micros / SECOND;
    let (hours, minutes, seconds) = (whole / 3600, whole / 60 % 60, whole % 60);
    format!(
        "{hours:02}:{minutes:02}:{seconds:02}{}Z",
        fraction(micros, digits)
    )
}

fn fraction(micros: i128, digits: usize) -> String {
    let all = format!(".{:06}", micros.abs() % SECOND);
    match digits {
        0 => all.trim_end_matches('0').trim_end_matches('.').to_owned(),
        _ => all[..=digits.min(6)].to_owned(),
    }
}

#[derive(Default)]
pub struct Interval {
    months: i128,
    days: i128,
    micros: i128,
}

impl Interval {
    /// Reads `1 year -2 mons 3 days 04:05:06.7` or `P1Y-2M3DT4H5M6.7S`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut interval = Self::default();
        if let Some(iso) = text.strip_prefix('P') {
            let mut timed = false;
            for part in iso.split_inclusive(|c: char| c.is_ascii_uppercase()) {
                match part.split_at_checked(part.len() - 1)? {
                    ("", "T") => timed = true,
                    (number, "M") if !timed => interval.add(number, "mon")?,
                    (number, unit) => interval.add(number, unit)?,
                }
            }
            return Some(interval);
        }
        let mut words = text.split(' ');
        while let Some(word) = words.next() {
            match word.contains(':') {
                true => interval.micros += span(word)?,
                false => interval.add(word, words.next()?.trim_end_matches('s'))?,
            }
        }
        Some(interval)
    }

    fn add(&mut self, number: &str, unit: &str) -> Option<()> {
        let micros = seconds(number)?;
        match unit {
            "Y" | "year" => self.months += micros / SECOND * 12,
            "mon" => self.months += micros / SECOND,
            "D" | "day" => self.days += micros / SECOND,
            "H" => self.micros += micros * 3600,
            "M" => self.micros += micros * 60,
            "S" => self.micros += micros,
            _ => return None,
        }
        Some(())
    }

    /// A month counts as a twelfth of 365.25 days.
    pub fn micros(&self) -> i128 {
        self.months * (DAY * 36_525 / 1200) + self.days * DAY + self.micros
    }

    pub fn iso(&self) -> String {
        let (years, months, days) = (self.months / 12, self.months % 12, self.days);
        let (minutes, rest) = (self.micros / (60 * SECOND), self.micros % (60 * SECOND));
        let sign = if rest < 0 { "-" } else { "" };
        let seconds = format!("{sign}{}{}", rest.abs() / SECOND, fraction(rest, 0));
        format!(
            "P{years}Y{months}M{days}DT{}H{}M{seconds}S",
            minutes / 60,
            minutes % 60
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_notations_give_the_same_instant() {
        for (postgres, iso) in [
            ("2001-09-09 03:46:40+02", "2001-09-09T01:46:40Z"),
            ("0001-12-31 23:00:00.25 BC", "0000-12-31T23:00:00.25Z"),
            ("0753-04-21 00:00:00-00:49:56 BC", "-0752-04-21T00:49:56Z"),
            (
                "294276-12-31 23:59:59.999999",
                "+294276-12-31T23:59:59.999999Z",
            ),
        ] {
            let micros = instant(postgres).unwrap();
            assert_eq!(instant(iso), Some(micros));
            assert_eq!(format!("{}T{}", iso_date(micros), iso_time(micros, 0)), iso);
        }
        assert_eq!(instant("2001-09-09 01:46:40"), Some(1_000_000_000 * SECOND));
        for text in [
            "-1 years -3 mons +2 days -26:00:00.5",
            "P-1Y-3M2DT-26H-0.5S",
        ] {
            assert_eq!(
                Interval::parse(text).unwrap().iso(),
                "P-1Y-3M2DT-26H0M-0.5S"
            );
        }
    }
}
