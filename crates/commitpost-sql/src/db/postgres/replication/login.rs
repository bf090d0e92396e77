//! Logs in to a walsender, which tokio-postgres cannot do.

use bytes::BytesMut;
use commitpost::sql::{Error, ErrorKind};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
    },
    message::frontend,
};
use tokio::io::WriteHalf;
use tokio_postgres::{Config, config::ChannelBinding};

use super::frames::{Frames, send, unexpected};
use crate::db::{
    net::Wire,
    postgres::target::{Greeted, no_password},
};

// The kinds of authentication request.
const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

pub(super) type Halves = (Frames, WriteHalf<Wire>);

pub(super) async fn log_in(mut wire: Wire, login: Config) -> Result<Greeted<Halves>, Error> {
    let wanted = login.get_channel_binding() != ChannelBinding::Disable;
    let binding = wire.binding.take().filter(|_| wanted);
    let (read, write) = tokio::io::split(wire);
    let mut halves = (Frames::new(read), write);

    let parameters = [
        ("replication", Some("database")),
        ("client_encoding", Some("UTF8")),
        ("user", login.get_user()),
        ("database", login.get_dbname()),
        ("options", login.get_options()),
        ("application_name", login.get_application_name()),
    ];
    let given = parameters.into_iter();
    let given = given.filter_map(|(name, value)| Some((name, value?)));
    say(&mut halves, |out| frontend::startup_message(given, out)).await?;
    authenticate(&mut halves, &login, binding).await?;

    let mut standby = false;
    loop {
        match halves.0.answer().await? {
            (b'S', setting) => standby |= setting == b"in_hot_standby\0on\0",
            (b'K', _) => {}
            (b'Z', _) => break,
            (tag, _) => return Err(unexpected(tag, "after the login")),
        }
    }
    Ok(Greeted {
        connection: halves,
        standby,
    })
}

async fn authenticate(
    halves: &mut Halves,
    login: &Config,
    binding: Option<Vec<u8>>,
) -> Result<(), Error> {
    let password = || login.get_password().ok_or_else(no_password);
    let (kind, data) = request(halves).await?;
    let mut mechanisms = data.split(|&byte| byte == 0);
    let can_bind = kind == SASL && mechanisms.any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
    if login.get_channel_binding() == ChannelBinding::Require && !(can_bind && binding.is_some()) {
        return Err(refused("the server does not use channel binding"));
    }
    match (kind, <[u8; 4]>::try_from(data.as_slice())) {
        (OK, _) => return Ok(()),
        (CLEARTEXT, _) => {
            let password = password()?;
            say(halves, |out| frontend::password_message(password, out)).await?;
        }
        (MD5, Ok(salt)) => {
            let user = login.get_user().unwrap_or_default();
            let hash = md5_hash(user.as_bytes(), password()?, salt);
            say(halves, |out| frontend::password_message(hash.as_ref(), out)).await?;
        }
        (SASL, _) => {
            let (mechanism, binding) = match binding {
                Some(hash) if can_bind => (
                    SCRAM_SHA_256_PLUS,
                    sasl::ChannelBinding::tls_server_end_point(hash),
                ),
                Some(_) => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                None => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
            };
            scram(halves, mechanism, ScramSha256::new(password()?, binding)).await?;
        }
        (other, _) => {
            return Err(refused(format!(
                "the server asks for method {other}. In pg_hba.conf use scram-sha-256 or cert"
            )));
        }
    }
    expect(halves, OK).await.map(drop)
}

async fn scram(halves: &mut Halves, mechanism: &str, mut scram: ScramSha256) -> Result<(), Error> {
    let first = |out: &mut _| frontend::sasl_initial_response(mechanism, scram.message(), out);
    say(halves, first).await?;
    let challenge = expect(halves, SASL_CONTINUE).await?;
    scram.update(&challenge).map_err(refused)?;
    say(halves, |out| frontend::sasl_response(scram.message(), out)).await?;
    let proof = expect(halves, SASL_FINAL).await?;
    scram.finish(&proof).map_err(refused)
}

async fn request((frames, _): &mut Halves) -> Result<(u32, Vec<u8>), Error> {
    let (tag, body) = frames.answer().await?;
    match (tag, body.split_first_chunk()) {
        (b'R', Some((kind, data))) => Ok((u32::from_be_bytes(*kind), data.to_vec())),
        (tag, _) => Err(unexpected(tag, "during the login")),
    }
}

async fn expect(halves: &mut Halves, wanted: u32) -> Result<Vec<u8>, Error> {
    match request(halves).await? {
        (kind, data) if kind == wanted => Ok(data),
        (kind, _) => Err(refused(format!("step {kind} came in place of {wanted}"))),
    }
}

pub(super) async fn say(
    (_, wire): &mut Halves,
    write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
) -> Result<(), Error> {
    let mut bytes = BytesMut::new();
    write(&mut bytes).map_err(|error| Error::new(ErrorKind::Statement, error))?;
    send(wire, &bytes).await
}

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Login, format!("authentication: {cause}"))
}
