//! The source for `capture`.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use commitpost::sql::{Error, ErrorKind};
use commitpost_core::{
    Context, Fault, Finding, Reader, Report, Request, Settings, Sharing, Source, Store, Term,
};

use super::{
    SQL,
    catalog::{self, Catalog, CatalogColumn, Definition},
    changes::Changes,
    copy,
    first::SlotSnapshot,
    stream::WalChanges,
    unseen::Unseen,
};
use crate::{
    db::{Conn, Database, postgres::replication::Lsn},
    schema,
    source::{
        capture::{
            self, CaptureOptions, CaptureReader, ChangeStamp, DottedName, Ledger, Snapshot,
            TableEncoder,
        },
        postgres::log::{self, Hazard, Needs, Slot, SlotTail},
    },
};

struct Capturing {
    slot: Arc<Slot>,
    options: Arc<CaptureOptions>,
    /// Not fenced, so only for reading, and for requests.
    store: Arc<dyn Store>,
}

/// The tables as they are now.
struct TableSurvey {
    catalog: Arc<Catalog>,
    definitions: Vec<Definition>,
    shapes: Vec<Arc<TableEncoder>>,
}

pub fn source(
    database: Database,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    Ok(Arc::new(Capturing {
        options: Arc::new(CaptureOptions::read(settings)?),
        slot: Arc::new(Slot::new(database, settings, context)?),
        store: context.store.clone(),
    }))
}

impl Capturing {
    async fn catalog(&self) -> Result<Catalog, Fault> {
        let work = |mut conn: Conn| async move {
            let source = schema::source(&mut conn).await?;
            let client = conn.postgres().expect("the source is PostgreSQL");
            Ok(Catalog {
                tables: catalog::find_all(client, &self.options).await?,
                options: self.options.clone(),
                source,
            })
        };
        self.slot.database.with(work).await
    }

    /// Refuses a table that cannot be captured, or whose rows are due and cannot be read.
    async fn survey(&self, loads: impl Fn(&str) -> bool + Sync) -> Result<TableSurvey, Fault> {
        self.survey_of(self.catalog().await?, loads).await
    }

    async fn survey_of(
        &self,
        catalog: Catalog,
        loads: impl Fn(&str) -> bool + Sync,
    ) -> Result<TableSurvey, Fault> {
        let (catalog, loads) = (Arc::new(catalog), &loads);
        let work = |mut conn: Conn| async move {
            let tables = Vec::from_iter(catalog.tables.iter().map(|table| table.quoted.clone()));
            let hazards = Hazard::find(&mut conn, &tables, true).await?;
            let client = conn.postgres().expect("the source is PostgreSQL");
            let definitions = catalog.check(client, &hazards).await?;
            let mut shapes = Vec::new();
            for table in &definitions {
                let flaw = match loads(&table.captured.name) {
                    true => table.barrier(&catalog)?,
                    false => table.forbidden(&catalog)?,
                };
                if let Some(flaw) = flaw {
                    return Err(Error::new(ErrorKind::Statement, flaw));
                }
                shapes.push(Arc::new(catalog.snapshot_shape(client, table).await?));
            }
            Ok(TableSurvey {
                catalog,
                definitions,
                shapes,
            })
        };
        self.slot.database.with(work).await
    }

    /// `definitions` matter only if the publication is to be examined.
    fn needs(&self, catalog: &Catalog, definitions: &[Definition], rebuilds: bool) -> Needs {
        let mut unread = Vec::new();
        for table in definitions {
            for CatalogColumn { name, .. } in &table.columns {
                if catalog.columns(table).all(|read| read.name != *name) {
                    unread.push((table.captured.quoted.clone(), name.clone()));
                }
            }
        }
        Needs {
            unread,
            tables: catalog.tables.iter().map(|t| t.quoted.clone()).collect(),
            actions: &["insert", "update", "delete", "truncate"],
            refills: false,
            polled: false,
            versioned_by_position: true,
            rebuilds,
            repair: format!(
                "Run `commitpost rebuild {}` and start the relay again: it delivers the tables \
                 afresh, and what was deleted meanwhile is removed",
                self.slot.pipeline
            ),
            backlog: self.options.snapshot || rebuilds,
            snapshot: true,
        }
    }

    /// The plan, provided that it goes with the stored position.
    async fn ledger(&self, store: &dyn Store) -> Result<Ledger, Fault> {
        let ledger = Ledger::load(store).await?;
        if ledger.is_new() || ledger.wants_rebuild() || log::slot_of(store).await?.is_some() {
            return Ok(ledger);
        }
        tracing::warn!("the pipeline's position has been deleted, so it rebuilds");
        capture::record(store, None).await?;
        Ledger::load(store).await
    }

