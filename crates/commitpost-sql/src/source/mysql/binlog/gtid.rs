//! Names of transactions, and the sets of them that are positions.

use std::{collections::BTreeMap, fmt, ops::Range, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::db::mysql::cursor::{ByteCursor, Malformed};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gtid {
    /// A server, a tag that is mostly empty, and a number.
    Mysql(Uuid, String, u64),
    /// A domain, a server and a number.
    Mariadb(u32, u32, u64),
}

/// One server's position uses only one of the two parts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Gtids {
    /// Exactly the numbers held, sorted and with their holes.
    numbers: BTreeMap<(Uuid, String), Vec<Range<u64>>>,
    /// The last transaction of each domain, which is a stream in one order.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl Gtid {
    pub(super) fn plain(body: &[u8]) -> Result<Self, Malformed> {
        let mut fields = ByteCursor(body);
        let server = Uuid::from_slice(&fields.take(17)?[1..]).or(Err(Malformed))?;
        Ok(Self::Mysql(server, String::new(), fields.little(8)?))
    }

    /// The event is a version, a size and a count, then numbered fields. Each number in it, and each
    /// byte of the UUID, has its length in its lowest bits.
    pub(super) fn tagged(body: &[u8]) -> Result<Self, Malformed> {
        fn number(fields: &mut ByteCursor) -> Result<u64, Malformed> {
            match fields.0.first().ok_or(Malformed)?.trailing_ones() as usize {
                8 => fields.byte().and_then(|_| fields.little(8)),
                more => Ok(fields.little(more + 1)? >> (more + 1)),
            }
        }
        let fields = &mut ByteCursor(body);
        let field =
            |fields: &mut ByteCursor, id| (number(fields)? == id).then_some(()).ok_or(Malformed);
        for _version_size_and_count in 0..3 {
            number(fields)?;
        }
        field(fields, 0)?;
        let _flags = number(fields)?;
        field(fields, 1)?;
        let mut server = [0; 16];
        for byte in &mut server {
            *byte = number(fields)? as u8;
        }
        field(fields, 2)?;
        let signed = number(fields)?;
        field(fields, 3)?;
        let length = number(fields)? as usize;
        let tag = String::from_utf8_lossy(fields.take(length)?).into_owned();
        Ok(Self::Mysql(Uuid::from_bytes(server), tag, signed >> 1))
    }
}

impl Gtids {
    pub fn add(&mut self, gtid: &Gtid) {
        match *gtid {
            Gtid::Mysql(server, ref tag, number) => {
                self.add_range(server, tag, number..number.saturating_add(1));
            }
            Gtid::Mariadb(domain, server, number) => {
                self.domains.insert(domain, (server, number));
            }
        }
    }

    fn add_range(&mut self, server: Uuid, tag: &str, mut new: Range<u64>) {
        let ranges = self.numbers.entry((server, tag.to_owned())).or_default();
        let first = ranges.partition_point(|range| range.end < new.start);
        let end = ranges.partition_point(|range| range.start <= new.end);
        for touching in ranges.drain(first..end) {
            new = touching.start.min(new.start)..touching.end.max(new.end);
        }
        ranges.insert(first, new);
    }

    pub(super) fn has(&self, gtid: &Gtid) -> bool {
        let mut one = Self::default();
        one.add(gtid);
        self.covers(&one)
    }

    /// Whether this has every transaction that `other` has.
    pub fn covers(&self, other: &Self) -> bool {
        let has_numbers = |(origin, wanted): (&(Uuid, String), &Vec<Range<u64>>)| {
            let held = self.numbers.get(origin).map_or(&[][..], Vec::as_slice);
            let within = |a: &Range<u64>, b: &Range<u64>| b.start <= a.start && a.end <= b.end;
            wanted.iter().all(|a| held.iter().any(|b| within(a, b)))
        };
        let has_domain = |(domain, &(_, wanted)): (&u32, &(u32, u64))| {
            let held = self.domains.get(domain);
            held.is_some_and(|&(_, number)| number >= wanted)
        };
        other.numbers.iter().all(has_numbers) && other.domains.iter().all(has_domain)
    }

