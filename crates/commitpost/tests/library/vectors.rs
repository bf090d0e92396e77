//! Runs inbox_vectors.txt on each implementation, and on them all in turn as one consumer.

use commitpost::inbox::Policy;
use serde_json::{Map, Value};

use crate::consumer::{Call, Config, Consumer, Database, Driver, ON_POSTGRES, ON_SQLITE, event};

#[tokio::test]
async fn the_inbox_on_mysql_gives_the_same_answers() {
    let database = Database::mysql().await;
    check(&database, &[Driver::SqlxMysql]).await;
}

#[tokio::test]
async fn every_implementation_on_postgres_gives_the_same_answers() {
    let database = Database::postgres().await;
    for driver in ON_POSTGRES {
        check(&database, &[*driver]).await;
    }
    check(&database, &[Driver::Sql, Driver::TokioPostgres]).await;
    check(&database, &[Driver::TokioPostgres, Driver::Sql]).await;
}

#[tokio::test]
async fn every_implementation_on_sqlite_gives_the_same_answers() {
    let database = Database::sqlite();
    for driver in ON_SQLITE {
        check(&database, &[*driver]).await;
    }
}

async fn check(database: &Database, drivers: &[Driver]) {
    let mut consumers = Vec::new();
    for &driver in drivers {
        consumers.push(Consumer::connect(database, driver).await);
    }
    let mut config = Config::new("", Policy::Dedupe);
    let mut letters = 0;
    for (line, number) in include_str!("inbox_vectors.txt").lines().zip(1..) {
        let place = format!("{drivers:?}, line {number}: {line}");
        let (step, expected) = line.split_once(" ->").unwrap_or((line, ""));
        let (word, rest) = step.split_once(' ').unwrap_or((step, ""));
        let mine = format!("consumer = '{}'", config.name);
        let json;
        let call = match word {
            "raw" => Call::Accept(rest),
            "ready" => Call::Ready,
            "prune" => {
                // Only what is older than the horizon goes, and stamps count milliseconds.
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                Call::PruneAll
            }
            "reject" => {
                json = message(rest, "");
                Call::Reject(&json)
            }
            _ if word.contains(':') => {
                json = message(word, rest);
                Call::Accept(&json)
            }
            _ => {
                match word {
                    "" | "#" => {}
                    "=" => (config, letters) = (case(format!("{drivers:?}{number}"), rest), 0),
                    "cap" => config.cap = rest.parse().unwrap(),
                    "knows" => config.knows = rest.parse().ok(),
                    "first-seen" => config.first_seen = true,
                    "retry" => {
                        let retry = "UPDATE commitpost.inbox_parked SET state = 'ready'";
                        database
                            .texts(&format!("{retry} WHERE state = 'dead' AND {mine}"))
                            .await;
                    }
                    _ => panic!("{place}"),
                }
                continue;
            }
        };
        let consumer = &mut consumers[number % drivers.len()];
        let events = consumer.run(&config, call, true).await;
        let events = events.unwrap_or_else(|error| panic!("{place}: {error:?}"));
        let ids: Vec<_> = events
            .iter()
            .map(|event| event.id.replace(' ', "␠"))
            .collect();
        let (expected, cause) = expected.split_once("! ").unwrap_or((expected, ""));
        assert_eq!(ids.join(" "), expected.trim(), "{place}");

        let dead = "SELECT error FROM commitpost.inbox_parked WHERE state = 'dead'";
        let causes = database
            .texts(&format!("{dead} AND {mine} ORDER BY id"))
            .await;
        if !cause.is_empty() {
            assert_eq!(causes.len(), letters + 1, "{place}: {causes:?}");
            assert!(causes[letters].contains(cause), "{place}: {causes:?}");
        } else {
            assert!(causes.len() <= letters, "{place}: {causes:?}");
        }
        letters = causes.len();
    }
}

fn case(name: String, heading: &str) -> Config {
    let policies = [Policy::Dedupe, Policy::Ordered, Policy::Latest];
    let named = |policy: &Policy| heading.starts_with(&policy.to_string());
    Config::new(name, policies.into_iter().find(named).unwrap())
}

fn message(name: &str, overlay: &str) -> String {
    let (key, version) = name.split_once(':').unwrap();
    let mut message = event(key, version.parse().unwrap());
    if !overlay.is_empty() {
        let mut random = fastrand::Rng::with_seed(1);
        let long: String = (0..9000).map(|_| random.alphanumeric()).collect();
        let overlay: Map<String, Value> =
            serde_json::from_str(&overlay.replace("LONG", &long)).unwrap();
        message.as_object_mut().unwrap().extend(overlay);
    }
    message.to_string()
}
