//! The source for `mode = "log"` on an outbox.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Dialect, Error, ErrorKind, Executor},
};
use commitpost_core::{
    Context, Fault, Finding, Reader, Report, Request, Settings, Sharing, Source, Store, Term,
};
use tokio::{sync::OnceCell, time::timeout};

use super::{
    SQL,
    backlog::{BY_VERSION, Backlog},
    reader::{Archive, Fence, TableReader, Upkeep, after_ack},
    rebuild,
    rows::{Rows, Unsettled},
};
use crate::{
    db::{Conn, Database, mysql::names},
    source::{
        mysql::binlog::{
            BinlogCheckpoint, BinlogTail, Continuity, Dump, Gtids, Remedy, Server, Watched,
        },
        outbox::{
            Layout, Mapping, Role, mysql_ids as ids,
            readers::{self, Registered},
        },
    },
};

/// How long a drain waits for its fence. Without one it delivers the same, but prunes less.
const DRAIN_FENCE_PATIENCE: Duration = Duration::from_secs(1);

struct Tailing {
    database: Database,
    pipeline: String,
    /// Not fenced, so only for reading.
    store: Arc<dyn Store>,
    mapping: Mapping,
    retention: Duration,
    /// For a user's table whose settled rows are to be changed: whether by deleting them.
    delete: Option<bool>,
    backlog: bool,
    /// Where a drain ends if another relay does the work.
    goal: OnceCell<Gtids>,
}

pub(crate) fn source(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    let backlog = settings.choice("snapshot", &[("initial", true), ("never", false)])?;
    let mut source = Tailing {
        database,
        pipeline: context.pipeline.clone(),
        store: context.store.clone(),
        mapping: Mapping::new(settings)?,
        retention: readers::retention(settings)?,
        delete: settings.choice("after_ack", &[("mark", false), ("delete", true)])?,
        backlog: backlog != Some(false),
        goal: OnceCell::new(),
    };
    source.mapping.lean = !context.wants_columns;
    // Rows of our own outbox go only by pruning, which waits for every pipeline.
    if source.mapping.table.is_none() && source.delete.take() == Some(true) {
        source.retention = Duration::ZERO;
    }
    Ok(Arc::new(source))
}

/// Called when a pipeline starts to poll. If the table shows what is due, a later return to log mode
/// starts from that, and not from a position that has long expired.
pub(crate) async fn leave_log_mode(store: &dyn Store, layout: &Layout) -> Result<(), Fault> {
    match BinlogCheckpoint::load(store).await? {
        Some(old) if old.reads == layout.table && layout.index(Role::Marker).is_some() => {
            BinlogCheckpoint::forget(store).await
        }
        Some(_) | None => Ok(()),
    }
}

impl Tailing {
    async fn survey(&self) -> Result<(Server, Layout, Vec<Watched>), Fault> {
        let server = Server::survey(&self.database, &self.pipeline).await?;
        let work = |mut conn: Conn| async move { Layout::discover(&mut conn, &self.mapping).await };
        let layout = self.database.with(work).await?;
        let (database, name) = names::table(&layout.table);
        let watched = server.watch(&database.unwrap_or_default(), &name, true);
        Ok((server, layout, vec![watched]))
    }

    fn remedy(&self) -> Remedy {
        let first = match self.backlog {
            true => "",
            false => "remove snapshot = \"never\", ",
        };
        let start_over = format!(
            "{first}run `commitpost drop {}` and then `commitpost run`, which first delivers the \
             rows still in the table",
            self.pipeline
        );
        match self.mapping.table {
            None => Remedy {
                lost: "`commitpost run` refills from the outbox".to_owned(),
                unreadable: format!(
                    "To get past it, drain once with mode = \"poll\"; or {start_over}"
                ),
            },
            Some(_) => Remedy {
                lost: format!("To accept that and start over, {start_over}"),
                unreadable: format!("To get past it, {start_over}"),
            },
        }
    }

    async fn registered(&self, conn: &mut Conn, layout: &Layout) -> Result<Registered, Error> {
        let mut all = readers::list(conn, layout).await?.into_iter();
        let own = all.find(|reader| reader.pipeline == self.pipeline);
        Ok(own.unwrap_or(Registered {
            pipeline: self.pipeline.clone(),
            polls: false,
            settled_id: 0,
        }))
    }

