//! Does the I/O that the engine asks for, all on one task.

use std::time::Duration;

use commitpost_core::{
    Fault, Key, Outcome, Read, Reader,
    engine::{Answer, Batch, Engine, Exchange},
};
use commitpost_sql::state::parking::Parking;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Fuse, FusedFuture},
    stream::FuturesUnordered,
};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{End, Run};

const REQUEST_INTERVAL: Duration = Duration::from_millis(500);

/// How long an ending term goes on sending from its buffer, and how long it waits for answers. A
/// change of owner is hurried, since other keys wait for it.
const ON_SHUTDOWN: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
const ON_HANDOVER: (Duration, Duration) = (Duration::from_millis(200), Duration::from_millis(600));

type Answered = (Batch, Vec<Outcome>);

/// At most one call of a kind.
type Call<'a, T> = Fuse<BoxFuture<'a, Result<T, Fault>>>;

pub(super) struct Pump<'a> {
    run: &'a Run,
    engine: Engine,
    reader: &'a dyn Reader,
    parking: &'a Parking,
    epoch: Instant,
    reading: Call<'a, Read>,
    settling: Call<'a, ()>,
    exchanging: Call<'a, Answer>,
    /// None if a letter that is being retried has been discarded.
    asking: Call<'a, Option<Vec<(usize, Key)>>>,
    sending: FuturesUnordered<BoxFuture<'a, Answered>>,
    drained: bool,
    shutdown: Option<ShutdownDeadlines>,
    /// Stops the pipeline, once what was delivered before it is settled.
    deferred: Option<Fault>,
}

#[derive(Clone, Copy)]
struct ShutdownDeadlines {
    send_until: Instant,
    wait_until: Instant,
}

impl<'a> Pump<'a> {
    pub fn new(run: &'a Run, engine: Engine, reader: &'a dyn Reader, parking: &'a Parking) -> Self {
        Self {
            run,
            engine,
            reader,
            parking,
            epoch: Instant::now(),
            reading: Fuse::terminated(),
            settling: Fuse::terminated(),
            exchanging: Fuse::terminated(),
            asking: Fuse::terminated(),
            sending: FuturesUnordered::new(),
            drained: false,
            shutdown: None,
            deferred: None,
        }
    }

    pub async fn run(mut self, ending: &CancellationToken) -> Result<(End, Option<Fault>), Fault> {
        let mut ended = std::pin::pin!(ending.cancelled());
        loop {
            let now = self.epoch.elapsed();
            self.start_calls(now);
            let busy = !(self.sending.is_empty()
                && self.settling.is_terminated()
                && self.exchanging.is_terminated());
            if !busy && self.shutdown.is_some() {
                return Ok((End::Interrupted, self.deferred.take()));
            }
            if !busy && self.drained && self.engine.is_idle() && self.parking.is_at_rest().await? {
                return Ok((End::Drained, None));
            }
            let wake = match self.shutdown {
                Some(shutdown) => Some(shutdown.wait_until),
                None => self.engine.next_wake(now).map(|wake| self.epoch + wake),
            };
            tokio::select! {
                Some(answered) = self.sending.next() => self.take_answers(answered),
                read = &mut self.reading => self.take_records(read)?,
                settled = &mut self.settling => {
                    settled?;
                    self.run.pipeline.metrics.settled();
                }
                answer = &mut self.exchanging => self.engine.exchanged(answer?),
                requests = &mut self.asking => match requests? {
                    Some(keys) => keys.into_iter().for_each(|(sink, key)| self.engine.release(sink, key)),
                    None => self.wind_down((Duration::ZERO, ON_SHUTDOWN.1)),
                },
                () = &mut ended, if self.shutdown.is_none() => {
                    self.wind_down(if self.run.stop.is_cancelled() { ON_SHUTDOWN } else { ON_HANDOVER });
                }
                () = sleep_until(wake.unwrap_or(self.epoch)), if wake.is_some() => {
                    if self.shutdown.is_some() {
                        return Ok((End::Interrupted, self.deferred.take()));
                    }
                }
            }
        }
    }

