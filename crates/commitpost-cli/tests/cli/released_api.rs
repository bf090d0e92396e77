//! Every public item of the first release of `commitpost` and `commitpost-relay`, used as an
//! application may use it. If this stops compiling, an application's code does too.
//!
//! `scripts/check-api` compiles it against that release, so it uses nothing newer and nothing of the
//! other tests. Only the compiler checks it, so nothing here is called.

#![allow(dead_code)]

use std::{
    error::Error as StdError,
    fmt::{Debug, Display},
    future::pending,
    hash::Hash,
    num::ParseIntError,
    panic::{RefUnwindSafe, UnwindSafe},
    path::Path,
    pin::Pin,
    str::FromStr,
    time::Duration,
};

use commitpost::{
    Error, Event, Transaction, Uuid, Version, blocking,
    inbox::{self, Inbox, Policy, Start},
    outbox::{self, NewEvent},
    testing,
};
use commitpost_relay::{self as relay, Handling, Relay, Unavailable, Value};
use commitpost_testkit::tokio_postgres;
use serde::{Serialize, de::DeserializeOwned};

type BoxError = Box<dyn StdError + Send + Sync>;
type Events = Result<Vec<Event>, Error>;

macro_rules! implements {
    ($($type:ty),+ => $($bounds:tt)+) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

implements!(Error, Inbox, Relay => Send + Sync + Unpin + 'static);
implements!(
    Event, NewEvent, Policy, Start, Unavailable, Value, Version, relay::Error
    => Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static
);
implements!(Error, Unavailable, relay::Error => StdError);
implements!(Inbox, NewEvent => Clone + Debug);
implements!(Event, Start, Value, Version => Clone + Default + Eq);
implements!(Policy, Start, Version => Copy + Eq);
implements!(Policy, Version => Display);
implements!(Event, Version => Serialize + DeserializeOwned);
implements!(
    Version => Ord + Hash + Into<String> + FromStr<Err = ParseIntError>
        + TryFrom<String, Error = ParseIntError>
);
implements!(
    bool, u8, u32, i32, i64, String, &String, &str, Vec<u8>, &[u8], Option<i64> => Into<Value>
);
implements!(
    tokio_postgres::Transaction<'static>, relay::Transaction<'static>
    => Transaction + Send + Unpin
);

/// A future that can be spawned.
fn gives<T>(_: impl Future<Output = T> + Send) {}

fn event_fields(event: relay::Event) {
    let _: Option<&str> = event.extension("traceparent");
    let _: [String; 3] = [event.id, event.source, event.event_type];
    let _: [Option<String>; 3] = [event.aggregate_type, event.subject, event.content_type];
    let _: [Option<Version>; 3] = [event.version, event.previous, Some(Version(0_u128))];
    let _: (Option<jiff::Timestamp>, Option<u32>) = (event.time, event.schema_version);
    let _: (bool, Vec<u8>) = (event.tombstone, event.data);
    let _: Vec<(String, String)> = event.extensions;
    let _: [Event; 3] = [
        Event::new("id", String::new(), "type"),
        inbox::from_json(b"{}"),
        inbox::from_headers([("ce-id", "1")], b"{}"),
    ];
}

/// `Value` can be matched without a wildcard, so it can gain no variant.
fn enums(value: Value, cause: fn() -> BoxError) {
    let _: (usize, bool) = (value.len(), value.is_empty());
    match value {
        Value::Null => {}
        Value::Int(number) => drop(Vec::<i64>::from([number])),
        Value::Text(text) => drop::<String>(text),
        Value::Bytes(bytes) => drop::<Vec<u8>>(bytes),
    }
    let _ = [Policy::Dedupe, Policy::Ordered, Policy::Latest];
    let _ = [Start::Beginning, Start::FirstSeen];
    let _ = [
        Error::VersionConflict,
        Error::Contention(cause()),
        Error::Invalid(String::new()),
        Error::NotInstalled(cause()),
        Error::Database(cause()),
    ];
    let Unavailable(_) = Unavailable(String::new());
}

fn builders() -> Result<(NewEvent, Inbox), Error> {
    let event = NewEvent::new("order", String::new(), "Placed")
        .json("unsized")?
        .bytes("text/plain", b"bytes")
        .id(Uuid::nil())
        .version(1_i64)
        .schema_version(1_u32)
        .header("name", String::new())
        .tombstone();
    let inbox = Inbox::new("billing", Policy::Ordered)
        .start(Start::FirstSeen)
        .max_release(1_usize)
        .knows("Placed", 2_u32)
        .upcast("Placed", 1_u32, |_: &mut Event| Ok::<(), BoxError>(()));
    let _: &str = inbox.consumer();
    Ok((event, inbox))
}

fn in_a_transaction(tx: &mut tokio_postgres::Transaction, inbox: &Inbox, new: NewEvent) {
    let event = &Event::default();
    gives::<Result<(), Error>>(outbox::enqueue(tx, new.clone()));
    gives::<Result<(), Error>>(outbox::enqueue_all(tx, [new]));
    gives::<Events>(inbox.accept(tx, event));
    gives::<Events>(inbox.ready(tx));
    gives::<Result<(), Error>>(inbox.reject(tx, event, "cause"));
    gives::<Result<u64, Error>>(inbox.prune(tx, Duration::ZERO));
    gives::<Events>(testing::enqueued(tx));
    gives::<Event>(testing::assert_enqueued(tx, "1", "Placed"));
    let _: [fn() -> String; 3] = [
        testing::mysql_schema,
        testing::postgres_schema,
        testing::sqlite_schema,
    ];
}

fn in_a_blocking_transaction(tx: &rusqlite::Transaction, inbox: &Inbox, new: NewEvent) {
    let event = &Event::default();
    let _: Result<(), Error> = blocking::enqueue(tx, new.clone());
    let _: Result<(), Error> = blocking::enqueue_all(tx, [new]);
    let _: Events = blocking::accept(inbox, tx, event);
    let _: Events = blocking::ready(inbox, tx);
    let _: Result<(), Error> = blocking::reject(inbox, tx, event, "cause");
    let _: Result<u64, Error> = blocking::prune(inbox, tx, Duration::ZERO);
    let _: Events = blocking::enqueued(tx);
    let _: Event = blocking::assert_enqueued(tx, "1", "Placed");
}

fn handler<'a>(mut tx: relay::Transaction<'a>, _: &'a Event) -> Handling<'a> {
    gives::<Result<u64, Error>>(tx.execute("", &[Value::Null]));
    gives::<Result<Vec<Vec<Value>>, Error>>(tx.query("", &[]));
    Box::pin(pending()) as Pin<Box<dyn Future<Output = Result<(), BoxError>> + Send + 'a>>
}

fn embedding() -> Result<(), relay::Error> {
    let relay: Relay = Relay::from_file(Path::new(""))?.handler("name", handler)?;
    gives::<Result<(), relay::Error>>(relay.run(pending()));
    gives::<Result<(), relay::Error>>(Relay::from_toml("")?.drain(pending()));
    Ok(())
}
