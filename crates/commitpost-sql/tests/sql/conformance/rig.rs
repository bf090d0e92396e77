//! A database of a case's own, and a relay's side of a source.

use std::{
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use commitpost_core::{
    Context, Endpoint, Fault, Finding, Level, Read, Reader, Record, Room, Settings, Source, Store,
    Term,
};
use commitpost_sql::{
    Database, SqlStore, schema,
    state::lease::{ConfigHashes, Member},
};
use commitpost_testkit::{Mysql, PATIENCE, Postgres, Session, TempDir, temp_dir};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, oneshot},
    time::timeout,
};

pub const ROOM: Room = Room {
    events: 500,
    bytes: 1 << 20,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vendor {
    Mysql,
    Postgres,
    Sqlite,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Poll,
    Log,
    Capture,
}

/// Slots and fences wait for the transactions of a whole server, and a slot retains all of its log.
/// So a case has its turn alone if it keeps a transaction open, or counts on a fence or on `status`.
pub enum Need {
    Shared,
    Alone,
}

enum Server {
    Mysql(Mysql),
    Postgres(Postgres),
    Sqlite(TempDir),
}

enum Turn {
    Shared(OwnedRwLockReadGuard<Server>),
    Alone(OwnedRwLockWriteGuard<Server>),
}

/// One server of each kind, for as long as a case runs on it or waits for it.
async fn server(vendor: Vendor) -> Arc<RwLock<Server>> {
    static SERVERS: [Mutex<Weak<RwLock<Server>>>; 3] = [const { Mutex::const_new(Weak::new()) }; 3];
    let mut running = SERVERS[vendor as usize].lock().await;
    if let Some(server) = running.upgrade() {
        return server;
    }
    // A server dies with the thread that started it, so that thread outlives every case.
    let (sender, started) = oneshot::channel();
    std::thread::spawn(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(async {
            drop(sender.send(match vendor {
                Vendor::Mysql => Server::Mysql(Mysql::new().await),
                Vendor::Postgres => {
                    Server::Postgres(Postgres::with(&["max_replication_slots = 100"]).await)
                }
                Vendor::Sqlite => Server::Sqlite(temp_dir()),
            }));
            std::future::pending::<()>().await;
        });
    });
    let server = Arc::new(RwLock::new(started.await.expect("the server starts")));
    *running = Arc::downgrade(&server);
    server
}

/// Each event is a number, written under a key.
pub struct Rig {
    vendor: Vendor,
    pub mode: Mode,
    pub session: Session,
    url: String,
    _turn: Turn,
}

impl Rig {
    pub async fn new((vendor, mode): (Vendor, Mode), need: Need) -> Self {
        static CASES: AtomicUsize = AtomicUsize::new(0);
        let (server, name) = (
            server(vendor).await,
            format!("case_{}", CASES.fetch_add(1, Relaxed)),
        );
        let turn = match need {
            Need::Shared => Turn::Shared(server.read_owned().await),
            Need::Alone => Turn::Alone(server.write_owned().await),
        };
        let create = async |url: String| {
            let admin = Session::open(&url).await.unwrap();
            admin.exec(&format!("CREATE DATABASE {name}")).await;
            format!("{}/{name}", url.rsplit_once('/').unwrap().0)
        };
        let server = match &turn {
            Turn::Shared(server) => &**server,
            Turn::Alone(server) => &**server,
        };
        let url = match server {
            Server::Mysql(mysql) => create(mysql.url()).await,
            Server::Postgres(postgres) => create(postgres.url()).await,
            Server::Sqlite(folder) => format!("sqlite://{}/{name}", folder.path().display()),
        };
        schema::init(&database(&url)).await.unwrap();
        let session = Session::open(&url).await.unwrap();
        let tables = "CREATE TABLE items (n int PRIMARY KEY); CREATE TABLE other (n int PRIMARY KEY); \
            CREATE TABLE mail (id int PRIMARY KEY, aggregate text, payload text, published bool)";
        session.exec(tables).await;
        Self {
            vendor,
            mode,
            session,
            url,
            _turn: turn,
        }
    }

    pub async fn another_session(&self) -> Session {
        Session::open(&self.url).await.unwrap()
    }

    /// One of commitpost's own tables.
    pub fn table(&self, name: &str) -> String {
        let joint = if self.vendor == Vendor::Postgres {
            '.'
        } else {
            '_'
        };
        format!("commitpost{joint}{name}")
    }

    /// The table that the source reads.
    pub fn source_table(&self) -> String {
        match self.mode {
            Mode::Capture => "items".to_owned(),
            Mode::Poll | Mode::Log => self.table("outbox"),
        }
    }

    pub fn insert(&self, key: &str, numbers: Range<u32>) -> String {
        let (columns, values) = match self.mode {
            Mode::Capture => ("n", String::new()),
            Mode::Poll | Mode::Log => (
                "aggregate_type, aggregate_id, event_type, payload",
                format!("'order', '{key}', 'Set', "),
            ),
        };
        let rows = Vec::from_iter(numbers.map(|number| format!("({values}'{number}')")));
        format!(
            "INSERT INTO {} ({columns}) VALUES {};",
            self.source_table(),
            rows.join(", ")
        )
    }

