//! A TCP proxy that misbehaves on request.

use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::{JoinHandle, JoinSet},
};

#[derive(Clone, Copy, Default)]
struct Faults {
    /// Connections opened under an earlier count are closed.
    cuts: u64,
    refuse: bool,
    hold_requests: bool,
    hold_replies: bool,
    /// How many more bytes of replies pass before a cut.
    reply_budget: Option<usize>,
}

/// Forwards a loopback port of its own to another loopback port.
pub struct Proxy {
    port: u16,
    faults: watch::Sender<Faults>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn new(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let faults = watch::Sender::new(Faults::default());
        let shared = faults.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let now = *shared.borrow();
                if !now.refuse {
                    connections.spawn(link(client, server_port, now.cuts, shared.clone()));
                }
            }
        });
        Self { port, faults, task }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Closes the open connections. New ones are accepted.
    pub fn cut(&self) {
        self.faults.send_modify(|faults| faults.cuts += 1);
    }

    /// Cuts once, when the server has sent `bytes` more, even in the middle of a message.
    pub fn cut_after(&self, bytes: usize) {
        let set = |faults: &mut Faults| faults.reply_budget = Some(bytes);
        self.faults.send_modify(set);
    }

    /// Cuts, and closes new connections at once until [`Proxy::heal`].
    pub fn refuse(&self) {
        self.faults.send_modify(|faults| faults.refuse = true);
        self.cut();
    }

    /// Passes nothing in either direction, not even a close.
    pub fn black_hole(&self) {
        self.faults.send_modify(|faults| {
            faults.hold_requests = true;
            faults.hold_replies = true;
        });
    }

    /// Lets requests through but no reply. To lose the replies for good, cut before healing.
    pub fn drop_replies(&self) {
        self.faults.send_modify(|faults| faults.hold_replies = true);
    }

    /// Forwards again, starting with what was held up, as TCP does when a route comes back.
    pub fn heal(&self) {
        self.faults.send_modify(|faults| {
            *faults = Faults {
                cuts: faults.cuts,
                ..Faults::default()
            };
        });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn link(
    mut client: TcpStream,
    server_port: u16,
    cuts: u64,
    faults: watch::Sender<Faults>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let mut changes = faults.subscribe();
    tokio::select! {
        biased;
        _ = changes.wait_for(|now| now.cuts != cuts) => Ok(()),
        end = pump(from_client, to_server, false, cuts, &faults) => end,
        end = pump(from_server, to_client, true, cuts, &faults) => end,
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    replies: bool,
    cuts: u64,
    faults: &watch::Sender<Faults>,
) -> io::Result<()> {
    let mut changes = faults.subscribe();
    let mut buffer = vec![0; 64 * 1024];
    let open = |now: &Faults| match replies {
        true => now.cuts == cuts && !now.hold_replies,
        false => now.cuts == cuts && !now.hold_requests,
    };
    loop {
        let read = from.read(&mut buffer).await;
        let budget = changes.wait_for(open).await.unwrap().reply_budget;
        let budget = budget.filter(|_| replies);
        let length = read?.min(budget.unwrap_or(usize::MAX));
        to.write_all(&buffer[..length]).await?;
        if let Some(budget) = budget {
            faults.send_modify(|faults| {
                faults.reply_budget = Some(budget - length).filter(|&left| left > 0);
                faults.cuts += u64::from(budget == length);
            });
        }
        if length == 0 {
            return Ok(());
        }
    }
}
