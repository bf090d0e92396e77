//! The oldest servers that are supported, and those that are too old.

use commitpost_testkit::{Mysql, Postgres};

use crate::{
    db::{Db, Server},
    support::{Project, pipeline, url},
};

/// Sets the database up, and takes its events through an `ordered` inbox in each of the modes.
async fn works(server: Server, modes: &[&'static str]) {
    let mut db = Db::polled(server);
    db.init().await;
    db.init().await;
    db.exec("CREATE TABLE effects (mode varchar(9), version bigint)")
        .await;
    for mode in modes {
        db.mode = mode;
        let handler = format!("INSERT INTO effects VALUES ('{mode}', :aggregateversion)");
        let sink = url(&db.url()) + &format!("inbox = 'ordered'\nhandler = {handler:?}");
        let project = Project::new(&pipeline(mode, "", &db.source(), &[&sink]));
        for _ in 0..2 {
            db.emit_many(6, 2).await;
            project.drain().await;
        }
        let applied = format!("SELECT count(*) FROM effects WHERE mode = '{mode}'");
        assert_eq!(db.number(&applied).await, db.committed().await.len() as i64);
        project.run(&["doctor"]).await.ok();
        project.run(&["status", "--check"]).await.ok();
    }
}

#[tokio::test]
async fn mysql_8_0_is_set_up_polled_tailed_and_consumed_into() {
    let server = Mysql::version("8.0.28", &[]).await;
    works(Server::Mysql(server), &["poll", "log"]).await;
}

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn the_oldest_servers_work() {
    let server = Mysql::version("8.0.21", &[]).await;
    works(Server::Mysql(server), &["poll", "log"]).await;
    let server = Postgres::version("13", &[]).await;
    works(Server::Postgres(server), &["poll"]).await;
}

#[tokio::test]
#[ignore = "slow: scripts/check-more runs it"]
async fn a_server_that_is_too_old_is_refused_before_any_change() {
    let postgres = Server::Postgres(Postgres::version("12", &[]).await);
    let mysql = Server::Mysql(Mysql::version("8.0.19", &[]).await);
    for (server, words) in [(postgres, "13 or later"), (mysql, "8.0.21 or later")] {
        let db = Db::polled(server);
        let project = Project::to_file(&db.source());
        for args in [&["init", &db.url()][..], &["run"]] {
            project.run(args).await.fails_with(&[words]);
        }
        let doctor = project.run(&["doctor"]).await.fails_with(&[]);
        assert!(doctor.stdout.contains(words), "{doctor:?}");
        let ours = "SELECT count(*) FROM information_schema.tables \
            WHERE concat(table_schema, table_name) LIKE '%commitpost%'";
        assert_eq!(db.number(ours).await, 0);
    }
}
