//! The JetStream source: one durable consumer a stream, named after the pipeline.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use commitpost_core::{
    Context, Endpoint, Fault, Finding, Position, Read, Reader, Report, Room, Settings, Sharing,
    Source, Term,
};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    FILTER,
    api::{Consumer, no_stream},
    connection::{Connection, Server},
    lane::{Lane, Ledger, POSITIONS, Place, Route},
};
use crate::{
    feed::{self, Feed},
    link::locked,
};

pub fn source(
    url: &Endpoint,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    if context
        .pipeline
        .contains(|c: char| c.is_whitespace() || ".*>/\\".contains(c))
    {
        return Err(Fault::fatal(
            "the pipeline's name is its NATS consumer's name, which cannot have spaces or \
             . * > / \\ in it. Rename the pipeline",
        ));
    }
    Ok(Arc::new(NatsSource {
        server: Server::new(url, settings)?,
        topics: feed::topics(settings, FILTER)?,
        create: settings.flag("create")?.unwrap_or(false),
        context: context.clone(),
        drain_ends: Mutex::default(),
    }))
}

struct NatsSource {
    server: Server,
    topics: Vec<String>,
    create: bool,
    context: Context,
    /// Each stream's last message when a drain first looked, kept from term to term.
    drain_ends: Mutex<BTreeMap<String, u64>>,
}

impl NatsSource {
    /// The streams to read, and the topics that have none.
    async fn routes(&self, connection: &Connection) -> Result<(Vec<Route>, Vec<&str>), Fault> {
        let (mut streams, mut homeless) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for topic in &self.topics {
            let names = connection.streams_of(topic).await?;
            homeless.extend(names.is_empty().then_some(topic.as_str()));
            for name in names {
                streams.entry(name).or_default().push(topic.clone());
            }
        }
        let routes = streams.into_iter().map(|(stream, topics)| Route {
            stream,
            topics,
            pipeline: self.context.pipeline.clone(),
        });
        Ok((routes.collect(), homeless))
    }

    async fn drain_end(&self, connection: &Connection, route: &Route) -> Result<u64, Fault> {
        let last = connection.stream(&route.stream).await?.state.last_seq;
        Ok(*locked(&self.drain_ends)
            .entry(route.stream.clone())
            .or_insert(last))
    }

    async fn place(&self, route: &Route) -> Result<Option<Place>, Fault> {
        feed::load(&*self.context.store, &route.position()).await
    }
}

/// The pipeline's consumer on a stream, which is made if it is missing.
async fn consumer(connection: &Connection, route: &Route) -> Result<Consumer, Fault> {
    let Route {
        stream, pipeline, ..
    } = route;
    let info = connection.stream(stream).await?;
    if info.config.retention == "workqueue" && route.topics.len() > 1 {
        return Err(Fault::fatal(format!(
            "the work queue {stream} can be read for one of `topics` only. Use one topic with a \
             wildcard, or a pipeline for each"
        )));
    }
    let filter = Some(route.filter())
        .filter(|filter| *filter != ">")
        .unwrap_or_default();
    let Some(found) = connection.consumer(stream, pipeline).await? else {
        let request = json!({"stream_name": stream, "config": {
            "durable_name": pipeline,
            "filter_subject": filter,
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": 300_000_000_000_u64,
            "max_deliver": -1,
            "max_ack_pending": 65_536,
        }});
        let verb = format!("CONSUMER.DURABLE.CREATE.{stream}.{pipeline}");
        let made = connection.call(&verb, request).await?;
        return made.ok_or_else(|| Fault::outage(format!("the stream {stream} was deleted")));
    };
    let config = &found.config;
    let sees_all = config.filter_subject.is_empty() && info.config.retention != "workqueue";
    let flaw = if !config.deliver_subject.is_empty() || config.headers_only {
        "is not a pull consumer of whole messages"
    } else if config.ack_policy != "explicit" {
        "does not use explicit acknowledgements"
    } else if !config.filter_subjects.is_empty() || !(sees_all || config.filter_subject == filter) {
        "was made for other subjects than `topics`"
    } else {
        return Ok(found);
    };
    Err(Fault::fatal(format!(
        "the consumer {pipeline} of the stream {stream} {flaw}. Rename the pipeline, or run \
         `commitpost drop {pipeline}` to read the stream again from its start"
    )))
}

#[async_trait]
impl Source for NatsSource {
    fn sharing(&self) -> Sharing {
        Sharing::Single
    }