    /// A position in an outbox says nothing about these tables.
    async fn refuse_outbox(&self, store: &dyn Store, needs: &Needs) -> Result<(), Fault> {
        match log::slot_of(store).await? {
            Some((_, tables)) if !tables.iter().any(|table| needs.tables.contains(table)) => {
                Err(Fault::Fatal(format!(
                    "it has been reading an outbox. Drain that, and run `commitpost drop {}`; or \
                     give the new source a pipeline of another name",
                    self.slot.pipeline
                )))
            }
            Some(_) | None => Ok(()),
        }
    }

    /// A slot that survives keeps its changes, and the new generation starts behind them.
    async fn rebuild(&self, ledger: &mut Ledger, is_slot_new: bool) -> Result<(), Fault> {
        let from = match is_slot_new {
            true => 0,
            false => self.slot.beat().await?.0,
        };
        ledger
            .rebuild(&self.slot.database, from, self.now().await?)
            .await
    }

    async fn now(&self) -> Result<i64, Fault> {
        let clock = |mut conn: Conn| async move { conn.row(SQL, "now", &[]).await?.int(0) };
        self.slot.database.with(clock).await
    }

    async fn first(
        &self,
        catalog: &Catalog,
        ledger: &Ledger,
        snapshot: &str,
        Lsn(start): Lsn,
    ) -> Option<SlotSnapshot> {
        let stamp = ChangeStamp::new(ledger.generations().at(start), start, 0, None);
        let first = SlotSnapshot::open(&self.slot, catalog, snapshot, stamp).await;
        first
            .inspect_err(|error| tracing::info!("the snapshot is read in chunks: {error}"))
            .ok()
    }

    /// For `doctor`: makes the calls of a snapshot, for no row.
    async fn try_snapshots(&self, survey: &TableSurvey) -> Result<(), Error> {
        let session = copy::connect(self.slot.target()).await?;
        for table in &survey.definitions {
            copy::try_reading(&session.client, &survey.catalog, table).await?;
        }
        Ok(())
    }

    async fn start(&self, term: &Term) -> Result<Box<dyn Reader>, Fault> {
        let (slot, database, store) = (&self.slot, &self.slot.database, &*term.store);
        let mut ledger = self.ledger(store).await?;
        let (is_new, rebuilds) = (ledger.is_new(), ledger.wants_rebuild());
        let is_added = |table: &str| ledger.key_of(table).is_none();
        let loads = |table: &str| rebuilds || (self.options.snapshot && is_added(table));
        let catalog = self.catalog().await?;
        (slot.contain_hazards(store, &self.needs(&catalog, &[], rebuilds))).await?;
        let TableSurvey {
            catalog,
            definitions,
            shapes,
        } = self.survey_of(catalog, loads).await?;
        let needs = self.needs(&catalog, &definitions, rebuilds);
        if is_new {
            self.refuse_outbox(store, &needs).await?;
        }
        let claim = slot.claim(store, needs).await?;

        // The stream says nothing of a commit from before its start, which may still be invisible.
        let is_fresh = is_new || claim.backlog().is_some();
        let added = catalog
            .tables
            .iter()
            .filter(|table| is_fresh || is_added(&table.name));
        let added = added.map(|table| table.oid).collect();
        let unseen = Arc::new(Unseen::load(database.clone(), term.store.clone(), added).await?);
        // Whoever had the slot before a new pipeline has dealt with the rows that were there.
        let load = self.options.snapshot && (!is_new || claim.backlog().is_some());
        let has_grown = shapes.iter().any(|shape| is_added(&shape.name));
        ledger.follow(&shapes, load);
        if rebuilds {
            self.rebuild(&mut ledger, claim.snapshot.is_some()).await?;
        } else if has_grown {
            let from = if is_new { 0 } else { slot.beat().await?.0 };
            let now = self.now().await?;
            ledger.start_generation(database, from, now).await?;
        }
        ledger.save(store).await?;
        let first = match claim.snapshot.as_deref().filter(|_| is_new || rebuilds) {
            Some(snapshot) => self.first(&catalog, &ledger, snapshot, claim.start()).await,
            None => None,
        };

        let key = |name: &String| Some((name.clone(), ledger.key_of(name)?.to_vec()));
        let changes = Changes {
            database: database.clone(),
            keys: catalog.tables.iter().filter_map(|t| key(&t.name)).collect(),
            catalog: catalog.clone(),
            generations: ledger.generations(),
            unseen: unseen.clone(),
            relations: HashMap::new(),
            counted: Default::default(),
        };
        let endless = Term {
            store: unseen.clone(),
            drain: false,
            ..term.clone()
        };
        let usage = first.as_ref().map(|first| Arc::downgrade(&first.usage));
        let stream = WalChanges {
            tail: SlotTail::start(slot.clone(), claim, &endless, changes).await?,
            slot: slot.clone(),
            first: usage.unwrap_or_default(),
            chunking: Default::default(),
            catalog,
            unseen,
        };
        let first = first.map(|first| Box::new(first) as Box<dyn Snapshot>);
        Ok(Box::new(CaptureReader::new(stream, term, ledger, first)))
    }
}

