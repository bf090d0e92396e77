//! The source for `mode = "log"` on an outbox.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Executor},
};
use commitpost_core::{
    Context, Fault, Finding, Reader, Report, Settings, Sharing, Source, Store, Term,
};

use super::{
    SQL,
    backlog::Backlog,
    charset::ServerEncoding,
    fence::Fence,
    messages::Messages,
    reader::{AfterAck, Archive, TableReader, Upkeep},
    rows::Rows,
};
use crate::{
    db::{Conn, Database},
    schema,
    source::{
        outbox::{
            Layout, Mapping, Role, TableColumn,
            postgres_proof::{self as proof, Proof},
            readers::{self, Registered},
        },
        postgres::log::{self, Claim, Hazard, Needs, Slot, SlotTail},
    },
};

/// How long a drain waits for its fence. Without one it delivers the same, but prunes less.
const DRAIN_FENCE_PATIENCE: Duration = Duration::from_millis(250);

struct Tailing {
    slot: Arc<Slot>,
    origin: Origin,
    backlog: bool,
}

enum Origin {
    Table(Table),
    /// With this prefix.
    Messages(String),
}

struct Table {
    mapping: Mapping,
    retention: Duration,
    /// For a user's table whose settled rows are to be changed: whether by deleting them.
    delete: Option<bool>,
}

pub fn source(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    let slot = Arc::new(Slot::new(database, settings, context)?);
    let origin = match settings.text("message_prefix")? {
        Some(_) if settings.peek("table").is_some() => {
            return Err(Fault::fatal(
                "a source reads a `table` or a `message_prefix`. Give each a pipeline of its own",
            ));
        }
        Some(prefix) if prefix.starts_with("commitpost.") => {
            return Err(Fault::fatal(
                "a `message_prefix` that starts with \"commitpost.\" is reserved. Choose another",
            ));
        }
        Some(prefix) => Origin::Messages(prefix),
        None => {
            let mut table = Table {
                mapping: Mapping::new(settings)?,
                retention: readers::retention(settings)?,
                delete: settings.choice("after_ack", &[("mark", false), ("delete", true)])?,
            };
            table.mapping.lean = !context.wants_columns;
            // Rows of our own outbox go only by pruning, which waits for every pipeline.
            if table.mapping.table.is_none() && table.delete.take() == Some(true) {
                table.retention = Duration::ZERO;
            }
            Origin::Table(table)
        }
    };
    let backlog = settings.choice("snapshot", &[("initial", true), ("never", false)])?;
    Ok(Arc::new(Tailing {
        slot,
        origin,
        backlog: backlog != Some(false),
    }))
}

/// Called when a pipeline starts to poll. A slot left from log mode would pin the log for ever, so
/// it goes, provided that the table shows what is still due.
pub async fn leave_log_mode(database: &Database, store: &dyn Store, layout: &Layout) {
    let work = async {
        let Some((slot, tables)) = log::slot_of(store).await? else {
            return Ok(());
        };
        if tables != [layout.table.clone()] || layout.index(Role::Marker).is_none() {
            return Err(Fault::fatal(format!(
                "{slot} may hold events that polling cannot see. If it does not, run SELECT \
                 pg_drop_replication_slot('{slot}')"
            )));
        }
        for removed in log::release(database, store).await? {
            tracing::info!("polling needs no slot: removed {removed}");
        }
        Ok(())
    };
    if let Err(fault) = work.await {
        tracing::warn!("the slot from log mode still retains log: {fault}");
    }
}

impl Tailing {
    fn needs(&self, layout: Option<&Layout>) -> Needs {
        let pipeline = &self.slot.pipeline;
        let rest = layout.map_or("", |_| ", which first delivers the rows still in the table");
        let first = match layout.is_some() && !self.backlog {
            true => "remove snapshot = \"never\", ",
            false => "",
        };
        Needs {
            tables: layout.iter().map(|layout| layout.table.clone()).collect(),
            unread: layout.map_or(Vec::new(), |layout| {
                let named = |column: &TableColumn| (layout.table.clone(), column.name.clone());
                layout.unread().map(named).collect()
            }),
            actions: &["insert"],
            refills: layout.is_some_and(|layout| layout.own),
            versioned_by_position: false,
            rebuilds: false,
            repair: format!(
                "To accept that and start over, {first}run `commitpost drop {pipeline}` and \
                 then `commitpost run`{rest}"
            ),
            backlog: self.backlog && layout.is_some(),
            polled: false,
            snapshot: layout.is_some_and(|layout| !layout.own),
        }
    }