    async fn open(&self, term: Term) -> Result<Box<dyn Reader>, Fault> {
        let connection = self.server.connect().await?;
        let (mut routes, homeless) = self.routes(&connection).await?;
        for topic in &homeless {
            if !self.create {
                return Err(Fault::Outage(no_stream(topic)));
            }
            connection.create_stream(topic).await?;
            routes = self.routes(&connection).await?.0;
        }
        let (mut lanes, mut ledgers) = (Vec::new(), Vec::new());
        for (route, number) in routes.iter().zip(0..) {
            let end = match term.drain {
                true => Some(self.drain_end(&connection, route).await?),
                false => None,
            };
            let (consumer, store) = (consumer(&connection, route).await?, term.store.clone());
            let lane =
                Lane::open(&connection, route.clone(), &consumer, store, number, end).await?;
            ledgers.push(lane.ledger.clone());
            let batches = stream::try_unfold(lane, |mut lane| async {
                Ok(lane.next().await?.map(|records| (records, lane)))
            });
            lanes.push(batches.boxed());
        }
        Ok(Box::new(NatsReader {
            feed: Feed::new(stream::select_all(lanes)),
            topics: self.topics.clone(),
            routes,
            connection,
            ledgers,
        }))
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        let connection = self.server.connect().await?;
        let (routes, homeless) = self.routes(&connection).await?;
        let mut drained = homeless.is_empty();
        for route in &routes {
            let end = self.drain_end(&connection, route).await?;
            drained &= self.place(route).await?.unwrap_or_default().sequence >= end;
        }
        Ok(drained)
    }

    async fn inspect(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let look = async {
            let connection = self.server.connect().await?;
            for topic in &self.topics {
                let found = connection.durability(topic, self.create).await?;
                let new: Vec<_> = found
                    .into_iter()
                    .filter(|f| !findings.contains(f))
                    .collect();
                findings.extend(new);
            }
            for route in self.routes(&connection).await?.0 {
                if let Ok(Some(place)) = self.place(&route).await {
                    route.verify(&connection, place).await?;
                }
            }
            Ok(())
        };
        let looked: Result<(), Fault> = look.await;
        findings.extend(looked.err().map(Finding::fail));
        findings
    }

    async fn report(&self) -> Result<Report, Fault> {
        let connection = self.server.connect().await?;
        let (routes, homeless) = self.routes(&connection).await?;
        let (mut report, mut backlog, mut times) = (Report::default(), 0, Vec::new());
        let homeless = homeless.into_iter().filter(|_| !self.create);
        report.problems.extend(homeless.map(no_stream));
        for route in &routes {
            let place = self.place(route).await?;
            if let Some(place) = place {
                let problem = route.verify(&connection, place).await.err();
                report
                    .problems
                    .extend(problem.map(|fault| fault.to_string()));
            }
            let waiting = match connection.consumer(&route.stream, &route.pipeline).await? {
                Some(consumer) => consumer.num_pending + consumer.num_ack_pending,
                None => connection.stream(&route.stream).await?.state.messages,
            };
            if waiting > 0 {
                let next = place.unwrap_or_default().sequence + 1;
                let oldest = connection
                    .next_stored(&route.stream, route.filter(), next)
                    .await?;
                backlog += if oldest.is_some() { waiting } else { 0 };
                times.extend(oldest.map(|message| message.time));
            }
        }
        report.fact("backlog", backlog);
        if let Some(oldest) = times.into_iter().min() {
            let age = Timestamp::now().duration_since(oldest).as_secs_f64();
            report.fact("oldest_pending_seconds", age.max(0.0));
        }
        Ok(report)
    }

    async fn remove(&self) -> Result<Vec<String>, Fault> {
        let connection = self.server.connect().await?;
        let mut removed = Vec::new();
        for Route {
            stream, pipeline, ..
        } in self.routes(&connection).await?.0
        {
            let verb = format!("CONSUMER.DELETE.{stream}.{pipeline}");
            if connection
                .call::<Value>(&verb, Value::Null)
                .await?
                .is_some()
            {
                removed.push(format!("the consumer {pipeline} of the stream {stream}"));
            }
        }
        feed::forget(&*self.context.store, POSITIONS).await?;
        Ok(removed)
    }
}

struct NatsReader {
    feed: Feed,
    topics: Vec<String>,
    routes: Vec<Route>,
    connection: Connection,
    ledgers: Vec<Arc<Ledger>>,
}

impl NatsReader {
    /// Returns when a wildcard has come to match a stream that this term does not read.
    async fn new_stream(&self) -> Result<(), Fault> {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            for topic in self
                .topics
                .iter()
                .filter(|topic| topic.contains(['*', '>']))
            {
                let names = self.connection.streams_of(topic).await?;
                let known = |name: &String| self.routes.iter().any(|route| route.stream == *name);
                if !names.iter().all(known) {
                    return Ok(());
                }
            }
        }
    }
}

#[async_trait]
impl Reader for NatsReader {
    async fn read(&self, room: Room) -> Result<Read, Fault> {
        self.feed.read(room).await
    }

    async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        for (ledger, number) in self.ledgers.iter().zip(0..) {
            ledger
                .settle(feed::of_lane(&positions, number).collect())
                .await?;
        }
        Ok(())
    }

    async fn tend(&self) -> Result<(), Fault> {
        tokio::select! {
            fault = self.connection.failure() => Err(fault),
            changed = self.new_stream() => changed,
        }
    }
}
