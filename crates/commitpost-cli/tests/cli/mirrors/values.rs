//! A mirror holds every value that its source can hold, or rejects the event.

use super::{Pair, assert_equal, audit, pairs};

pairs!(mysql_keeps_what_only_a_lax_sql_mode_can_write: mysql_log to mysql as mysql);
async fn mysql_keeps_what_only_a_lax_sql_mode_can_write(pair: Pair) {
    pair.on_both(
        "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, n int, day date, moment datetime(3), y year,
             choice enum('a', '1'), flags set('x'), words varchar(9), stamp timestamp NULL,
             touched timestamp(6) NOT NULL DEFAULT current_timestamp(6) ON UPDATE current_timestamp(6),
             twice int AS (n * 2) STORED, thrice int AS (n * 3) VIRTUAL)",
    ).await;
    let mode = match commitpost_testkit::Mysql::is_mariadb() {
        true => "TRADITIONAL,NO_BACKSLASH_ESCAPES,EMPTY_STRING_IS_NULL,PAD_CHAR_TO_FULL_LENGTH",
        false => "TRADITIONAL,NO_BACKSLASH_ESCAPES",
    };
    pair.copy
        .exec(&format!(
            "SET GLOBAL sql_mode = '{mode}', GLOBAL time_zone = '+05:45'"
        ))
        .await;
    let lax = "SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_BACKSLASH_ESCAPES';";
    pair.source
        .exec(&format!(
            r"{lax} INSERT INTO t (id, n, day, moment, y, choice, flags, words, stamp) VALUES
            (0, 1, '2024-01-01', '2024-01-01', 2024, 'a', 'x', 'a\b', '2024-03-31 02:30:00'),
            (5, 1, '0000-00-00', '2024-00-10', 0, '1', '', '', '0000-00-00'),
            (6, 1, '2024-02-31', '2023-02-29 10:00:00.5', NULL, 'a', NULL, NULL, NULL),
            (7, 1, NULL, NULL, NULL, 'no such', NULL, NULL, NULL)"
        ))
        .await;
    let select = "SET time_zone = '+00:00'; SELECT * FROM t ORDER BY id";
    for _ in 0..2 {
        let drain = pair.project.drain().await;
        assert_eq!(
            pair.copy.rows(select).await,
            pair.source.rows(select).await,
            "{drain:?}"
        );
        pair.source
            .exec(&format!("{lax} UPDATE t SET n = n + 1, touched = touched"))
            .await;
    }
    pair.project.drain().await;
    assert_equal(&pair.project).await;
}

pairs!(a_key_that_a_double_cannot_tell_from_its_neighbour_names_one_row:
    mysql_log to mysql as mysql, mysql_log to postgres as postgres, mysql_log to sqlite as sqlite);
async fn a_key_that_a_double_cannot_tell_from_its_neighbour_names_one_row(pair: Pair) {
    pair.source.exec(
        "CREATE TABLE t (a decimal(30, 2), b float, c bigint unsigned, d enum('z', 'y'), e datetime(3),
             f varbinary(4), PRIMARY KEY (d, a, b, c, e, f));
         CREATE TABLE seed (n int); INSERT INTO seed VALUES (1), (2), (3), (4), (5);
         INSERT INTO t SELECT 12345678901234567890123.10 + x.n, 0.1, 18446744073709551600 + y.n, 1 + x.n % 2,
             '2024-01-01 10:00:00.5', x'00ff' FROM seed x, seed y",
    ).await;
    pair.drain_into_suggested_table().await;
    pair.source
        .exec("DELETE FROM t WHERE a = 12345678901234567890124.10 AND c = 18446744073709551601")
        .await;
    pair.project.drain().await;
    assert_eq!(pair.copy.number("SELECT count(*) FROM t").await, 24);
    assert_equal(&pair.project).await;
}

pairs!(a_value_that_the_copy_would_alter_is_a_dead_letter:
    postgres_log to postgres as postgres, postgres_log to mysql as mysql);
