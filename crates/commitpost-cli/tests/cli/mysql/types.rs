//! Random rows of every column type, at their limits: the binlog, a snapshot, a mirror and an
//! independent `SELECT` must all agree.

use std::collections::HashMap;

use commitpost_testkit::{Mysql, Process};
use fastrand::Rng;
use serde_json::{Value, value::RawValue};

use super::{capture::mirrored, either, started};
use crate::{db::Db, support::OUT};

const ROWS: usize = 120;

struct Column {
    declared: String,
    /// Makes a literal.
    value: Box<dyn Fn(&mut Rng) -> String>,
    /// An expression on `?` for the text that an event must have.
    shown: &'static str,
}

const HEX: &str = r"concat('\x', lower(hex(?)))";

fn column(
    declared: impl ToString,
    shown: &'static str,
    value: impl Fn(&mut Rng) -> String + 'static,
) -> Column {
    let (declared, value) = (declared.to_string(), Box::new(value));
    Column {
        declared,
        value,
        shown,
    }
}

fn one_of(declared: &str, shown: &'static str, literals: &'static [&'static str]) -> Column {
    column(declared, shown, move |rng| {
        rng.choice(literals).unwrap().to_string()
    })
}

/// Often an end of the range, or next to zero.
fn within(rng: &mut Rng, least: i128, most: i128) -> i128 {
    let any = rng.i128(least..=most);
    rng.choice([least, most, 0, -5, 1, any, any, any])
        .unwrap()
        .clamp(least, most)
}

fn digits(rng: &mut Rng, count: usize) -> String {
    let style = rng.u8(..4);
    let digit = |at: usize| match style {
        0 => '9',
        1 if at + 1 < count => '0',
        _ => rng.digit(10),
    };
    (0..count).map(digit).collect()
}

fn text(rng: &mut Rng, alphabet: &str, most: usize) -> String {
    let (alphabet, count) = (
        Vec::from_iter(alphabet.chars()),
        within(rng, 0, most as i128),
    );
    let text = String::from_iter((0..count).map(|_| rng.choice(&alphabet).unwrap()));
    format!("'{}'", text.replace('\'', "''"))
}

fn bytes(rng: &mut Rng, most: usize) -> String {
    let count = within(rng, 0, most as i128);
    let hex = (0..count).map(|_| rng.choice(["00", "20", "ff", "61"]).unwrap());
    format!("x'{}'", String::from_iter(hex))
}

fn json(rng: &mut Rng, depth: u8) -> String {
    let several = |rng: &mut Rng| Vec::from_iter((0..rng.u8(..4)).map(|_| json(rng, depth + 1)));
    match rng.u8(..if depth < 3 { 8 } else { 5 }) {
        0 => rng
            .choice([
                "null", "true", "false", "0.0", "1e15", "1e14", "1.5e-15", "1e-16",
            ])
            .unwrap()
            .into(),
        1 => (within(rng, i64::MIN.into(), u64::MAX.into()) >> (16 * rng.u8(..4))).to_string(),
        2 => format!("{:.5e}", (rng.f64() - 0.5) * 10_f64.powi(rng.i32(-12..20))),
        3 => r#""a\"\\\n\u0001é🧾/""#.into(),
        4 => format!(
            "\"{}\"",
            "x".repeat(rng.choice([0, 0, 200, 200, 200, 70_000]).unwrap())
        ),
        5 => format!("[{}]", several(rng).join(",")),
        _ => {
            let members = several(rng).into_iter().zip(["é", "bb", "a"]);
            format!(
                "{{{}}}",
                Vec::from_iter(members.map(|(value, key)| format!("\"{key}\":{value}"))).join(",")
            )
        }
    }
}

fn columns(major: u32) -> Vec<Column> {
    let mut all = vec![one_of("year", "? + 0", &["0", "1901", "2155"])];
    for (name, bits) in [
        ("tiny", 8),
        ("small", 16),
        ("medium", 24),
        ("", 32),
        ("big", 64),
    ] {
        let half = 1_i128 << (bits - 1);
        all.push(column(format!("{name}int"), "?", move |rng| {
            within(rng, -half, half - 1).to_string()
        }));
        all.push(column(format!("{name}int unsigned"), "?", move |rng| {
            within(rng, 0, 2 * half - 1).to_string()
        }));
    }
    for (precision, scale) in [
        (1, 0),
        (1, 1),
        (10, 2),
        (18, 9),
        (19, 0),
        (30, 30),
        (65, 0),
        (65, 30),
    ] {
        all.push(column(
            format!("decimal({precision},{scale})"),
            "?",
            move |rng| {
                let sign = rng.choice(["", "-"]).unwrap();
                format!(
                    "{sign}{}.{}",
                    digits(rng, precision - scale),
                    digits(rng, scale)
                )
            },
        ));
    }
    for bits in [1, 9, 64] {
        all.push(column(
            format!("bit({bits})"),
            "CAST(? AS UNSIGNED)",
            move |rng| within(rng, 0, (1 << bits) - 1).to_string(),
        ));
    }
    for places in 0..=6_usize {
        let fraction =
            move |rng: &mut Rng| format!("{}{}", &"."[..places.min(1)], digits(rng, places));
        all.push(column(format!("time({places})"), "?", move |rng| {
            let (sign, hours) = (rng.choice(["", "-"]).unwrap(), within(rng, 0, 837));
            let rest = rng.choice(["00:01", "59:59", "12:00"]).unwrap();
            format!("'{sign}{hours}:{rest}{}'", fraction(rng))
        }));
        all.push(column(
            format!("datetime({places})"),
            "replace(?, ' ', 'T')",
            move |rng| {
                let moments = [
                    "1000-01-01 00:00:00",
                    "9999-12-31 23:59:59",
                    "2024-02-29 12:34:56",
                    "2024-00-00 00:00:00",
                ];
                format!("'{}{}'", rng.choice(moments).unwrap(), fraction(rng))
            },
        ));
        all.push(column(
            format!("timestamp({places}) NULL"),
            "concat(replace(?, ' ', 'T'), '+00:00')",
            move |rng| {
                let moments = [
                    "1970-01-01 09:00:01",
                    "2038-01-19 12:14:07",
                    "2024-03-10 17:00:00",
                ];
                rng.choice(moments)
                    .filter(|_| rng.u8(..8) > 0)
                    .map_or("0".into(), |at| format!("'{at}{}'", fraction(rng)))
            },
        ));
    }
    let wide = "a é'\\\"\n注🧾";
    for (declared, alphabet, most) in [
        ("char(3)", wide, 3),
        ("char(255)", wide, 255),
        ("varchar(63)", wide, 63),
        ("varchar(300)", wide, 300),
        ("tinytext", wide, 60),
        ("text", wide, 300),
        ("mediumtext", wide, 9),
        ("longtext", wide, 9),
        ("varchar(9) CHARACTER SET latin1", "aé€ÿŸ\u{81}", 9),
        ("varchar(9) CHARACTER SET utf8mb3", "aé注", 9),
        ("char(9) CHARACTER SET ucs2", "a é注", 9),
        ("varchar(9) CHARACTER SET utf16", wide, 9),
        ("char(9) CHARACTER SET utf32", wide, 9),
    ] {
        all.push(column(declared, "CONVERT(? USING utf8mb4)", move |rng| {
            text(rng, alphabet, most)
        }));
    }
    for declared in [
        "binary(9)",
        "varbinary(300)",
        "tinyblob",
        "blob",
        "mediumblob",
        "longblob",
    ] {
        all.push(column(declared, HEX, |rng| bytes(rng, 9)));
    }
    let labels = |count| Vec::from_iter((0..count).map(|n| format!("'é{n}'"))).join(",");
    all.extend([
        column(format!("enum({})", labels(300)), "?", |rng| {
            within(rng, 1, 300).to_string()
        }),
        column(
            format!("enum({}) CHARACTER SET latin1", labels(3)),
            "?",
            |rng| rng.u8(1..4).to_string(),
        ),
        one_of("enum('q', 'é') CHARACTER SET binary", HEX, &["1", "2"]),
        one_of("set('q', 'é') CHARACTER SET binary", HEX, &["0", "1", "3"]),
        column(format!("set({})", labels(62)), "?", |rng| {
            within(rng, 0, (1 << 62) - 1).to_string()
        }),
        one_of(
            "float",
            "CAST(? AS DOUBLE)",
            &["0", "0.1", "-3.402823e38", "1.17549435e-38", "16777216"],
        ),
        one_of(
            "double",
            "?",
            &[
                "0",
                "0.1",
                "-1.7976931348623157e308",
                "2.2250738585072014e-308",
                "1e15",
            ],
        ),
        one_of("int(6) zerofill", "? + 0", &["0", "42"]),
        one_of("decimal(6,2) zerofill", "? + 0", &["0", "4.2"]),
        one_of(
            "date",
            "?",
            &[
                "'1000-01-01'",
                "'9999-12-31'",
                "'0000-00-00'",
                "'2024-02-29'",
            ],
        ),
        one_of(
            "geometry",
            HEX,
            &["point(1, 2)", "linestring(point(0, 0), point(1.5, 1))"],
        ),
        one_of("point", HEX, &["point(-1e9, 0.5)"]),
        column("json", "?", |rng| format!("'{}'", json(rng, 0))),
        one_of("varchar(9) CHARACTER SET latin1", "?", &["'é'"]),
    ]);
    all.extend(either(
        vec![
            one_of("uuid", "?", &["'123e4567-e89b-12d3-a456-426614174000'", "'018f0000-0000-7000-8000-000000000100'", "'00000000-0000-0000-0000-000000000000'"]),
            one_of("inet4", "?", &["'0.0.0.0'", "'10.1.0.0'"]),
            one_of("inet6", "?", &["'::'", "'::1'", "'::ffff:1.2.3.4'", "'::1.2.3.4'", "'1:0:2:3:4:5:6:7'", "'1:0:0:2:0:0:0:0'"]),
        ],
        vec![one_of("json", "?", &[
            "json_array(-1.50, CAST('2024-02-29' AS DATE), CAST('-1:02:03.4' AS TIME(1)), CAST('2024-02-29 01:02:03' AS DATETIME), x'00ff')",
        ])],
    ));
    if !Mysql::is_mariadb() && major >= 9 {
        all.insert(
            0,
            one_of("vector(2)", HEX, &["string_to_vector('[1.5, -2]')"]),
        );
    }
    all
}

fn agrees(declared: &str, ours: &RawValue, selected: &str) -> bool {
    let value: Value = serde_json::from_str(ours.get()).unwrap();
    match (declared, value) {
        ("float", Value::Number(_)) => ours.get().parse::<f32>() == selected.parse(),
        ("double", Value::Number(_)) => ours.get().parse::<f64>() == selected.parse(),
        ("json", _) if !Mysql::is_mariadb() && selected != "NULL" => ours.get() == selected,
        (_, Value::String(text)) => text == selected,
        (_, Value::Null) => selected == "NULL",
        _ => ours.get() == selected,
    }
}

fn member<'a>(json: &'a str, name: &str) -> &'a RawValue {
    serde_json::from_str::<HashMap<&str, &RawValue>>(json).unwrap()[name]
}

