//! Ways to reach the server. A drain in log mode uses both kinds of connection.

use std::fs;

use commitpost_testkit::{Certificates, Output, Process};

use super::{assert_says, complaint, duplicates, server};
use crate::{
    db::Db,
    support::{Project, url},
};

async fn drain(address: &str, variables: &[(&str, &str)]) -> Output {
    let project = Project::to_file(&(url(address) + "mode = 'log'"));
    let mut command = project.command(&["run", "--drain"]);
    let output = Process::run(command.envs(variables.iter().copied())).await;
    assert!(!output.stderr.contains("hunter"), "{}", output.stderr);
    output
}

async fn allow(db: &mut Db, rules: &str) {
    let admin = "host all postgres 127.0.0.1/32 trust\n";
    db.pg().put_file("pg_hba.conf", format!("{admin}{rules}\n"));
    db.pg().restart().await;
}

#[tokio::test]
async fn the_statements_that_refusals_name_are_all_that_an_ordinary_role_needs() {
    let mut db = server(&[]).await;
    db.exec(
        "CREATE ROLE relay LOGIN PASSWORD 'hunter2'; GRANT USAGE ON SCHEMA commitpost TO relay;
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA commitpost TO relay",
    )
    .await;
    let project = Project::to_file(&(url(&db.pg().url_as("relay", "hunter2")) + "mode = 'log'"));
    let advice = complaint(&project, &["doctor"]).await;
    for (start, end) in [("ALTER ROLE", ','), ("CREATE PUBLICATION", ';')] {
        let fix = advice[advice.find(start).expect(&advice)..]
            .split(end)
            .next()
            .unwrap();
        assert_says(&complaint(&project, &["run"]).await, &[fix]);
        db.exec(fix).await;
    }

    db.emit("a", "{}").await;
    let frozen = project.relay();
    project.until_events(crate::support::OUT, 1).await;
    frozen.freeze();
    db.emit("a", "{}").await;
    project.drain().await;
    duplicates(&db, &project).await;
    drop(frozen);
    for command in [&["doctor"][..], &["status", "--check"], &["drop", "orders"]] {
        project.run(command).await.ok();
    }
    assert_eq!(
        db.number("SELECT count(*) FROM pg_replication_slots").await,
        0
    );
}

#[tokio::test]
async fn passwords_of_every_method_come_from_the_url_a_variable_or_a_file() {
    let mut db = server(&[]).await;
    // SCRAM drops the soft hyphen on both sides.
    db.exec(
        "CREATE ROLE scram LOGIN SUPERUSER PASSWORD 'hunter\u{ad}2é';
         CREATE ROLE plain LOGIN SUPERUSER PASSWORD 'hunter2';
         SET password_encryption = md5; CREATE ROLE md5 LOGIN SUPERUSER PASSWORD 'hunter2'",
    )
    .await;
    let rules = "host all plain 127.0.0.1/32 password\nhost all all 127.0.0.1/32 md5\n\
                 local all all scram-sha-256";
    allow(&mut db, rules).await;
    let port = db.pg().port().to_string();
    let at = |login: &str| format!("postgres://{login}@127.0.0.1:{port}/postgres");
    drain(&at("scram:hunter%C2%AD2%C3%A9"), &[]).await.ok();
    drain(&at("plain"), &[("PGPASSWORD", "hunter2")]).await.ok();
    db.pg().put_file(
        "passwords",
        "*:*:*:other:no\r\n127.0.0.1:*:postgres:md5:hunter2\r\n",
    );
    let file = db.pg().data_dir().join("passwords");
    drain(&at("md5"), &[("PGPASSFILE", file.to_str().unwrap())])
        .await
        .ok();
    let socket = db.pg().socket_dir().to_str().unwrap().to_owned();
    let variables = [
        ("PGHOST", socket.as_str()),
        ("PGPORT", &port),
        ("PGUSER", "scram"),
        ("PGPASSWORD", "hunter2é"),
        ("PGDATABASE", "postgres"),
    ];
    drain("postgres://", &variables).await.ok();

    drain(&at("scram"), &[])
        .await
        .fails_with(&["asks for a password", "PGPASSWORD"]);
    drain(&at("scram:hunter3"), &[])
        .await
        .fails_with(&["authentication failed"]);
    let strict = at("md5:hunter2") + "?sslmode=require";
    drain(&strict, &[])
        .await
        .fails_with(&["does not offer TLS"]);
}

#[tokio::test]
async fn each_sslmode_checks_what_it_does_in_libpq() {
    let mut db = server(&[]).await;
    let (ours, strangers) = (
        Certificates::for_names("DNS:localhost").await,
        Certificates::new().await,
    );
    let files = [
        ("server.crt", &ours.certificate),
        ("server.key", &ours.key),
        ("ca.crt", &ours.ca),
    ];
    for (name, path) in files {
        db.pg().put_file(name, fs::read(path).unwrap());
    }
    db.pg().configure(&["ssl = on", "ssl_ca_file = 'ca.crt'"]);
    db.exec(
        r#"CREATE ROLE secure LOGIN SUPERUSER PASSWORD 'hunter2'; CREATE ROLE open LOGIN SUPERUSER;
           CREATE ROLE "test-server" LOGIN SUPERUSER"#,
    )
    .await;
    let rules = "hostssl all secure 127.0.0.1/32 scram-sha-256\n\
                 hostnossl all open 127.0.0.1/32 trust\nhostssl all test-server 127.0.0.1/32 cert";
    allow(&mut db, rules).await;

    let [ca, other_ca, certificate, key] =
        [&ours.ca, &strangers.ca, &ours.certificate, &ours.key].map(|path| path.display());
    let by_name = "host=localhost&hostaddr=127.0.0.1";
    let secure = "secure:hunter2";
    for (login, options, refusal) in [
        (secure, "sslmode=disable".to_owned(), "no encryption"),
        (secure, "sslmode=allow".into(), ""),
        (secure, "channel_binding=require".into(), ""),
        ("open", "sslmode=prefer".into(), ""),
        ("open", "sslmode=require".into(), "pg_hba.conf"),
        (secure, "sslmode=require".into(), ""),
        (
            secure,
            format!("sslmode=require&sslrootcert={other_ca}"),
            "certificate",
        ),
        (secure, format!("sslmode=verify-ca&sslrootcert={ca}"), ""),
        (
            secure,
            format!("sslmode=verify-full&sslrootcert={ca}"),
            "not valid for name",
        ),
        (
            secure,
            format!("sslmode=verify-full&sslrootcert={ca}&{by_name}"),
            "",
        ),
        (
            secure,
            format!("sslrootcert=system&{by_name}"),
            "UnknownIssuer",
        ),
        (
            secure,
            "sslmode=verify-ca&sslrootcert=absent.pem".into(),
            "absent.pem",
        ),
        (secure, "sslmode=strict".into(), "verify-full"),
        (
            "test-server",
            format!("sslcert={certificate}&sslkey={key}"),
            "",
        ),
        (
            "test-server",
            "sslmode=require".into(),
            "client certificate",
        ),
    ] {
        let port = db.pg().port();
        let address = format!("postgres://{login}@127.0.0.1:{port}/postgres?{options}");
        eprintln!("{address}");
        match (drain(&address, &[]).await, refusal) {
            (output, "") => output.ok(),
            (output, words) => output.fails_with(&[words]),
        };
    }
}
