//! Two relays and two consumers around a database and a broker.
//!
//! The relays also post invoices to a webhook. The consumers copy every delivery to a file, and
//! apply it under each inbox policy.

use std::{
    collections::HashSet,
    env, fs,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use commitpost_testkit::{HttpReceiver, Process, Reply, command, eventually_within};

use crate::{
    broker::{Broker, BrokerKind},
    database::{Database, SourceKind},
    disk::Disk,
    writers::KEYS,
};

pub const POLICIES: [&str; 3] = ["dedupe", "ordered", "latest"];
pub const RELAYS: [usize; 2] = [0, 1];
pub const CONSUMERS: [usize; 2] = [2, 3];
const CONFIGS: [&str; 4] = ["relay.toml", "relay.toml", "consumer.toml", "consumer.toml"];

/// Long enough for a Kafka group to give up on dead members, on a busy machine.
const RECOVERY: Duration = Duration::from_secs(240);

pub struct Chain {
    pub processes: Vec<Process>,
    pub broker: Broker,
    pub database: Database,
    pub webhook: HttpReceiver,
    /// The keys that the webhook refuses.
    pub refused: Arc<Mutex<HashSet<String>>>,
    pub disk: Disk,
    pub peak_memory: u64,
    pub history: Vec<String>,
}

impl Chain {
    pub async fn new(source: SourceKind, broker: BrokerKind, full_disk: bool) -> Self {
        let disk = Disk::new(full_disk);
        let refused = Arc::new(Mutex::new(HashSet::new()));
        let keys = refused.clone();
        let webhook = HttpReceiver::new(move |request| {
            Reply::status(
                if keys.lock().unwrap().contains(request.header("ce-subject")) {
                    422
                } else {
                    200
                },
            )
        });
        let mut chain = Self {
            processes: Vec::new(),
            broker: Broker::new(broker).await,
            database: Database::new(source, disk.path()).await,
            webhook: webhook.await,
            refused,
            disk,
            peak_memory: 0,
            history: Vec::new(),
        };
        chain.run(0, &["init", &chain.database.url]).await;
        chain.create_tables().await;
        chain.configure();
        chain.processes = (0..4).map(|number| chain.spawn(number)).collect();
        chain
    }

    /// Replaces a process, killing it if it still runs.
    pub fn replace(&mut self, number: usize) {
        self.kill(number);
        self.processes[number] = self.spawn(number);
    }

    pub fn kill(&mut self, number: usize) {
        self.peak_memory = self
            .peak_memory
            .max(self.processes[number].usage().peak_rss);
        self.processes[number].kill();
    }

    pub fn check_running(&mut self) {
        assert!(
            self.processes.iter_mut().all(Process::is_running),
            "a process gave up"
        );
    }

    /// Runs a command with the config of one of the processes.
    pub async fn run(&self, number: usize, arguments: &[&str]) {
        Process::spawn(&mut self.command(number, arguments))
            .wait_within(RECOVERY)
            .await
            .ok();
    }

    /// Waits until an event that is committed from now on takes effect.
    pub async fn flowing(&mut self) {
        let session = self.database.session().await;
        let counts = session
            .rows("SELECT n FROM accounts ORDER BY account")
            .await
            .concat();
        let newest = "SELECT account, version FROM effects ORDER BY id DESC LIMIT 50";
        eventually_within(RECOVERY, "events flow again", async || {
            self.check_running();
            let is_new = |row: &Vec<String>| {
                let number = |text: &str| text.parse::<usize>().unwrap();
                number(&row[1]) > number(&counts[number(&row[0])])
            };
            session.rows(newest).await.iter().any(is_new)
        })
        .await;
    }

    /// Retries every dead letter, waits for the last event, and stops the processes.
    pub async fn finish(&mut self) {
        let session = self.database.session().await;
        let goal = &session.rows("SELECT count(*) FROM changes").await[0][0];
        let applied = "SELECT count(*) FROM effects WHERE policy = 'dedupe'";
        eventually_within(
            RECOVERY,
            &format!("all {goal} events take effect"),
            async || {
                self.check_running();
                self.retry_dead_letters().await;
                session.rows(applied).await[0][0].parse::<u64>().unwrap() >= goal.parse().unwrap()
            },
        )
        .await;
        for number in 0..4 {
            self.peak_memory = self
                .peak_memory
                .max(self.processes[number].usage().peak_rss);
            self.processes[number].terminate().await.ok();
        }
        self.retry_dead_letters().await;
        for number in [RELAYS[0], CONSUMERS[0]] {
            self.run(number, &["run", "--drain"]).await;
            self.run(number, &["status", "--check"]).await;
        }
    }

    pub async fn retry_dead_letters(&self) {
        for number in [RELAYS[0], CONSUMERS[0]] {
            self.run(number, &["dead", "retry", "--all"]).await;
        }
    }

    fn spawn(&self, number: usize) -> Process {
        Process::spawn(&mut self.command(number, &["run"]))
    }

    fn command(&self, number: usize, arguments: &[&str]) -> Command {
        let mut commitpost = command(env::current_exe().unwrap().with_file_name("commitpost"));
        commitpost
            .args(arguments)
            .args(["-c", CONFIGS[number]])
            .current_dir(self.disk.path());
        commitpost
    }

    async fn create_tables(&self) {
        let accounts: Vec<_> = (0..KEYS).map(|key| format!("({key}, 0)")).collect();
        let tables = include_str!("tables.sql").replace("{serial}", self.database.serial());
        let sql = format!(
            "{tables} INSERT INTO accounts VALUES {}",
            accounts.join(", ")
        );
        self.database.session().await.exec(&sql).await;
    }

    fn configure(&self) {
        let (database, mode) = (self.database.proxied_url(), self.database.mode());
        let (sink, source) = self.broker.config();
        let relay = format!(
            "[pipelines.orders]\nmax_attempts = 2\n\
             [pipelines.orders.source]\nurl = '{database}'\nmode = '{mode}'\n\
             [[pipelines.orders.sinks]]\n{sink}\n\
             [[pipelines.orders.sinks]]\nurl = '{}'\naggregate_types = ['invoice']\n",
            self.webhook.url()
        );
        let mut consumer = format!(
            "[pipelines.billing]\nmax_attempts = 2\n[pipelines.billing.source]\n{source}\n\
             [[pipelines.billing.sinks]]\nurl = 'file://seen.jsonl'\n"
        );
        for policy in POLICIES {
            let handler = include_str!("handler.sql").replace("{policy}", policy);
            consumer += &format!(
                "[[pipelines.billing.sinks]]\nurl = '{database}'\nname = '{policy}'\n\
                 inbox = '{policy}'\nhandler = '''\n{handler}'''\n"
            );
        }
        fs::write(self.disk.path().join(CONFIGS[RELAYS[0]]), relay).unwrap();
        fs::write(self.disk.path().join(CONFIGS[CONSUMERS[0]]), consumer).unwrap();
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{:?} had these faults: {}",
                self.database.kind,
                self.history.join(", ")
            );
        }
    }
}
