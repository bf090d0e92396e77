//! The `stdout:` sink. An event is delivered once the operating system has taken its line.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use commitpost_core::{
    Context, Encoded, Endpoint, Fault, Finding, Format, Limits, Outcome, Settings, Sink,
};
use commitpost_formats::Encoder;

const CLOSED: &str = "standard output was closed. What was not written stays pending";

/// Whether standard output was closed. All pipelines of the process share it.
static BROKEN: AtomicBool = AtomicBool::new(false);
static MID_LINE: AtomicBool = AtomicBool::new(false);

pub fn stdout(_: &Endpoint, settings: &mut Settings, _: &Context) -> Result<Arc<dyn Sink>, Fault> {
    Ok(Arc::new(Stdout(super::encoder(settings)?)))
}

struct Stdout(Encoder);

#[async_trait]
impl Sink for Stdout {
    fn limits(&self) -> Limits {
        // With no sync to share, a batch that stays in the cache is quicker than a large one.
        Limits {
            batch: 1024,
            ..super::LIMITS
        }
    }

    fn format(&self) -> Option<&dyn Format> {
        Some(&self.0)
    }

    async fn write(&self, batch: Vec<Encoded<'_>>) -> Vec<Outcome> {
        super::send_lines(&self.0, batch, |lines| {
            write(lines).map_err(|error| match error.kind() {
                io::ErrorKind::BrokenPipe => {
                    BROKEN.store(true, Relaxed);
                    Fault::outage(CLOSED)
                }
                _ => Fault::outage(format!("cannot write to standard output: {error}")),
            })
        })
        .await
    }

    /// Stops the pipeline once the pipe is closed, since a closed pipe never opens again.
    async fn tend(&self) -> Result<(), Fault> {
        match BROKEN.load(Relaxed) {
            true => Err(Fault::fatal(CLOSED)),
            false => Ok(()),
        }
    }

    async fn inspect(&self) -> Vec<Finding> {
        vec![Finding::ok(
            "standard output: an event counts as delivered once it is written, before it is read",
        )]
    }
}

fn write(lines: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if MID_LINE.load(Relaxed) {
        write_all(&mut out, b"\n")?;
    }
    write_all(&mut out, lines)?;
    out.flush()
}

/// Notes where a failed write stopped, so that the next line is not joined to its remains.
fn write_all(out: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match out.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => {
                MID_LINE.store(bytes[written - 1] != b'\n', Relaxed);
                bytes = &bytes[written..];
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // The parent process may have made the pipe non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
