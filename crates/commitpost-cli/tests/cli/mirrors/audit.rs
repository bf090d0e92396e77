//! `audit` of a mirror.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use super::{Pair, assert_equal, audit, mirror, numbers, pairs};
use crate::{
    db::{Db, Server},
    support::{Project, pipeline, url},
};

const ITEMS: &str = "CREATE TABLE t (id int PRIMARY KEY, n bigint, note varchar(20))";

pairs!(differing_rows_are_named_and_fail_status_until_a_rebuild_mends_them:
    postgres_log to postgres as postgres_to_postgres,
    postgres_log to mysql as postgres_to_mysql,
    postgres_log to sqlite as postgres_to_sqlite,
    mysql_log to mysql as mysql_to_mysql,
    mysql_log to postgres as mysql_to_postgres,
    mysql_log to sqlite as mysql_to_sqlite);
async fn differing_rows_are_named_and_fail_status_until_a_rebuild_mends_them(pair: Pair) {
    let Pair {
        source,
        copy,
        project,
    } = &pair;
    // The two sides sort the text key differently, and one copy has another name than its source.
    let (schema, collation) = match source.is_mysql() {
        true => ("app", "COLLATE utf8mb4_bin"),
        false => ("public", "COLLATE \"C\""),
    };
    let (lines, other) = match copy.server {
        Server::Mysql(_) => (format!("\"{schema}.u\""), "COLLATE utf8mb4_general_ci"),
        Server::Postgres(_) => ("u".to_owned(), "COLLATE \"und-x-icu\""),
        Server::Sqlite(_) => (format!("\"{schema}.u\""), "COLLATE NOCASE"),
    };
    pair.on_both(ITEMS).await;
    source.exec(&format!(
        "CREATE TABLE u (a varchar(9) {collation}, b int, cost decimal(8, 2), secret text, PRIMARY KEY (a, b));
         INSERT INTO t SELECT n, n, 'x' FROM {};
         INSERT INTO u SELECT concat(CASE n % 2 WHEN 0 THEN 'a' ELSE 'B' END, n % 10), n, 1.5, 's' FROM {}",
        numbers(5100), numbers(300),
    )).await;
    copy.exec(&format!("CREATE TABLE {lines} (b int, a varchar(9) {other}, cost decimal(9, 3), own text, PRIMARY KEY (a, b))")).await;
    pair.capture("capture = ['t', 'u']\nexclude_columns = ['u.secret']");
    project.drain().await;
    let text = project.run(&["audit"]).await.ok().stdout;
    assert!(text.contains(".t: equal, with 5100 rows"), "{text}");

    copy.exec(&format!(
        "DELETE FROM t WHERE id = 7; UPDATE t SET note = 'X', n = NULL WHERE id = 5050;
         INSERT INTO t VALUES (-1, 0, ''), (9999, 0, '');
         DELETE FROM {lines} WHERE b = 1; UPDATE {lines} SET cost = 1.501 WHERE b = 2;
         UPDATE {lines} SET own = 'mine' WHERE b = 3; INSERT INTO {lines} (a, b) VALUES ('é', 1)"
    ))
    .await;
    pair.check().await.ok();
    let expected = [
        "t different 5050 n note",
        "t extra -1",
        "t extra 9999",
        "t missing 7",
        r#"u different ["a2",2] cost"#,
        r#"u extra ["é",1]"#,
        r#"u missing ["B1",1]"#,
    ];
    assert_eq!(
        audit(project).await,
        (false, expected.map(String::from).into())
    );
    let check = pair.check().await;
    let said = check.stdout + &check.stderr;
    assert!(
        !check.status.success() && said.contains("differs from its source in 4 rows"),
        "{said}"
    );
    assert!(said.contains("commitpost rebuild"), "{said}");

    // One extra row becomes the source's own before the repair.
    source
        .exec("INSERT INTO t VALUES (9999, 1, 'real'); DELETE FROM t WHERE id BETWEEN 100 AND 5000")
        .await;
    project.run(&["rebuild"]).await.ok();
    project.drain().await;
    pair.check().await.ok();
    assert_equal(project).await;
}

pairs!(a_binary_enum_in_the_key_hides_no_row: mysql_log to mysql as mysql);
async fn a_binary_enum_in_the_key_hides_no_row(pair: Pair) {
    pair.on_both(
        "CREATE TABLE t (e enum('z', 'a') CHARSET binary, id int, note int, PRIMARY KEY (e, id))",
    )
    .await;
    for label in ["z", "a"] {
        let insert = format!("INSERT INTO t SELECT '{label}', n, 0 FROM {}", numbers(20));
        pair.source.exec(&insert).await;
    }
    pair.project.drain().await;
    pair.copy.exec("UPDATE t SET note = 1 WHERE id = 5").await;
    let (passed, findings) = audit(&pair.project).await;
    assert!(!passed && findings.len() == 2, "{findings:?}");
}

pairs!(live_writes_raise_no_alarm_and_hide_no_difference:
    postgres_log to postgres as postgres, mysql_log to mysql as mysql);