    fn start_calls(&mut self, now: Duration) {
        let (reader, parking, pipeline) = (self.reader, self.parking, &*self.run.pipeline);
        if self
            .shutdown
            .is_none_or(|shutdown| self.epoch + now < shutdown.send_until)
        {
            while let Some(batch) = self.engine.next_batch(now) {
                let (route, span) = (
                    &pipeline.routes[batch.sink],
                    self.run.watch.span(batch.sink),
                );
                let send = async move {
                    let outcomes = route.send(&batch.events).await;
                    (batch, outcomes)
                };
                self.sending.push(send.instrument(span).boxed());
            }
        }
        if self.exchanging.is_terminated()
            && let Some(exchange) = self.engine.next_exchange()
        {
            self.log_letters(&exchange);
            self.exchanging = parking.exchange(exchange).boxed().fuse();
        }
        if self.settling.is_terminated() {
            let positions = self.engine.take_settled();
            if !positions.is_empty() {
                self.settling = reader.settle(positions).fuse();
            }
        }
        if self.shutdown.is_none() {
            if self.reading.is_terminated()
                && !self.drained
                && let Some(room) = self.engine.room()
            {
                self.reading = reader.read(room).fuse();
            }
            if self.asking.is_terminated() {
                let ask = async {
                    sleep(REQUEST_INTERVAL).await;
                    match parking.is_retrying_a_discard().await? {
                        true => Ok(None),
                        false => parking.requests().await.map(Some),
                    }
                };
                self.asking = ask.boxed().fuse();
            }
        }
        self.run.watch.look_at(&self.engine);
    }

    fn take_records(&mut self, read: Result<Read, Fault>) -> Result<(), Fault> {
        let routes = &self.run.pipeline.routes;
        match read {
            Ok(Read::Records(records)) => {
                for record in records {
                    self.engine
                        .accept(record, |sink, event| routes[sink].wants(event));
                }
            }
            Ok(Read::Drained) => self.drained = true,
            Err(fault @ Fault::Fatal(_)) => {
                self.deferred = Some(fault);
                self.wind_down(ON_SHUTDOWN);
            }
            Err(outage) => return Err(outage),
        }
        Ok(())
    }

    fn take_answers(&mut self, (batch, outcomes): Answered) {
        self.run.watch.record(batch.sink, &outcomes);
        self.run.pipeline.metrics.record(&batch, &outcomes);
        if let Err(fault) = self
            .engine
            .answered(batch.id, &outcomes, self.epoch.elapsed())
        {
            let sink = &self.run.pipeline.routes[batch.sink].name;
            self.deferred
                .get_or_insert(fault.about(format!("sink {sink:?}")));
            self.wind_down((Duration::ZERO, ON_SHUTDOWN.1));
        }
    }

    fn wind_down(&mut self, (send, wait): (Duration, Duration)) {
        let now = Instant::now();
        (self.reading, self.asking) = (Fuse::terminated(), Fuse::terminated());
        self.shutdown = Some(ShutdownDeadlines {
            send_until: now + send,
            wait_until: now + wait,
        });
    }

    fn log_letters(&self, exchange: &Exchange) {
        for park in &exchange.parks {
            let Some(letter) = &park.letter else { continue };
            tracing::warn!(
                parent: &self.run.watch.span(park.sink),
                "event {:?} is a dead letter{}: {}. See `commitpost dead list`",
                park.event.id,
                if letter.holds && park.event.subject.is_some() {
                    " and its key is held"
                } else {
                    ""
                },
                letter.error
            );
        }
        for (row, letter) in &exchange.failed {
            tracing::warn!("parked event {} is a dead letter: {}", row.0, letter.error);
        }
    }
}
