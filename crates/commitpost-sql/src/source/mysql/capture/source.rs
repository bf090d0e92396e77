//! The source for `capture`.

use std::sync::Arc;

use async_trait::async_trait;
use commitpost::{
    params,
    sql::{Dialect, Error},
};
use commitpost_core::{
    Context, Fault, Finding, Reader, Report, Request, Settings, Sharing, Source, Store, Term,
};
use tokio::sync::OnceCell;

use super::{
    SQL,
    catalog::{self, Definition},
    changes::{Changes, Followed},
    chunks::BinlogChanges,
    setup::TermSetup,
};
use crate::{
    db::{Conn, Database},
    schema,
    source::{
        capture::{self, CaptureOptions, CaptureReader, DottedName, Ledger},
        mysql::binlog::{
            BinlogCheckpoint, BinlogTail, Continuity, Dump, Gtids, Remedy, Server, Watched,
        },
    },
};

/// What the stored position is for.
const READS: &str = "capture";

struct Capturing {
    database: Database,
    pipeline: String,
    options: Arc<CaptureOptions>,
    /// Not fenced, so only for reading, and for requests.
    store: Arc<dyn Store>,
    /// Where a drain ends if another relay does the work.
    goal: OnceCell<Gtids>,
}

pub(crate) fn source(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    Ok(Arc::new(Capturing {
        database,
        pipeline: context.pipeline.clone(),
        options: Arc::new(CaptureOptions::read(settings)?),
        store: context.store.clone(),
        goal: OnceCell::new(),
    }))
}

impl Capturing {
    /// Refuses a table that cannot be captured.
    async fn survey(&self) -> Result<(TermSetup, Vec<Definition>), Fault> {
        let server = Server::survey(&self.database, &self.pipeline).await?;
        let work = |mut conn: Conn| async move {
            let setup = TermSetup {
                server,
                pipeline: self.pipeline.clone(),
                options: self.options.clone(),
                source: schema::source(&mut conn).await?,
                home: conn.row(SQL, "database", &[]).await?.text(0)?.to_owned(),
            };
            let tables = catalog::find_all(&mut conn, &setup.home, &self.options).await?;
            Ok((setup, tables))
        };
        self.database.with(work).await
    }

    /// Every table that the config can mean. Asking the catalog would fail for one that is gone.
    async fn named(&self, server: &Server) -> Result<Vec<Watched>, Fault> {
        let home = |mut conn: Conn| async move { conn.row(SQL, "database", &[]).await };
        let home = self.database.with(home).await?;
        let readings = self.options.tables.iter().flat_map(DottedName::readings);
        let watch = |parts: Vec<String>| match &parts[..] {
            [table] => Some(server.watch(home.text(0).ok()?, table, false)),
            [database, table] => Some(server.watch(database, table, false)),
            _ => None,
        };
        Ok(readings.filter_map(watch).collect())
    }

    /// Reads a row as a snapshot would, and warns of what the table's events will lack.
    async fn inspect_table(
        &self,
        conn: &mut Conn,
        table: &Definition,
    ) -> Result<Vec<Finding>, Error> {
        let (name, key) = (table.quoted(), table.key.join(", "));
        let columns = table.captured(&self.options).into_iter();
        let columns = Vec::from_iter(columns.map(|column| Dialect::Mysql.quote(&column.name)));
        let columns = columns.join(", ");
        conn.script(&format!(
            "SELECT {columns} FROM {name} FORCE INDEX (PRIMARY) LIMIT 1"
        ))
        .await?;
        let mut findings = vec![Finding::ok(format!(
            "{name} can be captured, by its key ({key})"
        ))];
        if table.is_partial {
            findings.push(Finding::warn(format!(
                "this user may read only some columns of {name}, so a misspelt name in \
                 exclude_columns goes unnoticed. Its events have {columns}"
            )));
        }
        let named = &params![&table.database, &table.name];
        for row in conn.rows(SQL, "cascades", named).await? {
            findings.push(Finding::warn(format!(
                "the foreign key {} changes rows of {name} by a cascade, which the binlog does not \
                 show. Have the application change those rows itself, or run `commitpost rebuild` \
                 after a cascade",
                row.text(0)?
            )));
        }
        Ok(findings)
    }

