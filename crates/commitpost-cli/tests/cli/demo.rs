//! `commitpost demo`.

use std::fs;

use commitpost_testkit::Process;

use crate::support::Project;

#[tokio::test]
async fn the_dual_write_goes_wrong_and_the_outbox_does_not() {
    let project = Project::empty();
    let mut demo = project.command(&["demo"]);
    let printed = Process::run(demo.env("TMPDIR", project.path(""))).await;
    let printed = printed.ok().stdout;
    for (label, expected) in [
        ("committed orders", ["5", "5"]),
        ("lost events", ["1", "0"]),
        ("phantom events", ["1", "0"]),
        ("duplicate deliveries", ["1", "1"]),
        ("effects (charges)", ["7", "5"]),
        ("orders charged wrongly", ["4", "0"]),
    ] {
        let row = printed.lines().find_map(|l| l.trim().strip_prefix(label));
        let figures: Vec<_> = row.unwrap().split_whitespace().collect();
        assert_eq!(figures, expected, "{label} in\n{printed}");
    }
    assert_eq!(fs::read_dir(project.path("")).unwrap().count(), 0);
}
