//! The file sink. It opens its path for each batch, so a file may be moved away between two.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use commitpost_core::{
    Context, Encoded, Endpoint, Event, Expiry, Fault, Finding, Format, Journal, Limits, Outcome,
    Report, Settings, Sink, Visitor,
};
use commitpost_formats::Encoder;
use jiff::Timestamp;

use super::append::{append, folder};
use crate::link::locked;

pub fn sink(url: &Endpoint, settings: &mut Settings, _: &Context) -> Result<Arc<dyn Sink>, Fault> {
    Ok(Arc::new(FileSink {
        path: url.path()?,
        encoder: super::encoder(settings)?,
        inode: Arc::default(),
    }))
}

struct FileSink {
    path: PathBuf,
    encoder: Encoder,
    inode: Arc<Mutex<Option<u64>>>,
}

#[async_trait]
impl Sink for FileSink {
    fn limits(&self) -> Limits {
        super::LIMITS
    }

    fn format(&self) -> Option<&dyn Format> {
        Some(&self.encoder)
    }

    async fn write(&self, batch: Vec<Encoded<'_>>) -> Vec<Outcome> {
        let (path, inode) = (self.path.clone(), self.inode.clone());
        super::send_lines(&self.encoder, batch, move |lines| {
            append(&path, lines, &mut locked(&inode)).map_err(|error| unwritable(&path, &error))
        })
        .await
    }

    /// Makes the file before the first event, for a reader that waits for it.
    async fn tend(&self) -> Result<(), Fault> {
        if self.inode.try_lock().is_ok_and(|inode| inode.is_none()) {
            self.write(Vec::new()).await;
        }
        Ok(())
    }

    fn journal(&self) -> Option<&dyn Journal> {
        Some(self)
    }

    async fn inspect(&self) -> Vec<Finding> {
        let path = &self.path;
        let usable = match path.metadata() {
            Ok(found) if found.is_file() => File::options().append(true).open(path).map(drop),
            Ok(_) => Err(io::Error::other("it is not a regular file")),
            Err(_) => folder(path).read_dir().map(drop),
        };
        vec![match usable {
            Ok(()) => Finding::ok(format!("{} is fsynced after each batch", path.display())),
            Err(error) => Finding::fail(unwritable(path, &error)),
        }]
    }

    async fn report(&self) -> Result<Report, Fault> {
        let mut report = Report::default();
        report.fact("size_bytes", self.path.metadata().map_or(0, |m| m.len()));
        Ok(report)
    }
}

#[async_trait]
impl Journal for FileSink {
    fn topic(&self, _: Option<&Event>) -> Option<String> {
        Some(String::new())
    }

    async fn read(
        &self,
        _: &str,
        _: Option<Timestamp>,
        visit: Visitor<'_>,
    ) -> Result<Option<Expiry>, Fault> {
        super::journal::read(&self.path, self.encoder.decoder(), visit)
            .await
            .map(|()| None)
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Fault {
    let fix = match error.kind() {
        io::ErrorKind::NotFound => format!(". Create the folder {}", folder(path).display()),
        io::ErrorKind::PermissionDenied => ". Let this user read and write it".to_owned(),
        _ => String::new(),
    };
    Fault::outage(format!("cannot append to {}: {error}{fix}", path.display()))
}