    async fn layout(&self) -> Result<Option<Layout>, Fault> {
        let Origin::Table(table) = &self.origin else {
            return Ok(None);
        };
        let work =
            |mut conn: Conn| async move { Layout::discover(&mut conn, &table.mapping).await };
        self.slot.database.with(work).await.map(Some)
    }

    /// The stored position says nothing about another table.
    async fn refuse_other_tables(&self, store: &dyn Store, needs: &Needs) -> Result<(), Fault> {
        match log::slot_of(store).await? {
            Some((_, tables)) if tables != needs.tables => Err(Fault::Fatal(format!(
                "it has been reading {}. Drain that, and run `commitpost drop {}`; or give the \
                 new source a pipeline of another name",
                tables.first().map_or("messages", String::as_str),
                self.slot.pipeline
            ))),
            Some(_) | None => Ok(()),
        }
    }

    async fn registered(&self, conn: &mut Conn, layout: &Layout) -> Result<Registered, Error> {
        let pipeline = self.slot.pipeline.clone();
        let mut all = readers::list(conn, layout).await?.into_iter();
        let own = all.find(|reader| reader.pipeline == pipeline);
        Ok(own.unwrap_or(Registered {
            pipeline,
            polls: false,
            settled_id: 0,
        }))
    }

    /// Why queries would miss rows. That is no matter to a pipeline that only reads the stream.
    /// `loads` is [`Slot::may_load`].
    async fn row_security(
        &self,
        conn: &mut Conn,
        layout: &Layout,
        loads: bool,
    ) -> Result<Option<String>, Error> {
        let changes_rows = matches!(&self.origin, Origin::Table(table) if table.delete.is_some());
        let row = conn
            .row(SQL, "row_security", &params![&layout.table])
            .await?;
        let (table, user) = (&layout.table, row.text(1)?);
        let matters = row.int(0)? != 0 && (layout.own || (self.backlog && loads) || changes_rows);
        Ok(matters.then(|| {
            format!("row security hides rows of {table} from the relay. Run ALTER ROLE {user} BYPASSRLS;")
        }))
    }

    /// Fails now if some of the rows could not be read, or not changed as the config asks.
    async fn try_table(
        &self,
        conn: &mut Conn,
        table: &Table,
        layout: &Layout,
        loads: bool,
    ) -> Result<Option<AfterAck>, Error> {
        let hazards = Hazard::find(conn, std::slice::from_ref(&layout.table), false).await?;
        let hazard = hazards.first().map(Hazard::to_string);
        if let Some(flaw) = hazard.or(self.row_security(conn, layout, loads).await?) {
            return Err(Error::new(ErrorKind::Statement, flaw));
        }
        let select = format!("SELECT t.* FROM {} t LIMIT 0", layout.table);
        conn.execute(&select, &[]).await?;
        match table.delete {
            Some(delete) => AfterAck::new(conn, layout, delete).await.map(Some),
            None => Ok(None),
        }
    }

    /// For `doctor`: what a relay would fail at only later, when it meets or prunes a row.
    async fn try_upkeep(&self, conn: &mut Conn, layout: &Layout) -> Result<(), Error> {
        conn.script(&SQL.get(Dialect::Postgres, "try_records"))
            .await?;
        if layout.own {
            conn.script(&SQL.get(Dialect::Postgres, "try_pruning"))
                .await?;
        }
        let about = params![&layout.table, &self.slot.publication];
        for row in conn.rows(SQL, "unlogged_columns", &about).await? {
            let name = row.text(0)?;
            let index = layout.columns.iter().position(|column| column.name == name);
            if index.is_some_and(|index| layout.makes_event(index)) {
                let text = format!(
                    "the column {name:?} of {} is generated, so the log leaves it out. Map another \
                     with `columns`",
                    layout.table
                );
                return Err(Error::new(ErrorKind::Statement, text));
            }
        }
        Ok(())
    }

