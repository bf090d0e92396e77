//! Databases as each released format left them, in `tests/formats/NUMBER/`. Every later release
//! must open them whole, so these files never change.
//!
//! To add those of a new format, run these tests once with `COMMITPOST_TEST_FREEZE=1`.

use std::{env, fs, path::Path};

use commitpost::schema::FORMAT;
use commitpost_testkit::{Process, command};

use crate::{
    db::{Db, Server},
    support::{Project, pipeline, url},
};

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");
const TOO_BIG: &str = r#"{"big": "9007199254740993 ✓ over the limit"}"#;

#[tokio::test]
async fn every_format_opens_whole_on_postgres() {
    every_format_opens_whole("postgres.sql", Db::postgres).await;
}

#[tokio::test]
async fn every_format_opens_whole_on_mariadb() {
    every_format_opens_whole("mariadb.sql", Db::mysql).await;
}

#[tokio::test]
async fn every_format_opens_whole_on_sqlite() {
    every_format_opens_whole("sqlite.db", Db::sqlite).await;
}

async fn every_format_opens_whole(name: &str, new: impl AsyncFn() -> Db) {
    let file = |format| Path::new(FOLDER).join(format!("{format}/{name}"));
    if env::var_os("COMMITPOST_TEST_FREEZE").is_some() && !file(FORMAT).exists() {
        let db = new().await;
        live_a_little(&db).await;
        dump(&db, &file(FORMAT)).await;
    }
    for format in 1..=FORMAT {
        for upgrade in [false, true] {
            let db = new().await;
            restore(&db, &file(format)).await;
            carry_on(&db, upgrade).await;
        }
    }
}

/// `orders` reads the outbox, and `late` a file. Both apply events in order to one table.
fn project(db: &Db, max_event_size: usize, late_versions: &[u32]) -> Project {
    let handler = "INSERT INTO effects VALUES (:subject, :aggregateversion, :data)";
    let sink = format!("{}inbox = 'ordered'\nhandler = '{handler}'", url(&db.url()));
    let limits = format!("max_event_size = {max_event_size}\nmax_attempts = 1");
    let source = db.source() + "retention = '36500d'";
    let sink = sink + "\nhorizon = '36500d'";
    let orders = pipeline("orders", &limits, &source, &[&sink]);
    let project =
        Project::new(&(orders + &pipeline("late", "", "url = 'file://late.jsonl'", &[&sink])));
    let line = |version: &u32| {
        let event = format!(
            r#""specversion":"1.0","id":"c{version}","source":"s","type":"T","aggregatetype":"order","subject":"c","aggregateversion":"{version}","previousversion":"{}","data":{version}"#,
            version - 1
        );
        format!("{{{event}}}\n")
    };
    fs::write(
        project.path("late.jsonl"),
        late_versions.iter().map(line).collect::<String>(),
    )
    .unwrap();
    project
}

/// Leaves delivered and pending events, a dead letter with a held successor, a file's position, and
/// an event that waits in the inbox for its predecessor.
async fn live_a_little(db: &Db) {
    db.init().await;
    db.exec("CREATE TABLE effects (subject varchar(9), version bigint, data text)")
        .await;
    for (key, payload) in [("a", "1"), ("a", TOO_BIG), ("a", "3"), ("b", "1")] {
        db.emit(key, payload).await;
    }
    project(db, 20, &[2]).drain().await;
    db.emit("b", "2").await;
}

async fn carry_on(db: &Db, upgrade: bool) {
    let identity = format!("SELECT source FROM {}", db.table("identity"));
    let (source, events) = (db.rows(&identity).await, db.committed().await);
    project(db, 1000, &[2]).run(&["doctor"]).await.ok();
    if upgrade {
        db.init().await;
        let doctor = project(db, 1000, &[2]).run(&["doctor"]).await.ok();
        assert!(doctor.stdout.contains("up to date"), "{doctor:?}");
    }
    assert_eq!(
        (db.rows(&identity).await, db.committed().await),
        (source, events)
    );

    let project = project(db, 1000, &[2, 1]);
    let effects = async || {
        let rows = db
            .rows("SELECT subject, version, data FROM effects ORDER BY 1, 2")
            .await;
        rows.iter().map(|row| row.join(" ")).collect::<Vec<_>>()
    };
    db.emit("a", "4").await;
    project.drain().await;
    assert_eq!(
        effects().await,
        ["a 1 1", "b 1 1", "b 2 2", "c 1 1", "c 2 2"]
    );

    project.run(&["dead", "retry", "--key", "a"]).await.ok();
    project.drain().await;
    assert_eq!(
        effects().await[..5],
        [
            "a 1 1",
            &format!("a 2 {TOO_BIG}"),
            "a 3 3",
            "a 4 4",
            "b 1 1"
        ]
    );
}

async fn dump(db: &Db, file: &Path) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    let mut dump = match &db.server {
        Server::Sqlite(_) => return db.exec(&format!("VACUUM INTO '{}'", file.display())).await,
        Server::Postgres(postgres) => {
            let mut dump = postgres.tool("pg_dump");
            dump.args(["--inserts", "--no-owner", &postgres.url()]);
            dump
        }
        Server::Mysql(mysql) => {
            let mut dump = command("mariadb-dump");
            dump.args([
                "--no-defaults",
                "-uroot",
                "--routines",
                "--hex-blob",
                "--skip-comments",
                "app",
                "-S",
            ]);
            dump.arg(mysql.socket());
            dump
        }
    };
    let sql = Process::run(&mut dump).await.ok().stdout;
    // Lines for psql itself are no SQL.
    let lines = sql
        .split_inclusive('\n')
        .filter(|line| !line.starts_with('\\'));
    fs::write(file, lines.collect::<String>()).unwrap();
}

pub async fn restore(db: &Db, file: &Path) {
    match &db.server {
        Server::Sqlite(folder) => {
            fs::write(folder.path().join("app.db"), fs::read(file).unwrap()).unwrap()
        }
        Server::Postgres(_) => db.exec(&fs::read_to_string(file).unwrap()).await,
        Server::Mysql(mysql) => {
            let mut client = command("mariadb");
            client
                .args(["--no-defaults", "-uroot", "app", "-S"])
                .arg(mysql.socket());
            Process::run(client.stdin(fs::File::open(file).unwrap()))
                .await
                .ok();
        }
    }
}
