//! The source for `mode = "log"` on an outbox.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Error, ErrorKind, Executor},
};
use commitpost_core::{
    Context, Fault, Finding, Reader, Report, Settings, Sharing, Source, Store, Term,
};
use tokio::{sync::OnceCell, time::timeout};

use super::{
    SQL,
    backlog::Backlog,
    reader::{Archive, Fence, TableReader, Upkeep, after_ack},
    rows::{Rows, Unsettled},
};
use crate::{
    Conn, Database,
    mysql::{
        binlog::{Checkpoint, Continuity, Dump, Gtids, Remedy, Server, Tail, Watched},
        names,
    },
    outbox::{
        Layout, Mapping, Role,
        readers::{self, Registered},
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
    match Checkpoint::load(store).await? {
        Some(old) if old.reads == layout.table && layout.index(Role::Marker).is_some() => {
            Checkpoint::forget(store).await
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

    /// The stored position, or else a new one behind the rows that are due. For a pipeline that has
    /// `polled` this is no first start, so its pending rows are due whatever `snapshot` says.
    async fn resume(
        &self,
        server: &Server,
        layout: &Layout,
        store: &dyn Store,
        polled: bool,
    ) -> Result<(Checkpoint, Box<Dump>), Fault> {
        let mut backlog = self.backlog || polled;
        if let Some(stored) = Checkpoint::load(store).await? {
            if stored.reads != layout.table {
                return Err(Fault::Fatal(format!(
                    "it has been reading {}. Drain that, and run `commitpost drop {}`; or give the \
                     new source a pipeline of another name",
                    stored.reads, self.pipeline
                )));
            }
            match server.resume(&stored).await? {
                Continuity::Intact(dump) => return Ok((stored, dump)),
                Continuity::Lost(cause) if layout.own => {
                    tracing::warn!(
                        "pipeline {:?}: {cause}. It refills from the outbox",
                        self.pipeline
                    );
                    backlog = true;
                }
                Continuity::Lost(cause) => {
                    return Err(Fault::Fatal(format!("{cause}. {}", self.remedy().lost)));
                }
            }
        }
        let (mut start, dump) = server.start(&layout.table).await?;
        start.backlog = backlog.then(String::new);
        start.save(store).await.map(|()| (start, dump))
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
        let (database, (server, layout, watched)) = (&self.database, self.survey().await?);
        server.require(&watched).await?;
        // From here on pruning waits for us. One that polled our outbox stays on record as the
        // poller until its first fence, so that no other pipeline can mark the rows it has to read.
        // One that polled a user's table stays so until its position is stored.
        let table = &layout;
        let join = |mut conn: Conn| async move {
            let after_ack = self.try_table(&mut conn, table).await?;
            let registered = self.registered(&mut conn, table).await?;
            let mode = if registered.polls { "poll" } else { "log" };
            readers::join(&mut conn, table, &self.pipeline, mode, self.retention).await?;
            Ok((after_ack, registered))
        };
        let (after_ack, registered) = database.with(join).await?;
        let polled = registered.polls;
        let (from, dump) = self.resume(&server, &layout, &*term.store, polled).await?;
        if polled && !layout.own {
            let join = |mut conn: Conn| async move {
                readers::join(&mut conn, table, &self.pipeline, "log", self.retention).await
            };
            database.with(join).await?;
        }
        let registered = Some(registered).filter(|_| layout.own);

        let mut rows = Rows {
            database: database.clone(),
            layout: layout.clone(),
            backlog: None,
            ids: None,
            slots: None,
        };
        if let Some(progress) = &from.backlog {
            let backlog = Backlog::new(database, &layout, registered.as_ref(), progress).await;
            rows.backlog = Some(backlog.map_err(|error| database.fault(error))?);
        }
        let upkeep = match (registered, after_ack) {
            (Some(own), _) => {
                Upkeep::Archive(self.archive(&server, &layout, own, term.drain).await?)
            }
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
        let tail = Tail::new(&server, &term, (from, dump), (rows, watched), remedy, goal).await?;
        Ok(Box::new(TableReader {
            server,
            layout,
            tail,
            upkeep,
        }))
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        let server = Server::survey(&self.database, &self.pipeline).await?;
        server.has_settled(&self.goal, &*self.store).await
    }

    async fn inspect(&self) -> Vec<Finding> {
        let work = async {
            let (server, layout, watched) = self.survey().await?;
            let work = |mut conn: Conn| async move { self.try_table(&mut conn, &layout).await };
            self.database.with(work).await?;
            let mut findings = server
                .inspect(&watched, &*self.store, &self.remedy())
                .await?;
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
        let ((server, layout, _), mut report) = (self.survey().await?, Report::default());
        let stored = server
            .report(&*self.store, &self.remedy(), &mut report)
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
        let leave = |mut conn: Conn| async move { readers::leave(&mut conn, &self.pipeline).await };
        let left = self.database.with(leave).await?;
        Ok(Vec::from_iter(
            left.then(|| "its claim on the outbox".to_owned()),
        ))
    }
}
