//! Any shuffle and duplication of a history, from concurrent consumers that die at random.

use std::sync::{Arc, Mutex};

use commitpost::{Error, inbox::Policy};

use crate::consumer::{Call, Config, Consumer, Database, Driver, ON_POSTGRES, ON_SQLITE, event};

const KEYS: [&str; 3] = ["a", "b", "c"];
const VERSIONS: u128 = 8;

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn shuffled_histories_come_out_right_on_postgres() {
    let database = Database::postgres().await;
    for seed in 0..8 {
        if seed == 4 {
            let stricter = "SET default_transaction_isolation = 'repeatable read'";
            database
                .texts(&format!("ALTER DATABASE postgres {stricter}"))
                .await;
        }
        histories(&database, ON_POSTGRES, seed).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn shuffled_histories_come_out_right_on_sqlite() {
    let database = Database::sqlite();
    for seed in 0..4 {
        histories(&database, ON_SQLITE, seed).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn shuffled_histories_come_out_right_on_mysql() {
    let database = Database::mysql().await;
    for seed in 0..6 {
        if seed == 3 {
            let laxer = "SET GLOBAL TRANSACTION ISOLATION LEVEL READ COMMITTED";
            database.texts(laxer).await;
        }
        histories(&database, &[Driver::SqlxMysql; 3], seed).await;
    }
}

async fn histories(database: &Arc<Database>, drivers: &[Driver], seed: u64) {
    for policy in [Policy::Dedupe, Policy::Ordered, Policy::Latest] {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut config = Config::new(format!("{policy}{seed}"), policy);
        config.cap = random.usize(1..5);
        let mut queue = Vec::new();
        for (key, version) in KEYS
            .iter()
            .flat_map(|key| (1..=VERSIONS).map(move |v| (key, v)))
        {
            let mut event = event(key, version);
            event["tombstone"] = (version == VERSIONS || random.u8(..4) == 0).into();
            queue.extend(vec![event.to_string(); random.usize(1..4)]);
        }
        random.shuffle(&mut queue);
        let queue = Arc::new(Mutex::new(queue));
        let worker = |&driver| {
            let work = consume(
                database.clone(),
                driver,
                config.clone(),
                queue.clone(),
                random.fork(),
            );
            // Spawning also shows that the library's futures are `Send`.
            tokio::spawn(work)
        };
        for worker in drivers.iter().map(worker).collect::<Vec<_>>() {
            worker.await.unwrap();
        }
        let mut sweeper = Consumer::connect(database, drivers[seed as usize % drivers.len()]).await;
        let mine = format!("WHERE consumer = '{}'", config.name);
        while !sweeper
            .run(&config, Call::Ready, true)
            .await
            .unwrap()
            .is_empty()
        {}

        let applied = database
            .texts(&format!("SELECT id FROM applied {mine} ORDER BY n"))
            .await;
        for key in KEYS {
            let version = |id: &String| id.strip_prefix(key)?[1..].parse().ok();
            let mut versions: Vec<u128> = applied.iter().filter_map(version).collect();
            let case = format!("{policy}, seed {seed}, key {key}: {versions:?}");
            if policy == Policy::Latest {
                // The last version is a tombstone, so anything after it would be a resurrection.
                assert!(versions.is_sorted_by(|a, b| a < b), "{case}");
                assert_eq!(versions.last(), Some(&VERSIONS), "{case}");
                continue;
            }
            if policy == Policy::Dedupe {
                versions.sort();
            }
            assert_eq!(versions, Vec::from_iter(1..=VERSIONS), "{case}");
        }
        let dead = format!("SELECT error FROM commitpost.inbox_parked {mine} AND state = 'dead'");
        assert_eq!(database.texts(&dead).await, [""; 0]);
    }
}

/// Dies before its commit, or after it and before its acknowledgement. Either way the message
/// goes back to the queue.
async fn consume(
    database: Arc<Database>,
    driver: Driver,
    config: Config,
    queue: Arc<Mutex<Vec<String>>>,
    mut random: fastrand::Rng,
) {
    let mut consumer = Consumer::connect(&database, driver).await;
    let next = || queue.lock().unwrap().pop();
    while let Some(message) = next() {
        let (fate, sweep) = (random.u8(..10), random.u8(..6) == 0);
        let call = if sweep {
            Call::Ready
        } else {
            Call::Accept(&message)
        };
        let done = match consumer.run(&config, call, fate != 0).await {
            Ok(_) => fate > 1 && !sweep,
            Err(Error::Contention(_)) => false,
            Err(error) => panic!("{driver:?}: {error:?}"),
        };
        if fate == 0 {
            consumer = Consumer::connect(&database, driver).await;
        }
        if !done {
            let mut queue = queue.lock().unwrap();
            let place = random.usize(..=queue.len());
            queue.insert(place, message);
        }
    }
}