    /// Joins the table's readers and claims the slot. It gives our record as it was before.
    async fn claim(
        &self,
        table: &Table,
        layout: &Layout,
        term: &Term,
    ) -> Result<(Claim, Registered), Fault> {
        let (slot, database, store) = (&self.slot, &self.slot.database, &*term.store);
        let mut needs = self.needs(Some(layout));
        self.refuse_other_tables(store, &needs).await?;

        // From here on pruning waits for us, which matters while a new slot waits. One that polled
        // our outbox stays on record as the poller until its first fence, so that no other pipeline
        // can mark the rows it has to read. One that polled a user's table stays so until its
        // stream has started.
        let read = |mut conn: Conn| async move { self.registered(&mut conn, layout).await };
        let registered = database.with(read).await?;
        needs.polled = registered.polls;
        let mode = if registered.polls { "poll" } else { "log" };
        self.join(table, layout, mode).await?;
        Ok((slot.claim(store, needs).await?, registered))
    }

    async fn join(&self, table: &Table, layout: &Layout, mode: &str) -> Result<(), Fault> {
        let work = |mut conn: Conn| async move {
            readers::join(
                &mut conn,
                layout,
                &self.slot.pipeline,
                mode,
                table.retention,
            )
            .await
        };
        self.slot.database.with(work).await
    }

    /// A pipeline that has failed before it read anything must not hold pruning back.
    async fn leave_if_unstarted(&self, store: &dyn Store) -> Result<(), Fault> {
        if log::slot_of(store).await?.is_some() {
            return Ok(());
        }
        let pipeline = &params![&self.slot.pipeline];
        let work = |mut conn: Conn| async move { conn.run(SQL, "leave_unstarted", pipeline).await };
        self.slot.database.with(work).await.map(drop)
    }

    async fn open_messages(&self, prefix: &str, term: &Term) -> Result<SlotTail<Messages>, Fault> {
        let study = |mut conn: Conn| async move {
            Ok(Messages {
                prefix: prefix.to_owned(),
                source: schema::source(&mut conn).await?,
                charset: ServerEncoding::read(&mut conn).await?,
            })
        };
        let messages = self.slot.database.with(study).await?;
        let needs = self.needs(None);
        self.refuse_other_tables(&*term.store, &needs).await?;
        let claim = self.slot.claim(&*term.store, needs).await?;
        SlotTail::start(self.slot.clone(), claim, term, messages).await
    }

    async fn open_table(&self, table: &Table, term: &Term) -> Result<TableReader, Fault> {
        let (slot, database) = (&self.slot, &self.slot.database);
        let study = |mut conn: Conn| async move {
            Rows::new(&mut conn, database.clone(), table.mapping.clone()).await
        };
        let mut rows = database.with(study).await?;
        let layout = &rows.layout().clone();
        (slot.contain_hazards(&*term.store, &self.needs(Some(layout)))).await?;
        let loads = slot.may_load().await?;
        let check =
            |mut conn: Conn| async move { self.try_table(&mut conn, table, layout, loads).await };
        let after_ack = database.with(check).await?;
        super::complete_proof(database, &*term.store, &slot.pipeline).await?;
        let (claim, registered) = self.claim(table, layout, term).await?;
        let has_polled = registered.polls;
        let registered = Some(registered).filter(|_| layout.own);
        if let Some(progress) = claim.backlog() {
            let (registered, snapshot) = (registered.as_ref(), claim.snapshot.as_deref());
            let backlog = Backlog::new(slot.clone(), layout, registered, progress, snapshot);
            rows.backlog = Some(backlog.await?);
        }
        rows.written = after_ack.as_ref().map(|_| Vec::new());
        let upkeep = match registered {
            Some(registered) => Upkeep::Archive(self.archive(table, registered, term).await?),
            None => after_ack.map_or(Upkeep::Nothing, Upkeep::AfterAck),
        };
        let tail = SlotTail::start(slot.clone(), claim, term, rows).await?;
        if has_polled && !layout.own {
            self.join(table, layout, "log").await?;
        }
        Ok(TableReader {
            database: database.clone(),
            layout: layout.clone(),
            tail,
            upkeep,
        })
    }