#[async_trait]
impl Source for Capturing {
    fn sharing(&self) -> Sharing {
        Sharing::Single
    }

    async fn open(&self, term: Term) -> Result<Box<dyn Reader>, Fault> {
        (self.slot.undo_if_refused(&*term.store, self.start(&term))).await
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        Ok(self.slot.drained_elsewhere().await? && Ledger::load(&*self.store).await?.is_at_rest())
    }

    async fn tables(&self) -> Result<Vec<Arc<dyn commitpost_core::CapturedTable>>, Fault> {
        let shapes = self.survey(|_| false).await?.shapes.into_iter();
        Ok(shapes.map(|shape| shape as _).collect())
    }

    async fn catches_up(&self, table: &str, patience: std::time::Duration) -> Result<bool, Fault> {
        Ok(Ledger::comes_to_rest(&*self.store, table, patience).await?
            && self.slot.catches_up(patience).await?)
    }

    async fn request(&self, request: &Request) -> Result<Option<String>, Fault> {
        let Request::Snapshot(table) = request else {
            self.survey(|_| true).await?;
            capture::record(&*self.store, None).await?;
            return Ok(Some("a rebuild".to_owned()));
        };
        let Some(name) = &DottedName::parse(table).filter(|name| name.readings()[0].len() <= 2)
        else {
            return Ok(None);
        };
        let find = |conn: Conn| async move {
            catalog::find(conn.postgres().expect("the source is PostgreSQL"), name).await
        };
        let Some(found) = self.slot.database.with(find).await? else {
            return Ok(None);
        };
        let survey = self.survey(|table| table == found.name).await?;
        if survey.shapes.iter().all(|shape| shape.name != found.name) {
            return Ok(None);
        }
        capture::record(&*self.store, Some(&found.name)).await?;
        Ok(Some(format!("a snapshot of {}", found.name)))
    }

    async fn inspect(&self) -> Vec<Finding> {
        let survey = match self.survey(|_| self.options.snapshot).await {
            Ok(survey) => survey,
            Err(fault) => return vec![Finding::fail(fault)],
        };
        let needs = self.needs(&survey.catalog, &survey.definitions, false);
        let mut findings = self.slot.inspect(&needs).await;
        let rest = async {
            if Ledger::load(&*self.store).await?.is_new() {
                self.refuse_outbox(&*self.store, &needs).await?;
            }
            if self.options.snapshot {
                let tried = self.try_snapshots(&survey).await;
                tried.map_err(|error| self.slot.database.fault(error))?;
            }
            Ok::<_, Fault>(())
        };
        findings.extend(rest.await.err().map(Finding::fail));
        for table in &survey.definitions {
            let (name, key) = (&table.captured.quoted, table.key.join(", "));
            findings.push(Finding::ok(format!(
                "{name} can be captured, by its key ({key})"
            )));
            let mut columns = survey.catalog.columns(table);
            if !(table.full || table.has_virtual)
                && let Some(large) = columns.find(|column| column.can_be_large)
            {
                let partitions = if table.partitioned {
                    " and the same for each partition"
                } else {
                    ""
                };
                findings.push(Finding::warn(format!(
                    "an update of {name} leaves out a large value of {:?} that it does not change, \
                     so a mirror refuses a change of that row's key. For whole rows, run ALTER \
                     TABLE {name} REPLICA IDENTITY FULL;{partitions}",
                    large.name
                )));
            }
            if table.partitioned {
                findings.push(Finding::warn(format!(
                    "the log does not show a partition of {name} being attached, detached, dropped \
                     or truncated alone. Run `commitpost rebuild` after that. `status --check` \
                     notices all but the last"
                )));
            }
        }
        findings
    }

    async fn report(&self) -> Result<Report, Fault> {
        let (catalog, mut report) = (self.catalog().await?, Report::default());
        self.slot
            .report(&self.needs(&catalog, &[], false), &mut report)
            .await?;
        Ledger::load(&*self.store).await?.report(&mut report);
        Ok(report)
    }

    async fn remove(&self) -> Result<Vec<String>, Fault> {
        self.slot.remove().await
    }
}