    /// Commits events of one key.
    pub async fn write(&self, numbers: Range<u32>) {
        self.session.exec(&self.insert("k", numbers)).await;
    }

    pub async fn column(&self, query: &str) -> Vec<String> {
        self.session.rows(query).await.concat()
    }

    pub async fn readers(&self) -> Vec<String> {
        self.column(&format!(
            "SELECT pipeline FROM {} ORDER BY 1",
            self.table("outbox_readers")
        ))
        .await
    }

    pub async fn slots(&self) -> Vec<String> {
        let own = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()";
        match self.vendor {
            Vendor::Postgres => self.column(own).await,
            Vendor::Mysql | Vendor::Sqlite => Vec::new(),
        }
    }

    pub fn pipeline(&self) -> Pipeline {
        self.pipeline_with("orders", self.mode, json!({}))
    }

    pub fn pipeline_with(&self, name: &str, mode: Mode, mut settings: Value) -> Pipeline {
        match mode {
            Mode::Poll => settings["poll_interval"] = json!("10ms"),
            Mode::Log => settings["mode"] = json!("log"),
            Mode::Capture => settings["capture"] = json!(["items"]),
        }
        let database = database(&self.url);
        let context = Context {
            pipeline: name.to_owned(),
            name: String::new(),
            store: Arc::new(SqlStore {
                database: database.clone(),
                scope: name.to_owned(),
                lease: None,
            }),
            wants_columns: false,
            max_event_size: 16 << 20,
        };
        let mut settings = Settings::new(serde_json::from_value(settings).unwrap());
        let source = commitpost_sql::source(database.clone(), &mut settings, &context).unwrap();
        settings.finish().unwrap();
        let hashes = ConfigHashes {
            places: 0,
            sinks: 0,
        };
        let member = Member::new(database, name, source.sharing(), hashes);
        Pipeline {
            source,
            store: context.store,
            member,
        }
    }
}

fn database(url: &str) -> Database {
    Database::new(&Endpoint::parse(url).unwrap()).unwrap()
}

pub struct Pipeline {
    pub source: Arc<dyn Source>,
    pub store: Arc<dyn Store>,
    member: Member,
}

impl Pipeline {
    pub async fn try_open(
        &self,
        store: Arc<dyn Store>,
        drain: bool,
    ) -> Result<Box<dyn Reader>, Fault> {
        let lease = self.member.claim("").await.unwrap();
        assert!(!lease.buckets.is_empty(), "an earlier relay has not left");
        let opening = self.source.open(Term {
            lease: Some(lease),
            store,
            drain,
        });
        timeout(PATIENCE, opening).await.expect("the source opens")
    }

    /// Runs `work` in a term, which then ends without a fault.
    pub async fn term<T>(&self, drain: bool, work: impl AsyncFnOnce(&dyn Reader) -> T) -> T {
        let reader = self.try_open(self.store.clone(), drain).await.unwrap();
        let result = tokio::select! {
            result = timeout(PATIENCE, work(&*reader)) => result.expect("the term's work ends"),
            ended = reader.tend() => panic!("the term ended with {ended:?}"),
        };
        reader.close().await.unwrap();
        drop(reader);
        self.member.leave().await.unwrap();
        result
    }

    /// Reads and settles all that has been committed.
    pub async fn drain_records(&self) -> Vec<Record> {
        let drain = async |reader: &dyn Reader| {
            let mut all = Vec::new();
            while let Read::Records(records) = reader.read(ROOM).await.unwrap() {
                settle(reader, &records).await;
                all.extend(records);
            }
            all
        };
        self.term(true, drain).await
    }

    pub async fn drain(&self) -> Vec<u32> {
        numbers(&self.drain_records().await)
    }

    /// What `doctor` fails for.
    pub async fn failures(&self) -> Vec<String> {
        let findings = self.source.inspect().await.into_iter();
        let is_failure = |finding: &Finding| finding.level == Level::Fail;
        findings
            .filter(is_failure)
            .map(|finding| finding.text)
            .collect()
    }
}

/// Reads until there are so many numbers, and settles nothing.
pub async fn take(reader: &dyn Reader, count: usize, room: Room) -> Vec<Record> {
    let mut all = Vec::new();
    while numbers(&all).len() < count {
        let Read::Records(records) = reader.read(room).await.unwrap() else {
            panic!("drained after {:?}", numbers(&all));
        };
        assert!(records.len() <= room.events, "{} records", records.len());
        all.extend(records);
    }
    all
}

pub async fn settle(reader: &dyn Reader, records: &[Record]) {
    let positions = records.iter().map(|record| record.position);
    reader.settle(positions.collect()).await.unwrap();
}

/// None for a captured change that is no new row.
fn number(record: &Record) -> Option<u32> {
    assert_eq!(record.event.defect, None);
    let data: Value = serde_json::from_slice(&record.event.data).unwrap();
    let number = data.as_u64().or(data["after"]["n"].as_u64());
    number.map(|number| number as u32)
}

pub fn numbers(records: &[Record]) -> Vec<u32> {
    records.iter().filter_map(number).collect()
}