async fn live_writes_raise_no_alarm_and_hide_no_difference(pair: Pair) {
    let Pair {
        source,
        copy,
        project,
    } = &pair;
    pair.on_both(ITEMS).await;
    source
        .exec(&format!(
            "INSERT INTO t SELECT n, 0, 'x' FROM {}",
            numbers(500)
        ))
        .await;
    project.drain().await;
    copy.exec("UPDATE t SET note = 'wrong' WHERE id = 400")
        .await;
    let (_relay, done) = (project.relay(), AtomicBool::new(false));
    let write = async {
        let session = source.session().await;
        for step in (0..20_000).take_while(|_| !done.load(Relaxed)) {
            // Rows that keep coming back to an earlier state are the hardest to judge.
            let flicker = match step % 2 {
                0 => "INSERT INTO t VALUES (1000, 0, 'x')",
                _ => "DELETE FROM t WHERE id = 1000",
            };
            let id = step % 300;
            session
                .exec(&format!(
                    "UPDATE t SET n = 1 - n WHERE id IN (0, 1, 2, {id}); {flicker}"
                ))
                .await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let look = async {
        let started = format!("SELECT count(*) FROM {}", source.table("relays"));
        commitpost_testkit::eventually("the relay runs", async || {
            source.number(&started).await > 0
        })
        .await;
        for _ in 0..3 {
            let (_, mut findings) = audit(project).await;
            findings.retain(|finding| !finding.starts_with("t unknown"));
            assert_eq!(findings, ["t different 400 note"]);
        }
        assert!(!pair.check().await.status.success());
        copy.exec("UPDATE t SET note = 'x' WHERE id = 400").await;
        assert!(audit(project).await.0);
        done.store(true, Relaxed);
    };
    tokio::join!(write, look);
    pair.check().await.ok();
}

pairs!(a_row_whose_change_is_not_delivered_is_unknown:
    postgres_log to sqlite as postgres, mysql_log to sqlite as mysql);
async fn a_row_whose_change_is_not_delivered_is_unknown(pair: Pair) {
    let Pair {
        source,
        copy,
        project,
    } = &pair;
    source
        .exec(&format!(
            "{ITEMS}; INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b')"
        ))
        .await;
    copy.exec(&ITEMS.replace("n bigint", "n bigint CHECK (n < 9)"))
        .await;
    project.drain().await;
    source
        .exec("UPDATE t SET n = 9 WHERE id = 1; DELETE FROM t WHERE id = 2")
        .await;
    let stopped = project
        .run(&["audit"])
        .await
        .fails_with(&["could not be judged: 2"]);
    assert!(stopped.stdout.contains("is stopped"), "{stopped:?}");

    project.run(&["run", "--drain"]).await;
    assert_eq!(
        audit(project).await,
        (false, vec!["t unknown 1".to_owned()])
    );
    project.run(&["dead", "discard", "--all"]).await.ok();
    project.drain().await;
    assert_eq!(
        audit(project).await,
        (false, vec!["t different 1 n".to_owned()])
    );

    source.exec("UPDATE t SET n = 3").await;
    project.drain().await;
    copy.exec("DELETE FROM t; INSERT INTO t VALUES (77, 0, 'theirs')")
        .await;
    project.run(&["snapshot", "t"]).await.ok();
    project.drain().await;
    project.run(&["audit", "--shared"]).await.ok();

    pair.on_both("CREATE TABLE later (id int PRIMARY KEY)")
        .await;
    source.exec("INSERT INTO later VALUES (1)").await;
    pair.capture("capture = ['t', 'later']");
    let added = project.run(&["audit", "--shared"]).await;
    added.fails_with(&["could not be judged: 1"]);
    project.drain().await;
    pair.check().await.ok();
}

#[tokio::test]
async fn a_mirror_behind_a_broker_is_compared_where_the_config_has_its_source() {
    let pair = Pair::new(Db::postgres_log().await, Db::sqlite().await).await;
    pair.on_both(ITEMS).await;
    pair.source
        .exec("INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b')")
        .await;
    let file = pair.project.path("changes.jsonl");
    fs::write(&file, "").unwrap();
    let file = url(&format!("file://{}", file.display()));
    let producer = pipeline(
        "cdc",
        "",
        &(pair.source.source() + "capture = ['t']"),
        &[&file],
    );
    let consumer = pipeline("far", "", &file, &[&mirror(&pair.copy.url())]);
    let both = Project::new(&format!("{producer}{consumer}"));
    let (producer, consumer) = (Project::new(&producer), Project::new(&consumer));
    producer.drain().await;
    assert_eq!(audit(&both).await.1, ["t unknown 1", "t unknown 2"]);
    consumer.drain().await;
    assert_equal(&both).await;
    let alone = consumer.run(&["audit"]).await.fails_with(&[]);
    assert!(
        alone.stdout.contains("a config that has both pipelines"),
        "{alone:?}"
    );

    pair.copy.exec("UPDATE t SET id = 3 WHERE id = 2").await;
    assert_eq!(audit(&both).await.1, ["t extra 3", "t missing 2"]);
    assert!(!consumer.run(&["status", "--check"]).await.status.success());
    producer.run(&["rebuild"]).await.ok();
    producer.drain().await;
    consumer.drain().await;
    consumer.run(&["status", "--check"]).await.ok();
    assert_equal(&both).await;
}
