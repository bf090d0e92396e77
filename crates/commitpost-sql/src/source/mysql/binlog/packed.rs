//! Decimals and times, as both columns and JSON values pack them.

use crate::db::mysql::{
    cursor::{ByteCursor, Malformed},
    rows::{Day, Time},
};

/// The bytes that hold a group of so many digits.
pub(super) const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// A decimal is stored in groups of nine digits, counted outwards from the point.
pub(super) fn groups(precision: u8, scale: u8) -> impl Iterator<Item = usize> {
    let (whole, scale) = (
        usize::from(precision.saturating_sub(scale)),
        usize::from(scale),
    );
    let nines = std::iter::repeat_n(9, whole / 9 + scale / 9);
    let all = [whole % 9].into_iter().chain(nines).chain([scale % 9]);
    all.filter(|&digits| digits > 0)
}

pub(super) fn decimal(bytes: &[u8], precision: u8, scale: u8) -> Result<String, Malformed> {
    let negative = bytes.first().ok_or(Malformed)? & 0x80 == 0;
    let mut plain = Vec::from_iter(
        bytes
            .iter()
            .map(|&byte| if negative { !byte } else { byte }),
    );
    plain[0] &= 0x7f;
    let (mut stored, mut digits) = (ByteCursor(&plain), String::new());
    for width in groups(precision, scale) {
        digits += &format!("{:0width$}", stored.big(GROUP_BYTES[width])?);
    }
    let (whole, fraction) = digits.split_at(digits.len() - usize::from(scale));
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty());
    let (sign, point) = (
        if negative { "-" } else { "" },
        if scale > 0 { "." } else { "" },
    );
    Ok([sign, whole.unwrap_or("0"), point, fraction].concat())
}

pub(super) fn unpack_time(packed: u64) -> Time {
    [
        packed >> 36,
        packed >> 30 & 63,
        packed >> 24 & 63,
        packed & 0xff_ffff,
    ]
}

pub(super) fn unpack(packed: u64) -> (Day, Time) {
    let (months, day) = (packed >> 46, packed >> 41 & 31);
    (
        [months / 13, months % 13, day],
        unpack_time(packed % (1 << 41)),
    )
}
