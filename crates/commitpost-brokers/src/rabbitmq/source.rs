//! The RabbitMQ source: the only consumer of its queues.
//!
//! While a former reader's connection lives, it holds the oldest unacknowledged messages, and a
//! new consumer would be sent the ones behind them. Quorum queues ignore a consumer's claim to be
//! exclusive, so a reader first declares an exclusive, empty queue as a lock. RabbitMQ removes it
//! with the connection, which a short heartbeat ends within seconds of a freeze. The reader then
//! waits until the queue has no consumer, by when the old messages are back at its head.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use commitpost_core::{
    Context, Endpoint, Fault, Finding, Position, Read, Reader, Report, Room, Settings, Sharing,
    Source, Store, Term,
};
use futures_util::stream;
use lapin::{options::QueueDeclareOptions, protocol::AMQPSoftError, types::FieldTable};
use tokio::{
    sync::{OnceCell, mpsc},
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{
    QUEUE,
    connection::{Connection, Server, ask_unless, no_queue},
    intake::Intake,
    spool,
};
use crate::{
    feed::{self, Feed},
    link::STEP,
    topic::Naming,
};

const LOCK: &str = ".commitpost-lock";
/// Nobody but the reader can see unacknowledged messages. So a drain on another relay stores a
/// question, which the reader removes when it next finds nothing left.
const QUESTION: &str = "rabbitmq.drain";

pub fn source(
    url: &Endpoint,
    settings: &mut Settings,
    context: &Context,
) -> Result<Arc<dyn Source>, Fault> {
    let naming = Naming {
        max_bytes: QUEUE.max_bytes - LOCK.len(),
        ..QUEUE
    };
    Ok(Arc::new(RabbitSource {
        server: Server::new(url, settings, 2)?,
        queues: feed::topics(settings, naming)?,
        create: settings.flag("create")?.unwrap_or(false),
        prefetch: settings.number("prefetch", 1, 2000)?.unwrap_or(512) as u16,
        context: context.clone(),
        asked: OnceCell::new(),
    }))
}

struct RabbitSource {
    server: Server,
    queues: Vec<String>,
    create: bool,
    prefetch: u16,
    context: Context,
    asked: OnceCell<()>,
}

/// Waits until this connection is the queue's only reader, and says how many messages it has.
async fn claim(connection: &Connection, queue: &str) -> Result<u32, Fault> {
    let started = Instant::now();
    while started.elapsed() < STEP {
        let found = connection.queue(queue).await?;
        let missing = || Fault::Outage(no_queue(queue));
        if found.ok_or_else(missing)?.consumer_count() == 0 {
            let channel = connection.channel().await?;
            let options = QueueDeclareOptions {
                exclusive: true,
                ..Default::default()
            };
            let mut arguments = FieldTable::default();
            arguments.insert(
                "x-queue-type".into(),
                lapin::types::AMQPValue::LongString("classic".into()),
            );
            let lock = channel.queue_declare(format!("{queue}{LOCK}").into(), options, arguments);
            if ask_unless(AMQPSoftError::RESOURCELOCKED, lock)
                .await?
                .is_some()
            {
                let found = connection.queue(queue).await?.ok_or_else(missing)?;
                if found.consumer_count() == 0 {
                    return Ok(found.message_count());
                }
            }
        }
        sleep(Duration::from_millis(100)).await;
    }
    Err(Fault::outage(format!(
        "the queue {queue} has another consumer, and two would reorder a key's events. Stop it, or \
         give this pipeline a queue of its own"
    )))
}

#[async_trait]
impl Source for RabbitSource {
    fn sharing(&self) -> Sharing {
        Sharing::Single
    }

    async fn open(&self, term: Term) -> Result<Box<dyn Reader>, Fault> {
        let connection = self.server.connect().await?;
        let mut lanes = Vec::new();
        for queue in &self.queues {
            if self.create {
                connection.ensure_queue(queue).await?;
            }
            let waiting = claim(&connection, queue).await?;
            lanes.push((queue.clone(), term.drain.then_some(waiting)));
        }
        let intake = Arc::new(Intake::new(connection, term.store.clone(), self.prefetch).await?);
        let (out, mut batches) = mpsc::unbounded_channel();
        let (mut taking, taker) = (JoinSet::new(), intake.clone());
        taking.spawn(async move {
            if let Err(fault) = taker.run(&lanes, &out).await {
                let _ = out.send(Err(fault));
            }
        });
        Ok(Box::new(RabbitReader {
            feed: Feed::new(stream::poll_fn(move |task| batches.poll_recv(task))),
            queues: self.queues.clone(),
            store: term.store,
            intake,
            _taking: taking,
        }))
    }

    async fn drained_elsewhere(&self) -> Result<bool, Fault> {
        let store = &self.context.store;
        let time = jiff::Timestamp::now().to_string();
        self.asked
            .get_or_try_init(|| store.put(QUESTION, &time))
            .await?;
        Ok(store.get(QUESTION).await?.is_none())
    }

    async fn inspect(&self) -> Vec<Finding> {
        let look = async {
            let (connection, mut findings) = (self.server.connect().await?, Vec::new());
            for queue in &self.queues {
                findings.push(connection.inspect_queue(queue, self.create).await?);
            }
            Ok(findings)
        };
        look.await
            .unwrap_or_else(|fault: Fault| vec![Finding::fail(fault)])
    }

    async fn report(&self) -> Result<Report, Fault> {
        let connection = self.server.connect().await?;
        let mut report = Report::default();
        let mut backlog = spool::count(&*self.context.store).await?;
        for name in &self.queues {
            match connection.queue(name).await? {
                Some(queue) => backlog += queue.message_count() as usize,
                None => report
                    .problems
                    .extend((!self.create).then(|| no_queue(name))),
            }
        }
        report.fact("backlog", backlog);
        Ok(report)
    }

    /// The queues are the user's, and stay.
    async fn remove(&self) -> Result<Vec<String>, Fault> {
        match spool::count(&*self.context.store).await? {
            0 => Ok(Vec::new()),
            count => Err(Fault::fatal(format!(
                "{count} events were taken from RabbitMQ and exist only in the state database. \
                 Deliver them first, with `commitpost run --drain`"
            ))),
        }
    }
}

struct RabbitReader {
    feed: Feed,
    queues: Vec<String>,
    store: Arc<dyn Store>,
    intake: Arc<Intake>,
    /// Dropping it ends the task.
    _taking: JoinSet<()>,
}

impl RabbitReader {
    async fn is_idle(&self) -> Result<bool, Fault> {
        let mut idle = true;
        for queue in &self.queues {
            idle &= self.intake.is_idle(queue).await?;
        }
        Ok(idle && spool::count(&*self.store).await? == 0)
    }
}

#[async_trait]
impl Reader for RabbitReader {
    async fn read(&self, room: Room) -> Result<Read, Fault> {
        self.feed.read(room).await
    }

    async fn settle(&self, positions: Vec<Position>) -> Result<(), Fault> {
        self.intake.settle(positions).await
    }

    async fn tend(&self) -> Result<(), Fault> {
        // A question is answered at the second idle look, when no delivery can be on its way.
        let mut idle_since = None;
        while self.intake.is_open() {
            let question = self.store.get(QUESTION).await?;
            if question.is_some() && self.is_idle().await? {
                if idle_since == question {
                    self.store.swap(QUESTION, question.as_deref(), None).await?;
                }
                idle_since = question;
            }
            sleep(Duration::from_secs(1)).await;
        }
        Err(Fault::outage("the connection to RabbitMQ was lost"))
    }

    async fn close(&self) -> Result<(), Fault> {
        self.intake.close().await
    }
}
