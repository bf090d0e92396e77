//! What an HTTP response says about the event.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use commitpost_core::Outcome;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use percent_encoding::percent_decode_str;
use reqwest::{Response, header::RETRY_AFTER};
use url::Url;

const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// Whatever in the request could be a credential. A receiver may quote its request in an error.
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn new<'a>(url: &'a Url, header_values: impl Iterator<Item = &'a str>) -> Self {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (user, password) = (url.username(), url.password().unwrap_or_default());
        let basic = BASE64_STANDARD.encode(decoded(&format!("{user}:{password}")));
        let query = url.query().unwrap_or_default().split('&');
        let values = query.filter_map(|pair| pair.splitn(2, '=').last());
        let segments = url.path().split('/').filter(|segment| segment.len() >= 7);
        let words = header_values.flat_map(str::split_whitespace);
        let parts = [user, password]
            .into_iter()
            .chain(values)
            .chain(segments)
            .chain(words);
        let parts = parts.flat_map(|part| [part.to_owned(), decoded(part)]);
        let mut secrets: Vec<_> = parts.chain([basic]).filter(|part| part.len() > 2).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(secrets)
    }

    fn excerpt(&self, body: &[u8]) -> String {
        let text = String::from_utf8_lossy(body).into_owned();
        let text = self
            .0
            .iter()
            .fold(text, |text, secret| text.replace(secret, "***"));
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        text.trim().chars().take(300).map(printable).collect()
    }
}

pub async fn judge(mut response: Response, secrets: &Secrets) -> Outcome {
    let status = response.status();
    // Reading a short body to its end lets the connection be used again.
    let mut body = Vec::new();
    let read = async {
        while body.len() < 64 << 10
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    let _ = tokio::time::timeout(Duration::from_millis(500), read).await;
    let quoted = || match secrets.excerpt(&body).as_str() {
        "" => format!("HTTP {status}"),
        excerpt => format!("HTTP {status}: {excerpt}"),
    };
    let advice = match status.as_u16() {
        200..300 => return Outcome::Durable,
        400 | 413 | 415 | 422 => return Outcome::Rejected(quoted()),
        409 | 431 | 500 => return Outcome::Unclear(quoted()),
        300..400 => ". Redirects are not followed: put the final address in `url`",
        401 | 403 => ". Check the credentials in `url`, `headers` or `secret`",
        404 | 405 | 410 => ". Check the path in `url`",
        _ => "",
    };
    let pause = response.headers().get(RETRY_AFTER);
    Outcome::Unavailable {
        reason: format!("HTTP {status}{advice}"),
        retry_after: pause.and_then(|value| retry_after(value.to_str().ok()?)),
    }
}

/// Seconds, or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let pause = value.parse().map(Duration::from_secs).ok().or_else(|| {
        let time = DateTimeParser::new().parse_timestamp(value).ok()?;
        time.duration_since(Timestamp::now()).try_into().ok()
    });
    pause.map(|pause| pause.min(LONGEST_PAUSE))
}