async fn a_value_that_the_copy_would_alter_is_a_dead_letter(pair: Pair) {
    pair.source.exec(
        "CREATE TABLE t (id int PRIMARY KEY, cost numeric DEFAULT 1.5, at timestamp DEFAULT '2024-01-01',
             words text DEFAULT 'ab', size float8 DEFAULT 0.5, day timestamp DEFAULT '2024-01-01', n int DEFAULT 0,
             seen timestamp DEFAULT '2024-01-01');
         INSERT INTO t (id) VALUES (0), (1), (2), (3), (4), (5), (6), (7); UPDATE t SET seen = NULL WHERE id = 7;
         UPDATE t SET cost = 1.25 WHERE id = 1; UPDATE t SET at = at + '0.4 s' WHERE id = 2;
         UPDATE t SET words = 'ab   ' WHERE id = 3; UPDATE t SET size = 0.123456789012 WHERE id = 4;
         UPDATE t SET day = day + '1 h' WHERE id = 5; UPDATE t SET n = 1 WHERE id = 6",
    ).await;
    pair.copy.exec(
        "CREATE TABLE t (id int PRIMARY KEY, cost decimal(5, 1), at timestamp(0) NULL, words varchar(3),
             size float4, day date, n int GENERATED ALWAYS AS (id * 0) STORED, seen timestamp NOT NULL)",
    ).await;
    pair.project.run(&["run", "--drain"]).await;
    assert_eq!(pair.copy.rows("SELECT id FROM t").await, [["0"]]);
    let letters = pair.dead_letters().await;
    assert_eq!(letters.len(), 7);
    for (letter, column) in letters
        .iter()
        .zip(["cost", "at", "words", "size", "day", "n", "seen"])
    {
        assert!(
            letter
                .replace(['`', '\''], "\"")
                .contains(&format!("\"{column}\"")),
            "{letter}"
        );
    }
}

pairs!(an_identity_or_a_time_zone_of_the_copy_changes_no_value: postgres_log to postgres as postgres);
async fn an_identity_or_a_time_zone_of_the_copy_changes_no_value(pair: Pair) {
    let table = "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        serial int GENERATED ALWAYS AS IDENTITY, at timestamp)";
    pair.source
        .exec(&format!(
            "{table}; INSERT INTO t (at) VALUES ('2024-03-31 02:30')"
        ))
        .await;
    let zoned = table.replace("timestamp", "timestamptz");
    pair.copy
        .exec(&format!(
            "{zoned}; ALTER ROLE ALL SET TimeZone = 'Europe/Berlin'"
        ))
        .await;
    pair.project.drain().await;
    let at = pair.copy.rows("SELECT at AT TIME ZONE 'UTC' FROM t").await;
    assert_eq!(at, [["2024-03-31 02:30:00"]]);

    pair.source.exec("UPDATE t SET serial = DEFAULT").await;
    pair.project.run(&["run", "--drain"]).await;
    let letter = pair.dead_letters().await.concat();
    pair.copy.exec(letter.split_once("Run ").unwrap().1).await;
    pair.project.run(&["dead", "retry", "--all"]).await.ok();
    pair.project.drain().await;
    assert_equal(&pair.project).await;
}

pairs!(keys_that_the_copy_takes_for_one_do_not_overwrite_each_other: postgres_log to mysql as mysql);
async fn keys_that_the_copy_takes_for_one_do_not_overwrite_each_other(pair: Pair) {
    pair.on_both("CREATE TABLE t (id varchar(9) PRIMARY KEY, n int)")
        .await;
    pair.source
        .exec("INSERT INTO t VALUES ('bob', 1), ('ann', 1)")
        .await;
    pair.project.drain().await;
    pair.source
        .exec("INSERT INTO t VALUES ('Bob', 2); UPDATE t SET id = 'Ann' WHERE id = 'ann'")
        .await;
    pair.project.run(&["run", "--drain"]).await;
    assert_eq!(
        pair.copy
            .rows("SELECT id FROM t ORDER BY id")
            .await
            .concat(),
        ["Ann", "bob"]
    );
    assert!(pair.dead_letters().await.concat().contains("collation"));
}

pairs!(mysql_types_fit_the_suggested_copy:
    mysql_log to postgres as postgres, mysql_log to sqlite as sqlite);
