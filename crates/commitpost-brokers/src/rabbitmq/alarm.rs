//! Notices RabbitMQ's disk and memory alarms.
//!
//! During an alarm RabbitMQ stops reading from a connection at its first message, and says so with
//! `connection.blocked`. It takes up what was sent when the alarm ends. So a blocked connection is
//! kept: a new one would be blocked too, and each would deliver its own copy in the end.

use std::{sync::Mutex, time::Duration};

use commitpost_core::Fault;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use lapin::{ConnectionStatus, Event};

use super::connection::Connection;
use crate::link::locked;

pub struct Alarm {
    status: ConnectionStatus,
    /// The connection's events, and the last reason that the server gave in them.
    news: Mutex<(BoxStream<'static, Event>, String)>,
}

impl Alarm {
    pub fn new(connection: &Connection) -> Self {
        let events = connection.0.events_listener().boxed();
        Self {
            status: connection.0.status().clone(),
            news: Mutex::new((events, "low on disk or memory".to_owned())),
        }
    }

    /// Why the connection is blocked, if it is.
    pub fn current(&self) -> Option<Fault> {
        let (events, reason) = &mut *locked(&self.news);
        while let Some(Some(event)) = events.next().now_or_never() {
            if let Event::ConnectionBlocked(text) = event {
                *reason = text;
            }
        }
        (self.status.blocked() && self.status.connected()).then(|| {
            Fault::outage(format!(
                "RabbitMQ has blocked publishing with an alarm: {reason}. Events wait until it \
                 ends. See `rabbitmq-diagnostics alarms`"
            ))
        })
    }

    /// Runs `work` until it ends or the connection is blocked. It does not start during an alarm.
    pub async fn unless_raised<T>(&self, work: impl Future<Output = T>) -> Result<T, Fault> {
        let raised = async {
            loop {
                match self.current() {
                    Some(fault) => break fault,
                    None => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        };
        tokio::select! {
            biased;
            fault = raised => Err(fault),
            done = work => Ok(done),
        }
    }
}