#[tokio::test]
async fn every_type_is_the_same_from_the_binlog_a_snapshot_a_mirror_and_select() {
    let seed = std::env::var("COMMITPOST_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (db, mut rng) = (Db::mysql_log().await, Rng::with_seed(seed));
    let columns = columns(
        db.number("SELECT CAST(substring_index(version(), '.', 1) AS SIGNED)")
            .await as u32,
    );
    let declared = columns
        .iter()
        .enumerate()
        .map(|(n, column)| format!("c{n} {}", column.declared));
    let derived = "next bigint AS (id + 1) VIRTUAL, twice bigint AS (id * 2) STORED";
    db.exec(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, {}, {derived})",
        Vec::from_iter(declared).join(", ")
    ))
    .await;
    let project = mirrored(&db, &["t"]).await;
    let drain = async || {
        let mut command = project.command(&["run", "--drain"]);
        Process::run(command.env("TZ", "America/Chicago"))
            .await
            .ok();
    };
    drain().await;
    let session = db.session().await;
    session.exec("SET time_zone = '+09:00'").await;
    for id in 0..ROWS {
        let value = |column: &Column| {
            if rng.u8(..12) == 0 {
                "NULL".to_owned()
            } else {
                (column.value)(&mut rng)
            }
        };
        let values = Vec::from_iter(columns.iter().map(value)).join(", ");
        session
            .exec(&format!(
                "INSERT INTO t VALUES ({id}, {values}, DEFAULT, DEFAULT)"
            ))
            .await;
    }
    drain().await;
    let shown = columns
        .iter()
        .enumerate()
        .map(|(n, column)| column.shown.replace('?', &format!("c{n}")));
    let select = format!(
        "SET time_zone = '+00:00'; SELECT {} FROM",
        Vec::from_iter(shown).join(", ")
    );
    let selected = db.rows(&format!("{select} t ORDER BY id")).await;
    let copied = db.rows(&format!("{select} copy.t ORDER BY id")).await;
    project.run(&["snapshot", "t"]).await.ok();
    drain().await;

    let text = std::fs::read_to_string(project.path(OUT)).unwrap();
    let rows = Vec::from_iter(
        text.lines()
            .map(|line| member(member(line, "data").get(), "after").get()),
    );
    assert_eq!(
        (rows.len(), copied.len()),
        (2 * ROWS, ROWS),
        "a schema event, or a dead letter"
    );
    let mut wrong = std::collections::BTreeMap::new();
    for id in 0..ROWS {
        let [streamed, loaded] = [id, ROWS + id]
            .map(|at| serde_json::from_str::<HashMap<&str, &RawValue>>(rows[at]).unwrap());
        assert_eq!(streamed["next"].get(), (id + 1).to_string());
        for (n, Column { declared, .. }) in columns.iter().enumerate() {
            let (streamed, loaded) = (streamed[&*format!("c{n}")], loaded[&*format!("c{n}")]);
            let (selected, copied) = (&selected[id][n], &copied[id][n]);
            // JSON's text does not say which numbers were decimals.
            let is_copied = copied == selected || copied == &selected.replace("-1.50,", "-1.5,");
            if !agrees(declared, streamed, selected) || streamed.get() != loaded.get() || !is_copied
            {
                let all = [selected, streamed.get(), loaded.get(), copied]
                    .map(|text| format!("{text:.200}"));
                wrong.insert(format!("{declared:.40}"), all);
            }
        }
    }
    assert!(
        wrong.is_empty(),
        "seed {seed}: selected, streamed, loaded, copied: {wrong:#?}"
    );
}

