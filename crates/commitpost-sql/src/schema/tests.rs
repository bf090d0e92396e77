//! Two releases whose files differ, on one database.

use commitpost::sql::Dialect;
use commitpost_core::Endpoint;

use super::{Catalog, Part, Severity, compare::compare, repair::Repair, wanted::read};
use crate::db::{Conn, Database};

const FIRST_TRIGGER: &str = "CREATE TRIGGER commitpost_t AFTER INSERT ON commitpost_a
BEGIN
    SELECT 1;
END;
";

const SECOND: &str = "CREATE TABLE commitpost_a (
    id INTEGER PRIMARY KEY,
    -- revision_2
    added TEXT
);
-- revision_2
CREATE TABLE commitpost_b (
    id INTEGER PRIMARY KEY
);
-- revision_2
CREATE INDEX commitpost_a_added ON commitpost_a (added);
CREATE TRIGGER commitpost_t AFTER INSERT ON commitpost_a
BEGIN
    -- revision_2
    INSERT INTO commitpost_b VALUES (NEW.id);
END;
";

/// Repairs what a release with these files finds, and gives each flaw's severity.
async fn mend(conn: &mut Conn, file: &str, earlier: &str, known: u32) -> Vec<Severity> {
    let wanted = read(Dialect::Sqlite, &[(Part::Base, file)], earlier);
    let wanted = Vec::from_iter(&wanted);
    let catalog = Catalog::read(conn, &wanted).await.unwrap();
    let flaws = compare(Dialect::Sqlite, &wanted, known, &catalog);
    let mut repair = Repair {
        conn,
        catalog: &catalog,
        notes: Vec::new(),
    };
    for flaw in &flaws {
        repair.apply(flaw).await.unwrap();
    }
    flaws.iter().map(|flaw| flaw.severity).collect()
}

#[tokio::test]
async fn an_edit_of_the_files_is_an_upgrade_that_the_earlier_release_leaves_alone() {
    let path = std::env::temp_dir().join(format!("commitpost-{}.db", uuid::Uuid::new_v4()));
    let url = Endpoint::parse(&format!("sqlite://{}", path.display())).unwrap();
    let database = Database::new(&url).unwrap();
    let conn = &mut database.connect_or_create(true).await.unwrap();
    let first =
        format!("CREATE TABLE commitpost_a (\n id INTEGER PRIMARY KEY\n);\n{FIRST_TRIGGER}");
    conn.script(&first).await.unwrap();

    assert_eq!(
        mend(conn, SECOND, FIRST_TRIGGER, 2).await,
        [Severity::Outdated; 4]
    );
    assert_eq!(mend(conn, &first, "", 1).await, []);
    assert_eq!(mend(conn, SECOND, FIRST_TRIGGER, 2).await, []);
    conn.script("DROP TABLE commitpost_b").await.unwrap();
    assert_eq!(
        mend(conn, SECOND, FIRST_TRIGGER, 2).await,
        [Severity::Harmful]
    );
    std::fs::remove_file(path).unwrap();
}