    /// Fails now if some of the rows could not be read, or not changed as the config asks.
    async fn try_table(&self, conn: &mut Conn, layout: &Layout) -> Result<Option<String>, Error> {
        let select = format!("SELECT * FROM {} LIMIT 0", layout.table);
        conn.execute(&select, &[]).await?;
        let (database, name) = names::table(&layout.table);
        let kind = conn
            .row(SQL, "table_type", &params![database, name])
            .await?;
        if kind.text(0)? != "base table" {
            let text = format!(
                "the binlog does not show the inserts into {}, as its type is {}. Name a plain \
                 table, or use mode = \"poll\"",
                layout.table,
                kind.text(0)?
            );
            return Err(Error::new(ErrorKind::Statement, text));
        }
        match self.delete {
            Some(delete) => after_ack(conn, layout, delete).await.map(Some),
            None => Ok(None),
        }
    }

    /// The stored position, or else a new one behind the rows that are due. Also says why the
    /// stored one was given up. For a pipeline that has `polled` this is no first start, so its
    /// pending rows are due whatever `snapshot` says.
    async fn resume(
        &self,
        server: &Server,
        layout: &Layout,
        stored: Option<&BinlogCheckpoint>,
        polled: bool,
    ) -> Result<(BinlogCheckpoint, Box<Dump>, Option<String>), Fault> {
        let mut lost = None;
        if let Some(stored) = stored {
            match server.resume(stored).await? {
                Continuity::Intact(dump) => return Ok((stored.clone(), dump, None)),
                Continuity::Lost(cause) if layout.own => lost = Some(cause),
                Continuity::Lost(cause) => {
                    return Err(Fault::Fatal(format!("{cause}. {}", self.remedy().lost)));
                }
            }
        }
        let (mut start, dump) = server.start(&layout.table).await?;
        start.backlog = (self.backlog || polled || lost.is_some()).then(String::new);
        start.swaps = stored.map(|old| old.swaps.clone()).unwrap_or_default();
        Ok((start, dump, lost))
    }

    /// Decides where the term starts and which rows come first, and stores that. Also says whether a
    /// rebuild still waits for the stream.
    async fn plan(
        &self,
        (server, layout, watched): (&Server, &Layout, &[Watched]),
        store: &dyn Store,
        stored: Option<&BinlogCheckpoint>,
        own: &mut Registered,
    ) -> Result<(BinlogCheckpoint, Box<Dump>, bool), Fault> {
        let (table, pipeline) = (&layout.table, &self.pipeline);
        let (mut from, dump, lost) = self.resume(server, layout, stored, own.polls).await?;
        let request = rebuild::requested(store).await?;
        let rebuilds = (request.as_ref())
            .is_some_and(|before| lost.is_some() || stored.is_none() || from.covers(before));
        if rebuilds {
            from.swaps.reload(watched, from.gtids.clone());
            from.backlog = Some(String::new());
        }
        let (fence, settled_at) = (
            own.settled_id,
            lost.as_ref().and(stored).map(|old| old.time),
        );
        let doubt = |mut conn: Conn| async move {
            let mut reused = ids::are_reused(&mut conn, table, pipeline).await?;
            if let Some(time) = settled_at {
                reused |= ids::are_newer(&mut conn, fence, time).await?;
            }
            Ok(reused || ids::lagging_counter(&mut conn).await?.is_some())
        };
        let distrusts_ids = layout.own && (rebuilds || self.database.with(doubt).await?);
        if let Some(cause) = &lost {
            tracing::warn!("{cause}. It refills from the outbox");
        }
        if distrusts_ids && from.backlog.is_some() {
            tracing::warn!(
                "the outbox's ids may have been given twice, so all its rows \
                 are delivered"
            );
            from.backlog = Some(BY_VERSION.to_owned());
        }
        if stored != Some(&from) {
            from.save(store).await?;
        }
        if distrusts_ids {
            let forget =
                |mut conn: Conn| async move { ids::forget_fence(&mut conn, table, pipeline).await };
            self.database.with(forget).await?;
            own.settled_id = 0;
        }
        if rebuilds {
            rebuild::forget(store).await?;
        }
        Ok((from, dump, request.is_some() && !rebuilds))
    }