    async fn archive(&self, table: &Table, own: Registered, term: &Term) -> Result<Archive, Fault> {
        let database = &self.slot.database;
        let mut archive = Archive {
            pipeline: own.pipeline,
            retention: table.retention,
            fence_is_due: own.polls,
            drain_fence: None,
        };
        if term.drain
            && let Some(fence) =
                Fence::raise(database, &archive.pipeline, archive.fence_is_due).await?
            && let Ok(firm) =
                tokio::time::timeout(DRAIN_FENCE_PATIENCE, fence.until_firm(database)).await
        {
            archive.drain_fence = firm.map(|()| Some(fence))?;
        }
        Ok(archive)
    }
}

#[async_trait]
impl Source for Tailing {
    fn sharing(&self) -> Sharing {
        Sharing::Single
    }

    async fn open(&self, term: Term) -> Result<Box<dyn Reader>, Fault> {
        let start = async {
            Ok::<Box<dyn Reader>, _>(match &self.origin {
                Origin::Table(table) => Box::new(self.open_table(table, &term).await?),
                Origin::Messages(prefix) => Box::new(self.open_messages(prefix, &term).await?),
            })
        };
        let opened = self.slot.undo_if_refused(&*term.store, start).await;
        if opened.is_err() {
            // If this fails too, the start's own fault is the one to report.
            self.leave_if_unstarted(&*term.store).await.ok();
        }
        opened
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        self.slot.drained_elsewhere().await
    }

    async fn inspect(&self) -> Vec<Finding> {
        let layout = match self.layout().await {
            Ok(layout) => layout,
            Err(fault) => return vec![Finding::fail(fault)],
        };
        let needs = self.needs(layout.as_ref());
        let mut findings = self.slot.inspect(&needs).await;
        let same_tables = self.refuse_other_tables(&*self.slot.store, &needs).await;
        findings.extend(same_tables.err().map(Finding::fail));
        if let (Origin::Table(table), Some(layout)) = (&self.origin, &layout) {
            let loads = self.slot.may_load().await.unwrap_or(true);
            let work = |mut conn: Conn| async move {
                self.try_table(&mut conn, table, layout, loads).await?;
                self.try_upkeep(&mut conn, layout).await
            };
            findings.extend(self.slot.database.with(work).await.err().map(Finding::fail));
        }
        findings.push(match needs.refills {
            true => Finding::ok("if the slot is ever lost, the relay refills from the outbox"),
            false => Finding::warn(
                "this source has no archive: if the slot is ever lost, the pipeline stops. \
                 commitpost.outbox has one",
            ),
        });
        findings
    }

    async fn report(&self) -> Result<Report, Fault> {
        let layout = self.layout().await?;
        let (needs, mut report) = (self.needs(layout.as_ref()), Report::default());
        let settled_until = self.slot.report(&needs, &mut report).await?;
        let Some(layout) = layout else {
            return Ok(report);
        };
        let loads = self.slot.may_load().await?;
        // The fence lags behind an open transaction, which is no backlog while a relay keeps up.
        let work = |mut conn: Conn| async move {
            let hidden = self.row_security(&mut conn, &layout, loads).await?;
            if hidden.is_some() || !layout.own {
                report.problems.extend(hidden);
                return Ok(report);
            }
            let own = self.registered(&mut conn, &layout).await?;
            let proof = Proof::of(&mut conn, &own.pipeline).await?;
            let reused_after = match proof.filter(|proof| proof.restarted) {
                Some(proof) => proof::bound(proof.until),
                None => "infinity".into(),
            };
            let after = if own.polls { 0 } else { own.settled_id };
            let bounds = params![after, own.polls, settled_until.unwrap_or(0), reused_after];
            let row = conn.row(SQL, "pending", &bounds).await?;
            report.fact("backlog", row.int(0)?);
            if let Some(age) = row.opt_int(1)? {
                report.fact("oldest_pending_seconds", age.max(0) as f64 / 1000.0);
            }
            readers::report(&mut conn, &layout, &mut report).await?;
            Ok(report)
        };
        self.slot.database.with(work).await
    }

    async fn remove(&self) -> Result<Vec<String>, Fault> {
        let mut removed = self.slot.remove().await?;
        let pipeline = &self.slot.pipeline;
        let leave = |mut conn: Conn| async move {
            conn.run(SQL, "forget_proof", &params![pipeline]).await?;
            readers::leave(&mut conn, pipeline).await
        };
        let left = self.slot.database.with(leave).await?;
        removed.extend(left.then(|| "its claim on the outbox".to_owned()));
        Ok(removed)
    }
}
