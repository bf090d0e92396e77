//! Sends requests on one connection without waiting for their answers.

use std::pin::Pin;

use futures_util::{
    FutureExt,
    future::{MaybeDone, maybe_done},
};

/// The connection reads no further than a long answer that nobody takes, so take them in order.
pub(crate) struct Sent<F: Future>(Pin<Box<MaybeDone<F>>>);

/// The driver sends a request when it is first polled. The order of effects rests on this loop.
pub(crate) fn send_in_order<F: Future>(requests: Vec<F>) -> Vec<Sent<F>> {
    let mut sent = Vec::with_capacity(requests.len());
    for request in requests {
        let mut request = Box::pin(maybe_done(request));
        request.as_mut().now_or_never();
        sent.push(Sent(request));
    }
    sent
}

impl<F: Future> Sent<F> {
    pub(crate) async fn answer(mut self) -> F::Output {
        self.0.as_mut().await;
        self.0.as_mut().take_output().expect("it was awaited")
    }
}