    /// Refuses a position that is about something else.
    async fn stored(
        &self,
        store: &dyn Store,
        layout: &Layout,
    ) -> Result<Option<BinlogCheckpoint>, Fault> {
        match BinlogCheckpoint::load(store).await? {
            Some(stored) if stored.reads != layout.table => Err(Fault::Fatal(format!(
                "it has been reading {}. Drain that, and run `commitpost drop {}`; or give the new \
                 source a pipeline of another name",
                stored.reads, self.pipeline
            ))),
            stored => Ok(stored),
        }
    }

    async fn join(&self, layout: &Layout, mode: &str) -> Result<(), Fault> {
        let work = |mut conn: Conn| async move {
            readers::join(&mut conn, layout, &self.pipeline, mode, self.retention).await
        };
        self.database.with(work).await
    }

    /// Takes back all that a first start has stored.
    async fn withdraw(&self, store: &dyn Store, layout: &Layout) -> Result<(), Fault> {
        let work = |mut conn: Conn| async move {
            readers::withdraw(&mut conn, layout, &self.pipeline).await
        };
        self.database.with(work).await?;
        BinlogCheckpoint::forget(store).await?;
        Server::forget(&self.database, &self.pipeline).await
    }

    async fn start(
        &self,
        (server, layout, watched): (&Server, &Layout, &[Watched]),
        term: &Term,
        (stored, mut own): (Option<&BinlogCheckpoint>, Registered),
        after_ack: Option<String>,
    ) -> Result<TableReader, Fault> {
        let (database, store) = (&self.database, &*term.store);
        // From here on pruning waits for us. One that polled our outbox stays on record as the
        // poller until its first fence, so that no other pipeline can mark the rows it has to read.
        // One that polled a user's table stays so until its position is stored.
        self.join(layout, if own.polls { "poll" } else { "log" })
            .await?;
        let plan = self.plan((server, layout, watched), store, stored, &mut own);
        let (from, dump, rebuilds) = plan.await?;
        if own.polls && !layout.own {
            self.join(layout, "log").await?;
        }
        let registered = Some(own).filter(|_| layout.own);

        let mut rows = Rows {
            database: database.clone(),
            layout: layout.clone(),
            backlog: None,
            ids: None,
            slots: None,
        };
        if let Some(progress) = &from.backlog {
            let backlog = Backlog::new(database, layout, registered.as_ref(), progress).await;
            rows.backlog = Some(backlog.map_err(|error| database.fault(error))?);
        }
        let upkeep = match (registered, after_ack) {
            (Some(own), _) => Upkeep::Archive(self.archive(server, layout, own, term.drain).await?),
            (None, Some(statement)) => {
                let unsettled = Unsettled::default();
                rows.ids = Some((Default::default(), unsettled.clone()));
                Upkeep::AfterAck(statement, unsettled)
            }
            (None, None) => Upkeep::Nothing,
        };
        let goal = match term.drain {
            true => Some(server.executed().await?),
            false => None,
        };
        let remedy = self.remedy().unreadable;
        let feed = (rows, watched.to_vec());
        Ok(TableReader {
            tail: BinlogTail::new(server, term, (from, dump), feed, remedy, goal).await?,
            server: server.clone(),
            layout: layout.clone(),
            upkeep,
            store: term.store.clone(),
            rebuilds,
        })
    }

    async fn archive(
        &self,
        server: &Server,
        layout: &Layout,
        own: Registered,
        drain: bool,
    ) -> Result<Archive, Fault> {
        let fenced = if own.polls { -1 } else { own.settled_id };
        let mut drain_fence = None;
        if drain {
            let raise = Fence::raise(server, layout, fenced);
            drain_fence = timeout(DRAIN_FENCE_PATIENCE, raise)
                .await
                .unwrap_or(Ok(None))?;
        }
        Ok(Archive {
            pipeline: own.pipeline,
            retention: self.retention,
            fenced,
            drain_fence,
        })
    }
}

#[async_trait]
impl Source for Tailing {
    fn sharing(&self) -> Sharing {
        Sharing::Single
    }

