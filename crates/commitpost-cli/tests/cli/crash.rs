//! The whole chain under seeded faults: writers, two relays, NATS, two consumers and an inbox.
//!
//! The seed fixes the order of the faults and what each writer does, though not the timing.
//! `COMMITPOST_TEST_SEED` chooses another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use commitpost_testkit::{
    Nats, Process, Proxy, async_nats::jetstream::stream, eventually, oracle::judge,
};
use fastrand::Rng;
use tokio::task::JoinSet;

use crate::{
    db::{Db, Session},
    support::{Project, pipeline, url},
};

const WRITERS: u64 = 3;
const KEYS: u32 = 24;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The relays have read events that the broker never gets.
    KillRelaysBeforePublish,
    /// The broker has events whose acknowledgements the relays never get.
    KillRelaysAfterPublish,
    FreezeRelay,
    TerminateRelay,
    KillConsumers,
    FreezeConsumer,
    CrashDatabase,
    KillBroker,
}

on!(mysql, mysql_log, postgres, postgres_log, sqlite: every_committed_event_takes_effect_once);
async fn every_committed_event_takes_effect_once(db: Db) {
    let seed = std::env::var("COMMITPOST_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let mut chain = Chain::new(db).await;
    let mut writers = JoinSet::new();
    for number in 0..WRITERS {
        let writer = Writer {
            number,
            url: chain.db.url(),
            insert: chain.db.insert("$KEY", r#"{"token": "$TOKEN"}"#),
            load: chain.load.clone(),
        };
        writers.spawn(writer.run(rng.fork()));
    }

    let mut faults = [
        Fault::KillRelaysBeforePublish,
        Fault::KillRelaysAfterPublish,
        Fault::FreezeRelay,
        Fault::TerminateRelay,
        Fault::KillConsumers,
        Fault::FreezeConsumer,
        Fault::CrashDatabase,
        Fault::KillBroker,
    ];
    rng.shuffle(&mut faults);
    chain.flowing().await;
    for fault in faults {
        eprintln!("seed {seed}: {fault:?}");
        chain.suffer(fault, rng.usize(..2)).await;
        chain.flowing().await;
    }
    chain.load.stop.store(true, Relaxed);
    writers.join_all().await;
    chain.judge().await;
}

struct Chain {
    relays: [Process; 2],
    consumers: [Process; 2],
    relay: Project,
    consumer: Project,
    /// Between the relays and the broker.
    proxy: Proxy,
    nats: Nats,
    db: Db,
    load: Arc<Load>,
}

impl Chain {
    async fn new(db: Db) -> Self {
        db.init().await;
        db.exec("CREATE TABLE orders (token varchar(40))").await;
        db.exec("CREATE TABLE effects (id varchar(40))").await;
        let nats = Nats::new().await;
        let stream = stream::Config {
            name: "events".into(),
            subjects: vec!["order.events".into()],
            // Short, so that repeats get past the broker and reach the inbox.
            duplicate_window: Duration::from_millis(100),
            ..Default::default()
        };
        nats.jetstream().await.create_stream(stream).await.unwrap();
        let proxy = Proxy::new(nats.port()).await;

        let broker = url(&format!("nats://127.0.0.1:{}", proxy.port()));
        let relay = Project::new(&pipeline("orders", "", &db.source(), &[&broker]));
        let source = url(&nats.url()) + "topics = ['order.events']";
        let inbox = "inbox = 'dedupe'\nhandler = 'INSERT INTO effects VALUES (:id)'";
        let sink = url(&db.url()) + inbox;
        let consumer = Project::new(&pipeline("billing", "", &source, &[&sink]));
        Self {
            relays: [relay.relay(), relay.relay()],
            consumers: [consumer.relay(), consumer.relay()],
            relay,
            consumer,
            proxy,
            nats,
            db,
            load: Arc::default(),
        }
    }

    async fn suffer(&mut self, fault: Fault, victim: usize) {
        match fault {
            Fault::KillRelaysBeforePublish => {
                self.proxy.black_hole();
                self.replace_stuck_relays().await;
            }
            Fault::KillRelaysAfterPublish => {
                self.proxy.drop_replies();
                self.replace_stuck_relays().await;
            }
            Fault::FreezeRelay => {
                self.proxy.drop_replies();
                self.load.progress().await;
                self.db.freeze_client(&self.relays[victim]).await;
                self.proxy.heal();
                self.caught_up().await;
                self.relays[victim].thaw();
            }
            Fault::TerminateRelay => {
                self.relays[victim].terminate().await.ok();
                self.relays[victim] = self.relay.relay();
            }
            Fault::KillConsumers => {
                self.consumers.iter_mut().for_each(Process::kill);
                self.consumers = [self.consumer.relay(), self.consumer.relay()];
            }
            Fault::FreezeConsumer => {
                self.db.freeze_client(&self.consumers[victim]).await;
                self.caught_up().await;
                self.consumers[victim].thaw();
            }
            Fault::CrashDatabase => self.db.crash_and_recover().await,
            Fault::KillBroker => {
                self.nats.kill();
                self.load.progress().await;
                self.nats.start().await;
            }
        }
    }

    async fn replace_stuck_relays(&mut self) {
        self.load.progress().await;
        self.relays.iter_mut().for_each(Process::kill);
        self.proxy.cut();
        self.proxy.heal();
        self.relays = [self.relay.relay(), self.relay.relay()];
    }

    /// Waits until a good many more events have taken effect.
    async fn flowing(&mut self) {
        let goal = self.db.number("SELECT count(*) FROM effects").await + 50;
        self.until_effects("events flow again", goal).await;
    }

    /// Waits until there are as many effects as there are orders now.
    async fn caught_up(&mut self) {
        let goal = self.db.number("SELECT count(*) FROM orders").await;
        self.until_effects("the effects catch up", goal).await;
    }

    async fn until_effects(&mut self, what: &str, goal: i64) {
        let session = self.db.session().await;
        eventually(what, async || {
            let mut all = self.relays.iter_mut().chain(&mut self.consumers);
            assert!(all.all(Process::is_running), "a process gave up");
            let count = session.rows("SELECT count(*) FROM effects").await;
            count[0][0].parse::<i64>().unwrap() >= goal
        })
        .await;
    }

    async fn judge(mut self) {
        self.relay.drain().await;
        for relay in &mut self.relays {
            relay.terminate().await.ok();
        }
        let (committed, messages) = (
            self.db.committed().await,
            self.nats.messages("events").await,
        );
        let verdict = judge(&committed, &messages);
        verdict.assert_clean();
        assert!(verdict.duplicates > 0, "no fault caused a redelivery");

        // The application's own table is a witness that does not depend on the outbox.
        let mut tokens: Vec<_> = messages.iter().map(|m| token(&m.payload)).collect();
        tokens.sort();
        tokens.dedup();
        let mut orders = self.db.rows("SELECT token FROM orders").await.concat();
        orders.sort();
        assert!(tokens == orders, "the broker's events are not the orders");

        self.consumer.drain().await;
        let mut effects = self.db.rows("SELECT id FROM effects").await.concat();
        let mut ids: Vec<_> = committed.into_iter().map(|event| event.id).collect();
        effects.sort();
        ids.sort();
        assert_eq!(effects.len(), ids.len(), "effects and events");
        assert!(effects == ids, "an effect is missing and another doubled");
    }
}

fn token(payload: &[u8]) -> String {
    let payload: serde_json::Value = serde_json::from_slice(payload).unwrap();
    payload["token"].as_str().unwrap().to_owned()
}

#[derive(Default)]
struct Load {
    commits: AtomicUsize,
    stop: AtomicBool,
}

impl Load {
    /// Waits for enough commits to span several idle polls.
    async fn progress(&self) {
        let goal = self.commits.load(Relaxed) + 40;
        let reached = async || self.commits.load(Relaxed) >= goal;
        eventually("the writers commit more", reached).await;
    }
}

struct Writer {
    number: u64,
    url: String,
    insert: String,
    load: Arc<Load>,
}

impl Writer {
    /// Commits some transactions late and rolls some back. An error costs it its connection.
    async fn run(self, mut rng: Rng) {
        let mut session = None;
        for round in 0..20_000 {
            if self.load.stop.load(Relaxed) {
                return;
            }
            // Sorted, so that writers wait for each other but never deadlock.
            let mut keys: Vec<_> = (0..rng.u8(1..4)).map(|_| rng.u32(..KEYS)).collect();
            keys.sort();
            let mut writes = String::from("BEGIN;");
            for (index, key) in keys.iter().enumerate() {
                let token = format!("{}-{round}-{index}", self.number);
                let event = self.insert.replace("$KEY", &key.to_string());
                writes += &format!("INSERT INTO orders VALUES ('{token}');");
                writes += &event.replace("$TOKEN", &token);
            }
            let (linger, commits) = (Duration::from_millis(rng.u64(..8)), rng.u8(..5) > 0);
            let transaction = async {
                let open = match session.take() {
                    Some(open) => open,
                    None => Session::open(&self.url).await?,
                };
                open.attempt(&writes).await?;
                tokio::time::sleep(linger).await;
                let end = if commits { "COMMIT" } else { "ROLLBACK" };
                open.attempt(end).await?;
                self.load.commits.fetch_add(commits.into(), Relaxed);
                Ok::<_, String>(open)
            };
            session = transaction.await.ok();
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        panic!("the writer ran out of rounds");
    }
}
