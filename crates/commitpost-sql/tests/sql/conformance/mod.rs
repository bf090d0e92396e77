//! One suite for every database source, through the `Source` and `Reader` traits.

mod any;
mod log;
mod log_outbox;
mod rig;

macro_rules! conformance {
    ($($source:ident = $vendor:ident $mode:ident: $($group:ident),+;)+) => { $(
        mod $source {
            use super::rig::{Mode, Need, Rig, Vendor};

            const SOURCE: (Vendor, Mode) = (Vendor::$vendor, Mode::$mode);
            $(conformance!(@$group);)+
        }
    )+ };
    (@any) => { conformance!(@cases any,
        earlier_rows_come_before_later_ones: Shared,
        a_reader_follows_new_events_within_its_room: Shared,
        unsettled_events_come_again_in_order: Shared,
        a_drain_leaves_nothing_to_read_again: Shared,
        a_drain_elsewhere_waits_for_the_reader: Shared,
        doctor_and_status_pass_and_drop_leaves_nothing: Alone); };
    (@concurrent) => { conformance!(@cases any,
        a_late_commit_is_not_skipped: Alone,
        an_old_open_transaction_holds_nothing_back: Alone,
        an_older_transaction_with_a_later_version_comes_later: Alone); };
    (@log) => { conformance!(@cases log,
        a_first_start_can_pass_over_the_rows_that_are_there: Shared,
        a_row_that_its_own_transaction_deletes_is_delivered: Shared,
        the_position_of_another_source_is_refused_by_run_and_doctor: Shared); };
    (@log_outbox) => { conformance!(@cases log_outbox,
        an_interrupted_backlog_goes_on_where_it_was: Shared,
        a_switch_from_polling_passes_over_nothing: Shared,
        settled_rows_of_a_users_table_are_marked_or_deleted: Shared,
        a_refused_first_start_does_not_hold_pruning_back_and_an_outage_does: Shared,
        switching_after_a_drain_repeats_nothing: Alone,
        after_polling_only_the_marks_count: Alone,
        the_marks_of_another_pipeline_hide_nothing: Alone,
        pruning_waits_for_every_pipeline_and_status_names_the_slowest: Alone); };
    (@cases $module:ident, $($case:ident: $need:ident),+) => { $(
        #[tokio::test]
        async fn $case() {
            super::$module::$case(Rig::new(SOURCE, Need::$need).await).await;
        }
    )+ };
}

conformance! {
    mysql_capture = Mysql Capture: any, concurrent, log;
    mysql_log = Mysql Log: any, concurrent, log, log_outbox;
    mysql_poll = Mysql Poll: any, concurrent;
    postgres_capture = Postgres Capture: any, concurrent, log;
    postgres_log = Postgres Log: any, concurrent, log, log_outbox;
    postgres_poll = Postgres Poll: any, concurrent;
    sqlite_poll = Sqlite Poll: any;
}