    async fn open(&self, term: Term) -> Result<Box<dyn Reader>, Fault> {
        let (server, layout, watched) = &self.survey().await?;
        server.require(watched).await?;
        let stored = self.stored(&*term.store, layout).await?;
        let study = |mut conn: Conn| async move {
            let after_ack = self.try_table(&mut conn, layout).await?;
            Ok((after_ack, self.registered(&mut conn, layout).await?))
        };
        let (after_ack, own) = self.database.with(study).await?;
        let is_first = stored.is_none() && !own.polls && own.settled_id == 0;
        let (table, past) = ((server, layout, &watched[..]), (stored.as_ref(), own));
        let started = self.start(table, &term, past, after_ack).await;
        // A pipeline that is refused before it has read anything must not hold pruning back.
        if is_first
            && let Err(Fault::Fatal(_)) = started
            && let Err(fault) = self.withdraw(&*term.store, layout).await
        {
            tracing::warn!("{fault}. Run `commitpost drop {}`", self.pipeline);
        }
        Ok(Box::new(started?))
    }

    /// Only an outbox that has been swapped has anything to rebuild.
    async fn request(&self, request: &Request) -> Result<Option<String>, Fault> {
        let (Request::Rebuild, Some(stored)) =
            (request, BinlogCheckpoint::load(&*self.store).await?)
        else {
            return Ok(None);
        };
        let (server, layout, watched) = self.survey().await?;
        if server.swaps(&stored, &watched).await?.0.is_empty() {
            return Ok(None);
        }
        rebuild::request(&*self.store, &server.executed().await?).await?;
        Ok(Some(format!("the rows of {} again", layout.table)))
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        let server = Server::survey(&self.database, &self.pipeline).await?;
        server.has_settled(&self.goal, &*self.store).await
    }

    async fn inspect(&self) -> Vec<Finding> {
        let work = async {
            let (server, layout, watched) = self.survey().await?;
            self.stored(&*self.store, &layout).await?;
            let work = |mut conn: Conn| async move {
                self.try_table(&mut conn, &layout).await?;
                conn.script(&SQL.get(Dialect::Mysql, "rehearse_reader"))
                    .await?;
                if !layout.own {
                    return Ok(None);
                }
                conn.script(&SQL.get(Dialect::Mysql, "rehearse_archive"))
                    .await?;
                ids::lagging_counter(&mut conn).await
            };
            let counter = self.database.with(work).await?;
            let mut findings = server
                .inspect(&watched, &*self.store, &self.remedy())
                .await?;
            findings.extend(counter.map(Finding::fail));
            findings.push(match self.mapping.table {
                None => Finding::ok(
                    "if unread binlog is ever purged, the relay refills from the outbox",
                ),
                Some(_) => Finding::warn(
                    "this source has no archive: if unread binlog is ever purged, the pipeline \
                     stops. commitpost_outbox has one",
                ),
            });
            Ok::<_, Fault>(findings)
        };
        work.await
            .unwrap_or_else(|fault| vec![Finding::fail(fault)])
    }

    async fn report(&self) -> Result<Report, Fault> {
        let ((server, layout, watched), mut report) = (self.survey().await?, Report::default());
        let stored = server
            .report(&watched, &*self.store, &self.remedy(), &mut report)
            .await?;
        if !layout.own {
            return Ok(report);
        }
        // The fence lags behind an open transaction, which is no backlog while a relay keeps up.
        let since = stored
            .filter(|stored| stored.backlog.is_none())
            .map_or(0, |stored| stored.time);
        let work = |mut conn: Conn| async move {
            let own = self.registered(&mut conn, &layout).await?;
            let row = conn
                .row(SQL, "pending", &params![own.settled_id, own.polls, since])
                .await?;
            report.fact("backlog", row.int(0)?);
            if let Some(age) = row.opt_int(1)? {
                report.fact("oldest_pending_seconds", age.max(0) as f64 / 1000.0);
            }
            readers::report(&mut conn, &layout, &mut report).await?;
            Ok(report)
        };
        self.database.with(work).await
    }

    async fn remove(&self) -> Result<Vec<String>, Fault> {
        Server::forget(&self.database, &self.pipeline).await?;
        let leave = |mut conn: Conn| async move {
            ids::forget_ends(&mut conn, &self.pipeline).await?;
            readers::leave(&mut conn, &self.pipeline).await
        };
        let left = self.database.with(leave).await?;
        Ok(Vec::from_iter(
            left.then(|| "its claim on the outbox".to_owned()),
        ))
    }
}
