//! Damage to commitpost's own tables: every command notices it, and `init` repairs it.

mod contents;
mod definitions;
mod restores;
mod users;

use commitpost_testkit::{Output, oracle::judge};

use crate::{
    db::Db,
    support::{OUT, Project},
};

/// A pipeline to a file that has delivered two events of each of the keys `k0` and `k1`.
async fn started(db: &Db) -> Project {
    db.init().await;
    let project = Project::to_file(&db.source());
    db.emit_many(4, 2).await;
    project.drain().await;
    project
}

async fn doctor_names(project: &Project, words: &str) {
    let doctor = project.run(&["doctor"]).await;
    let is_it = |line: &str| line.contains("FAIL") && line.contains(words);
    assert!(doctor.stdout.lines().any(is_it), "{words}: {doctor:?}");
    doctor.fails_with(&[]);
}

/// `doctor` and `status --check` fail, with these words.
async fn is_reported(project: &Project, words: &str) {
    doctor_names(project, words).await;
    let status = project.run(&["status", "--check"]).await.fails_with(&[]);
    assert!(status.stdout.contains(words), "{words}: {status:?}");
}

/// And so does `run`.
async fn is_refused(project: &Project, words: &str) {
    is_reported(project, words).await;
    let run = project.run(&["run", "--drain"]).await;
    run.fails_with(&[words, "commitpost init"]);
}

async fn init(db: &Db) -> Output {
    Project::empty().run(&["init", &db.url()]).await
}

/// `init` says that it repaired this, and all is well again.
async fn is_repaired(db: &Db, project: &Project, words: &str) -> Output {
    let init = init(db).await.ok();
    let is_it = |line: &str| line.contains("repaired") && line.contains(words);
    assert!(init.stderr.lines().any(is_it), "{words}: {init:?}");
    db.emit_many(2, 2).await;
    project.drain().await;
    project.run(&["doctor"]).await.ok();
    project.run(&["status", "--check"]).await.ok();
    init
}

/// Every event has arrived in order, and no version is skipped or repeated.
async fn is_whole(db: &Db, project: &Project) {
    judge(&db.committed().await, &project.events(OUT)).assert_clean();
    let broken = format!(
        "SELECT aggregate_id FROM {} GROUP BY aggregate_id \
         HAVING max(aggregate_version) <> count(*) OR count(DISTINCT aggregate_version) <> count(*)",
        db.table("outbox")
    );
    assert_eq!(db.rows(&broken).await, Vec::<Vec<String>>::new());
}