async fn mysql_types_fit_the_suggested_copy(pair: Pair) {
    pair.source.exec(
        r#"CREATE TABLE t (id int unsigned PRIMARY KEY, a tinyint(1), b bigint unsigned, c decimal(40, 10),
             d float, e double, f bit(64), g year, h date, i datetime(6), j timestamp(3) NULL, k time(2),
             l char(4), m mediumtext, n binary(3), o blob, p enum('x', ''), q set('x', 'y'), r json, s point);
         SET time_zone = '+03:00';
         INSERT INTO t VALUES
             (4294967295, -128, 18446744073709551615, -123456789012345678901234567890.0000000010, 131072.125,
              1e23, ~0, 2155, '0001-01-01', '9999-12-31 23:59:59.999999', '2024-03-31 02:30:00.100', '-838:59:59',
              'é ', '\x00 "q"', x'00', x'5c78ff', '', 'x,y', '{"b": [1.10, null], "a": "é"}', point(1, 2)),
             (0, 1, 0, 0, -3.4e38, 4.9e-324, 5, 0, '2024-02-29', '2024-02-29', '1970-01-01 03:00:01', '24:00:00.5',
              '', '', x'', x'', 'x', '', 'null', NULL),
             (1, NULL, NULL, 12.5, 0.1, 2.2250738585072011e-308, NULL, NULL, NULL, NULL, NULL, NULL,
              NULL, NULL, NULL, NULL, NULL, NULL, '"text"', NULL)"#,
    ).await;
    pair.drain_into_suggested_table().await;
    let select = "SELECT b, c, l, m, q FROM t WHERE id > 1";
    assert_eq!(pair.copy.rows(select).await, pair.source.rows(select).await);
    pair.source.exec("UPDATE t SET a = 7").await;
    pair.project.drain().await;
    assert_eq!(pair.dead_letters().await, [""; 0]);
    assert_equal(&pair.project).await;
    pair.copy
        .exec("UPDATE t SET e = 1.0000000000000001e23, k = '00:00:01', o = NULL WHERE id > 1")
        .await;
    assert_eq!(
        audit(&pair.project).await.1,
        ["t different 4294967295 e k o"]
    );
}

pairs!(a_mysql_value_that_postgres_cannot_hold_is_a_dead_letter: mysql_log to postgres as postgres);
async fn a_mysql_value_that_postgres_cannot_hold_is_a_dead_letter(pair: Pair) {
    pair.on_both("CREATE TABLE t (id int PRIMARY KEY, day date, words text, flag boolean)")
        .await;
    pair.source.exec(
        "INSERT INTO t VALUES (1, '0000-00-00', '', 0), (2, NULL, x'610062', 0), (3, NULL, '', 2), (4, NULL, '', 1)",
    ).await;
    pair.project.run(&["run", "--drain"]).await;
    assert_eq!(pair.dead_letters().await.len(), 3);
    assert_eq!(
        audit(&pair.project).await.1,
        ["t unknown 1", "t unknown 2", "t unknown 3"]
    );
}

pairs!(postgres_types_are_equal_in_their_copy:
    postgres_log to postgres as postgres, postgres_log to sqlite as sqlite);
async fn postgres_types_are_equal_in_their_copy(pair: Pair) {
    let table = include_str!("../capture/values.sql");
    pair.source
        .exec(&format!("{table} {}", include_str!("../capture/rows.sql")))
        .await;
    if pair.copy.url().starts_with("postgres") {
        pair.copy.exec(table).await;
        pair.project.drain().await;
    } else {
        pair.drain_into_suggested_table().await;
    }
    assert_equal(&pair.project).await;
    pair.copy
        .exec("UPDATE t SET grid = '{}', address = '10.9.9.9' WHERE id = 1")
        .await;
    assert_eq!(audit(&pair.project).await.1, ["t different 1 grid address"]);
}

pairs!(postgres_types_fit_the_suggested_copy: postgres_log to mysql as mysql);
async fn postgres_types_fit_the_suggested_copy(pair: Pair) {
    pair.source.exec(
        r#"CREATE TABLE t (id uuid, at timestamptz, a boolean, b numeric, c real, d float8, e bytea, f jsonb,
             g int[], h time, i interval, j char(4), k inet, PRIMARY KEY (id, at));
         INSERT INTO t VALUES (gen_random_uuid(), now(), true, 12.50, 0.1, 1e23, '\x00ff', '{"a": [1.10, "é", 0.12345678901234567891]}',
             '{1,NULL}', '10:00:00.5', '1 day', 'ab', '10.0.0.1');
         INSERT INTO t (id, at, a, f) VALUES (gen_random_uuid(), '2024-01-01', false, 'null')"#,
    ).await;
    pair.drain_into_suggested_table().await;
    assert_eq!(pair.dead_letters().await, [""; 0]);
    assert_equal(&pair.project).await;
}