    fn remedy(&self) -> Remedy {
        let rebuild = format!(
            "Run `commitpost rebuild {}` and start the relay again: it delivers the tables afresh, \
             and what was deleted meanwhile is removed",
            self.pipeline
        );
        Remedy {
            lost: rebuild.clone(),
            unreadable: rebuild,
        }
    }

    /// The stored position and its stream. None if there is none, or a rebuild gives it up.
    async fn resume(
        &self,
        server: &Server,
        store: &dyn Store,
        rebuilds: bool,
    ) -> Result<Option<(BinlogCheckpoint, Box<Dump>)>, Fault> {
        let Some(stored) = BinlogCheckpoint::load(store).await? else {
            return Ok(None);
        };
        if stored.reads != READS {
            return Err(Fault::Fatal(format!(
                "it has been reading an outbox. Drain that, and run `commitpost drop {}`; or give \
                 the new source a pipeline of another name",
                self.pipeline
            )));
        }
        match server.resume(&stored).await? {
            Continuity::Intact(_) if rebuilds && stored.obstacle.is_some() => Ok(None),
            Continuity::Intact(dump) => Ok(Some((stored, dump))),
            Continuity::Lost(_) if rebuilds => Ok(None),
            Continuity::Lost(cause) => {
                Err(Fault::Fatal(format!("{cause}. {}", self.remedy().lost)))
            }
        }
    }
}

#[async_trait]
impl Source for Capturing {
    fn sharing(&self) -> Sharing {
        Sharing::Single
    }

    async fn open(&self, term: Term) -> Result<Box<dyn Reader>, Fault> {
        let (database, store) = (&self.database, &*term.store);
        let (setup, tables) = self.survey().await?;
        let (server, watched) = (&setup.server, setup.watched(&tables));
        server.require(&watched).await?;
        let mut ledger = Ledger::load(store).await?;
        if !ledger.is_new()
            && !ledger.wants_rebuild()
            && BinlogCheckpoint::load(store).await?.is_none()
        {
            tracing::warn!("the pipeline's position has been deleted, so it rebuilds");
            capture::record(store, None).await?;
            ledger = Ledger::load(store).await?;
        }
        let (is_new, rebuilds) = (ledger.is_new(), ledger.wants_rebuild());
        let resumed = self.resume(server, store, rebuilds).await?;
        // Files and offsets mean nothing on another server, or after a reset.
        let continues =
            (resumed.as_ref()).is_some_and(|(from, _)| from.server == server.identity());
        // A new position is stored before the plan, whose request stays outstanding until then.
        let (mut from, dump) = match resumed {
            Some(resumed) => resumed,
            None => {
                let (start, dump) = server.start(READS).await?;
                start.save(store).await.map(|()| (start, dump))?
            }
        };

        let shapes = Vec::from_iter(tables.iter().map(|table| Arc::new(setup.shape(table))));
        let has_grown = shapes
            .iter()
            .any(|shape| ledger.key_of(&shape.name).is_none());
        if has_grown {
            server.wait_for_xa().await?;
        }
        if rebuilds || has_grown {
            let all = watched.iter().zip(&shapes);
            let due = all.filter(|(_, shape)| rebuilds || ledger.key_of(&shape.name).is_none());
            let due = Vec::from_iter(due.map(|(table, _)| table));
            from.swaps.reload(due, server.executed().await?);
            from.save(store).await?;
        }
        ledger.follow(&shapes, self.options.snapshot);
        let now = server.now().await?;
        match (rebuilds, continues) {
            (true, true) => {
                ledger
                    .rebuild(database, server.end(READS).await?.place(), now)
                    .await?
            }
            (true, false) => ledger.rebuild(database, 0, now).await?,
            (false, true) if !has_grown => {}
            (false, true) if !is_new => {
                let from = server.end(READS).await?.place();
                ledger.start_generation(database, from, now).await?;
            }
            (false, _) => ledger.start_generation(database, 0, now).await?,
        }
        ledger.save(store).await?;

        let setup = Arc::new(setup);
        let changes = Changes {
            setup: setup.clone(),
            generations: ledger.generations(),
            tables: tables.into_iter().map(Followed::new).collect(),
        };
        let remedy = self.remedy().unreadable;
        let tail = BinlogTail::new(
            &setup.server,
            &term,
            (from, dump),
            (changes, watched),
            remedy,
            None,
        )
        .await?;
        let stream = BinlogChanges {
            setup,
            tail,
            fitting: 0.into(),
        };
        Ok(Box::new(CaptureReader::new(stream, &term, ledger, None)))
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        let server = Server::survey(&self.database, &self.pipeline).await?;
        Ok(server.has_settled(&self.goal, &*self.store).await?
            && Ledger::load(&*self.store).await?.is_at_rest())
    }

