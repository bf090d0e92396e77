//! What a table can be ordered by.

use super::{is_postgres, polling};
use crate::{
    db::{Db, Server},
    support::{OUT, each},
};

/// Commits `count` events of one key, whose ids fall as their payloads rise. On PostgreSQL one is in a savepoint.
async fn write(db: &Db, first: usize, count: usize) {
    let insert = |n: usize| {
        let id = 900 - n;
        let insert =
            format!("INSERT INTO mail (id, aggregate, payload) VALUES ('e{id}', 'k', '{n}');");
        match n == 1 && is_postgres(db) {
            true => format!("SAVEPOINT s; {insert} RELEASE s;"),
            false => insert,
        }
    };
    let inserts: String = (first..first + count).map(insert).collect();
    db.exec(&format!("BEGIN; {inserts} COMMIT")).await;
}

on!(mysql, postgres, sqlite: events_with_one_time_go_in_the_order_of_writing);
async fn events_with_one_time_go_in_the_order_of_writing(db: Db) {
    db.init().await;
    let time = match db.server {
        Server::Postgres(_) => "timestamptz DEFAULT now()",
        Server::Mysql(_) | Server::Sqlite(_) => "datetime DEFAULT CURRENT_TIMESTAMP",
    };
    db.exec(&format!(
        "CREATE TABLE mail (id varchar(9) PRIMARY KEY, aggregate text, payload text, \
         published boolean, created_at {time})"
    ))
    .await;
    let project = polling(&db, "table = 'mail'\ncolumns.order_by = 'created_at'");
    let doctor = async || project.run(&["doctor"]).await.ok().stdout;
    if db.is_mysql() {
        let advice = doctor().await;
        let fix = &advice[advice.find("ALTER TABLE").expect(&advice)..];
        db.exec(fix.split(';').next().unwrap()).await;
        assert!(!doctor().await.contains("that tie"));
    }
    for first in [0, 3, 6] {
        write(&db, first, 3).await;
    }
    doctor().await;
    project.drain().await;
    let expected = Vec::from_iter((0..9).map(|n| n.to_string()));
    assert_eq!(each(&project.events(OUT), "data"), expected);
}

#[tokio::test]
async fn ties_between_transactions_go_by_an_integer_id() {
    let db = Db::postgres().await;
    db.init().await;
    db.exec(
        "CREATE TABLE mail (id bigint PRIMARY KEY, aggregate text, payload text, \
         published boolean, created_at timestamptz DEFAULT '2024-01-02 03:04:05Z')",
    )
    .await;
    let insert = |n: usize| format!("INSERT INTO mail VALUES ({n}, 'k', '{n}');");
    db.exec(&format!("BEGIN; {}{} COMMIT", insert(1), insert(2)))
        .await;
    db.exec(&insert(3)).await;
    let project = polling(&db, "table = 'mail'\ncolumns.order_by = 'created_at'");
    project.drain().await;
    assert_eq!(each(&project.events(OUT), "data"), ["1", "2", "3"]);
}

on!(mysql, postgres, sqlite: a_drain_ends_whatever_type_orders_the_table);
async fn a_drain_ends_whatever_type_orders_the_table(db: Db) {
    db.init().await;
    let uuids = [
        "'00000000-0000-7000-8000-000000000001'",
        "'00000000-0000-7000-8000-00000000000a'",
    ];
    let types = match db.server {
        Server::Postgres(_) => vec![
            ("uuid", uuids),
            ("bytea", [r"'\x01'", r"'\xff'"]),
            ("boolean", ["false", "true"]),
        ],
        Server::Mysql(_) => vec![
            ("binary(1)", ["x'01'", "x'ff'"]),
            ("float", ["0.05", "0.1"]),
        ],
        Server::Sqlite(_) => vec![
            ("blob", ["x'41'", "x'42'"]),
            ("real", ["1.5", "2460000.1234567812"]),
        ],
    };
    for (kind, [low, high]) in types {
        // The first scan takes 16 rows, which leaves the highest for a second one.
        let rows = (1..=17).map(|id| {
            format!(
                "({id}, {}, 'k', '{id}', 'e{id}')",
                if id < 17 { low } else { high }
            )
        });
        db.exec(&format!(
            "CREATE TABLE mail (id bigint PRIMARY KEY, place {kind}, aggregate text, payload text, \
               event_id text);
             INSERT INTO mail VALUES {}",
            Vec::from_iter(rows).join(", ")
        ))
        .await;
        let project = polling(
            &db,
            "table = 'mail'\ncolumns.order_by = 'place'\nafter_ack = 'delete'",
        );
        project.drain().await;
        let expected = Vec::from_iter((1..=17).map(|n| n.to_string()));
        assert_eq!(each(&project.events(OUT), "data"), expected, "{kind}");
        db.exec("DROP TABLE mail").await;
    }
}