#[tokio::test]
async fn bytes_that_are_not_text_do_not_change_a_values_form() {
    let db = Db::mysql_log().await;
    // MySQL refuses a label that is not UTF-8.
    let (label, shown) = either(("x'ff'", r"\xff"), ("'z'", r"\x7a"));
    db.exec(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, e enum('q', {label}) CHARSET binary,
             a varchar(9) CHARSET ascii, u varchar(9) CHARSET ucs2, m varchar(9) CHARSET utf8mb4)"
    ))
    .await;
    let project = started(&db, "capture = ['t']").await;
    let ascii = either("_binary x'41c3a9'", "'A??'");
    db.exec(&format!(
        "SET sql_mode = ''; INSERT INTO t VALUES (1, 2, {ascii}, _binary x'0041d83d', _binary x'41eda080')"
    ))
    .await;
    project.drain().await;
    project.run(&["snapshot", "t"]).await.ok();
    project.drain().await;
    let [streamed, loaded] = &project.events(OUT)[..] else {
        panic!("{:?}", project.events(OUT));
    };
    let row = &streamed["data"]["after"];
    assert_eq!(row, &loaded["data"]["after"]);
    assert_eq!([&row["e"], &row["a"]], [shown, "A??"]);
    for text in [&row["u"], &row["m"]] {
        assert!(text.as_str().unwrap().starts_with('A'), "{row}");
    }
}