    async fn tables(&self) -> Result<Vec<Arc<dyn commitpost_core::CapturedTable>>, Fault> {
        let (setup, tables) = self.survey().await?;
        let shapes = tables.iter().map(|table| Arc::new(setup.shape(table)) as _);
        Ok(shapes.collect())
    }

    async fn catches_up(&self, table: &str, patience: std::time::Duration) -> Result<bool, Fault> {
        let ((setup, tables), store) = (self.survey().await?, &*self.store);
        let own = tables.iter().filter(|each| each.label() == table);
        let names = Vec::from_iter(own.map(|each| (&*each.database, &*each.name)));
        Ok(Ledger::comes_to_rest(store, table, patience).await?
            && setup.server.catches_up(store, &names, patience).await?)
    }

    async fn request(&self, request: &Request) -> Result<Option<String>, Fault> {
        let (setup, tables) = self.survey().await?;
        let Request::Snapshot(table) = request else {
            capture::record(&*self.store, None).await?;
            return Ok(Some("a rebuild".to_owned()));
        };
        let Some(name) = DottedName::parse(table) else {
            return Ok(None);
        };
        let find =
            |mut conn: Conn| async move { Definition::find(&mut conn, &setup.home, &name).await };
        let found = self.database.with(find).await?.map(|table| table.label());
        let Some(found) = found.filter(|found| tables.iter().any(|table| table.label() == *found))
        else {
            return Ok(None);
        };
        capture::record(&*self.store, Some(&found)).await?;
        Ok(Some(format!("a snapshot of {found}")))
    }

    async fn inspect(&self) -> Vec<Finding> {
        let work = async {
            let (setup, tables) = self.survey().await?;
            let (watched, remedy) = (setup.watched(&tables), self.remedy());
            let mut findings = setup
                .server
                .inspect(&watched, &*self.store, &remedy)
                .await?;
            for table in &tables {
                let work =
                    |mut conn: Conn| async move { self.inspect_table(&mut conn, table).await };
                findings.extend(self.database.with(work).await?);
            }
            Ok::<_, Fault>(findings)
        };
        work.await
            .unwrap_or_else(|fault| vec![Finding::fail(fault)])
    }

    async fn report(&self) -> Result<Report, Fault> {
        let server = Server::survey(&self.database, &self.pipeline).await?;
        let mut report = Report::default();
        let tables = self.named(&server).await?;
        server
            .report(&tables, &*self.store, &self.remedy(), &mut report)
            .await?;
        Ledger::load(&*self.store).await?.report(&mut report);
        Ok(report)
    }

    async fn remove(&self) -> Result<Vec<String>, Fault> {
        Server::forget(&self.database, &self.pipeline)
            .await
            .map(|()| Vec::new())
    }
}