    /// For MySQL's request. Only a set with a tag takes the newer form, which older servers lack.
    pub fn encoded(&self) -> Vec<u8> {
        let tagged = self.numbers.keys().any(|(_, tag)| !tag.is_empty());
        let count = self.numbers.len() as u64;
        let head = if tagged {
            1 << 56 | count << 8 | 1
        } else {
            count
        };
        let mut bytes = head.to_le_bytes().to_vec();
        for ((server, tag), ranges) in &self.numbers {
            bytes.extend(server.as_bytes());
            if tagged {
                bytes.push((tag.len() as u8) << 1);
                bytes.extend(tag.bytes());
            }
            bytes.extend((ranges.len() as u64).to_le_bytes());
            let ends = ranges.iter().flat_map(|range| [range.start, range.end]);
            bytes.extend(ends.flat_map(u64::to_le_bytes));
        }
        bytes
    }

    fn add_text(&mut self, text: &str) -> Option<()> {
        let Some((server, rest)) = text.split_once(':') else {
            let [domain, server, number]: [&str; 3] =
                Vec::from_iter(text.split('-')).try_into().ok()?;
            let (domain, server) = (domain.parse().ok()?, server.parse().ok()?);
            self.add(&Gtid::Mariadb(domain, server, number.parse().ok()?));
            return Some(());
        };
        let (server, mut tag) = (server.parse().ok()?, "");
        for part in rest.split(':') {
            if !part.starts_with(|c: char| c.is_ascii_digit()) {
                tag = part;
                continue;
            }
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            self.add_range(server, tag, first..last.max(first).checked_add(1)?);
        }
        Some(())
    }
}

impl FromStr for Gtids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut set = Self::default();
        for part in text.split(',').map(str::trim).filter(|p| !p.is_empty()) {
            set.add_text(part)
                .ok_or_else(|| format!("{part:?} is not a GTID set"))?;
        }
        Ok(set)
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = self.numbers.iter().map(|((server, tag), ranges)| {
            let ranges = ranges.iter().map(|range| match range.end - 1 {
                last if last == range.start => last.to_string(),
                last => format!("{}-{last}", range.start),
            });
            let head = [server.to_string(), tag.clone()].into_iter();
            Vec::from_iter(head.filter(|part| !part.is_empty()).chain(ranges)).join(":")
        });
        let domains = self.domains.iter();
        let domains =
            domains.map(|(domain, (server, number))| format!("{domain}-{server}-{number}"));
        f.write_str(&Vec::from_iter(numbers.chain(domains)).join(","))
    }
}

impl fmt::Display for Gtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut alone = Gtids::default();
        alone.add(self);
        alone.fmt(f)
    }
}

impl From<Gtids> for String {
    fn from(set: Gtids) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for Gtids {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The transaction that a change belongs to.
#[derive(Clone, Debug)]
pub struct Commit {
    pub gtid: Gtid,
    pub file: Arc<str>,
    pub offset: u32,
    /// Rises with the order of commits, on one server.
    pub place: u64,
    /// Seconds since 1970.
    pub time: u32,
    pub server: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: Uuid = Uuid::from_u128(7);

    fn set(rest: &str) -> Gtids {
        format!("{SERVER}:{rest}").parse().unwrap()
    }

    #[test]
    fn a_hole_stays_until_it_is_filled() {
        let mut held = set("1-3:5:ops:2");
        assert_eq!(held.to_string(), format!("{SERVER}:1-3:5,{SERVER}:ops:2"));
        assert!(!held.covers(&set("4")) && !held.covers(&set("ops:1")));
        held.add(&Gtid::Mysql(SERVER, String::new(), 4));
        assert_eq!(held, set("1-5:ops:2"));
        assert!(held.covers(&set("2-5")));
    }

    #[test]
    fn each_domain_counts_for_itself() {
        let held: Gtids = "0-1-9,\n4-2-3".parse().unwrap();
        assert!(held.covers(&"0-2-9".parse().unwrap()));
        assert!(!held.covers(&"4-2-4".parse().unwrap()));
    }
}
