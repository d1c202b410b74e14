//! HTTP requests to the hub, with authorization, redirects, timeouts, retries and resumed downloads.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::thread;
use std::time::Duration;

use checkrail_findings::{sync_file, write_stderr};
use fluent_uri::UriRef;
use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::{Method, Request, Response, StatusCode, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment::{HubEnvironment, Timeout};
use super::proxy::select_proxy;

const MAX_REDIRECTS: usize = 20;
const MAX_RETRIES: u32 = 5;
/// Lower than [`MAX_RETRIES`], so that a machine without a network fails soon.
const MAX_RETRIES_IF_UNREACHABLE: u32 = 2;
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// The length of the hub's rate limit window.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("it is not in the cache, and HF_HUB_OFFLINE is set")]
    Offline,
    #[error("the repository has no such file")]
    EntryNotFound { commit: Option<String> },
    #[error("the repository has no such revision")]
    RevisionNotFound,
    #[error("HTTP status {code}")]
    Status { code: u16, retry_after: Option<Duration> },
    #[error("timed out after {:?} without data (limit from {})", .0.duration, .0.source)]
    TimedOut(Timeout),
    /// The host name did not resolve, or the connection was refused.
    #[error("{0}")]
    Unreachable(String),
    /// The connection broke before the response was complete.
    #[error("{0}")]
    Disconnected(String),
    /// A failure that a retry would repeat, such as a malformed URL or an untrusted certificate.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Write(io::Error),
}

impl RequestError {
    fn from_transport(error: ureq::Error, timeout: Timeout) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, UnexpectedEof};
        match error {
            ureq::Error::Timeout(_) => Self::TimedOut(timeout),
            ureq::Error::Io(cause) => match cause.kind() {
                BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => {
                    Self::Disconnected(cause.to_string())
                }
                InvalidData => Self::Invalid(cause.to_string()),
                _ => Self::Unreachable(cause.to_string()),
            },
            ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => Self::Unreachable(error.to_string()),
            _ => Self::Invalid(error.to_string()),
        }
    }

    fn from_response(response: &Response<Body>) -> Self {
        match get_header(response, "x-error-code") {
            Some("EntryNotFound") => {
                Self::EntryNotFound { commit: get_header(response, "x-repo-commit").map(Into::into) }
            }
            Some("RevisionNotFound") => Self::RevisionNotFound,
            _ => Self::Status {
                code: response.status().as_u16(),
                retry_after: parse_header(response, "retry-after").map(Duration::from_secs),
            },
        }
    }

    /// Returns the delay before the next attempt, or `None` if there is none after `retry_count` retries.
    fn get_retry_delay(&self, retry_count: u32) -> Option<Duration> {
        let max_retries = match self {
            Self::Status { code: 408 | 429 | 500 | 502..=504, .. } | Self::Disconnected(_) => MAX_RETRIES,
            Self::TimedOut(_) | Self::Unreachable(_) => MAX_RETRIES_IF_UNREACHABLE,
            _ => 0,
        };
        (retry_count < max_retries).then(|| match self {
            Self::Status { retry_after: Some(delay), .. } => MAX_RETRY_AFTER.min(*delay),
            _ => MAX_BACKOFF.min(Duration::from_secs(1 << retry_count)),
        })
    }

    /// Sleeps until the next attempt is due, or returns `self` if there is none.
    fn wait_for_retry(self, retry_count: &mut u32) -> Result<(), Self> {
        let Some(delay) = self.get_retry_delay(*retry_count) else { return Err(self) };
        write_stderr(format_args!("hub request failed: {self}; retrying in {delay:?}"));
        thread::sleep(delay);
        *retry_count += 1;
        Ok(())
    }
}

/// The fields are `None` if the server is a plain file server that does not send them.
#[derive(Default)]
pub struct FileMetadata {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub size: Option<u64>,
}

fn get_header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn parse_header(response: &Response<Body>, name: &str) -> Option<u64> {
    get_header(response, name)?.parse().ok()
}

fn parse_url(url: &str) -> Result<Uri, RequestError> {
    let parsed = url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    parsed.ok_or_else(|| RequestError::Invalid(format!("`{url}` is not an HTTP or HTTPS URL")))
}

/// Returns the URL that `response` redirects the request for `url` to.
fn resolve_redirect(url: &Uri, response: &Response<Body>) -> Result<Uri, RequestError> {
    let location = get_header(response, "location").unwrap_or_default();
    parse_url(location).or_else(|error| {
        let base = fluent_uri::Uri::parse(url.to_string()).ok();
        let resolved = base.and_then(|base| UriRef::parse(location).ok()?.resolve_against(&base).ok());
        parse_url(resolved.ok_or(error)?.as_str())
    })
}

/// Whether both URLs have the same scheme, host and port.
fn is_same_origin(first: &Uri, second: &Uri) -> bool {
    let get_port = |url: &Uri| url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
    first.scheme() == second.scheme() && first.host() == second.host() && get_port(first) == get_port(second)
}

pub struct HttpClient<'a> {
    environment: &'a HubEnvironment,
}

impl<'a> HttpClient<'a> {
    pub fn new(environment: &'a HubEnvironment) -> Self {
        Self { environment }
    }

    /// Sends one request for the bytes from `offset` on. The response is a success or a redirect.
    fn send_request(&self, method: Method, url: &Uri, offset: u64) -> Result<Response<Body>, RequestError> {
        let environment = self.environment;
        if environment.is_offline {
            return Err(RequestError::Offline);
        }
        let timeout = if method == Method::HEAD { environment.metadata_timeout } else { environment.download_timeout };
        let convert_error = |error| RequestError::from_transport(error, timeout);
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(select_proxy(url).map_err(convert_error)?)
            .user_agent(concat!("checkrail/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(timeout.duration))
            .timeout_connect(Some(timeout.duration))
            .timeout_per_read(Some(timeout.duration))
            .timeout_per_write(Some(timeout.duration));
        let mut request = Request::builder().method(method).uri(url).header(header::ACCEPT_ENCODING, "identity");
        if offset > 0 {
            request = request.header(header::RANGE, format!("bytes={offset}-"));
        }
        if let Some(token) = &environment.token
            && is_same_origin(url, &parse_url(&environment.endpoint)?)
        {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(()).map_err(|error| convert_error(error.into()))?;
        let response = config.build().new_agent().run(request).map_err(convert_error)?;
        if response.status().as_u16() >= 400 { Err(RequestError::from_response(&response)) } else { Ok(response) }
    }

    /// Follows redirects until a response is not a redirect or satisfies `is_final`.
    fn follow_redirects(
        &self,
        method: Method,
        url: &str,
        offset: u64,
        is_final: fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, RequestError> {
        let mut url = parse_url(url)?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_request(method.clone(), &url, offset)?;
            if !response.status().is_redirection() || is_final(&response) {
                return Ok(response);
            }
            url = resolve_redirect(&url, &response)?;
        }
        Err(RequestError::Invalid(format!("more than {MAX_REDIRECTS} redirects")))
    }

    fn request_metadata(&self, url: &str) -> Result<FileMetadata, RequestError> {
        // The hub describes a large file in the response that redirects to its storage host.
        let has_metadata = |response: &Response<Body>| {
            let has_header = |name| response.headers().contains_key(name);
            has_header("x-repo-commit") && (has_header("x-linked-etag") || has_header("etag"))
        };
        let response = match self.follow_redirects(Method::HEAD, url, 0, has_metadata) {
            // The server does not implement HEAD.
            Err(RequestError::Status { code: 405 | 501, .. }) => return Ok(FileMetadata::default()),
            result => result?,
        };
        let content_length = parse_header(&response, "content-length").filter(|_| response.status().is_success());
        Ok(FileMetadata {
            commit: get_header(&response, "x-repo-commit").map(Into::into),
            etag: get_header(&response, "x-linked-etag").or(get_header(&response, "etag")).map(Into::into),
            size: parse_header(&response, "x-linked-size").or(content_length),
        })
    }

    pub fn get_metadata(&self, url: &str, should_retry: bool) -> Result<FileMetadata, RequestError> {
        let mut retry_count = 0;
        loop {
            match self.request_metadata(url) {
                Err(error) if should_retry => error.wait_for_retry(&mut retry_count)?,
                result => return result,
            }
        }
    }

    /// Appends the bytes of `url` that `file` lacks. `progress` tracks the length of `file`.
    fn resume_download(&self, url: &str, file: &mut File, progress: &ProgressBar) -> Result<(), RequestError> {
        let response = self.follow_redirects(Method::GET, url, progress.position(), |_| false)?;
        let expected_range = format!("bytes {}-", progress.position());
        if response.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0).and_then(|()| file.rewind()).map_err(RequestError::Write)?;
            progress.set_position(0);
        } else if !get_header(&response, "content-range").is_some_and(|range| range.starts_with(&expected_range)) {
            return Err(RequestError::Invalid(format!("expected a Content-Range of `{expected_range}`")));
        }
        let mut reader = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 16];
        loop {
            let byte_count = reader
                .read(&mut buffer)
                .map_err(|cause| RequestError::from_transport(cause.into(), self.environment.download_timeout))?;
            file.write_all(&buffer[..byte_count]).map_err(RequestError::Write)?;
            progress.inc(byte_count as u64);
            let received = progress.position();
            match progress.length() {
                Some(size) if received > size => {
                    return Err(RequestError::Invalid(format!("expected {size} bytes, got at least {received}")));
                }
                Some(size) if received < size && byte_count == 0 => {
                    return Err(RequestError::Disconnected(format!("expected {size} bytes, got {received}")));
                }
                _ if byte_count == 0 => return sync_file(file).map_err(RequestError::Write),
                _ => {}
            }
        }
    }

    /// Writes the content of `url` to the empty `file`. Every attempt that makes progress resets the retry count.
    pub fn download(&self, url: &str, size: Option<u64>, file: &mut File) -> Result<(), RequestError> {
        let style = ProgressStyle::with_template("{bar:30} {bytes} of {total_bytes}, {eta} left");
        let progress = size.map_or_else(ProgressBar::no_length, ProgressBar::new);
        progress.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let mut retry_count = 0;
        let mut max_received = 0;
        while let Err(error) = self.resume_download(url, file, &progress) {
            if progress.position() > max_received {
                max_received = progress.position();
                retry_count = 0;
            }
            error.wait_for_retry(&mut retry_count)?;
        }
        progress.finish_and_clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origin_consists_of_scheme_host_and_port() {
        let is_hub = |url| is_same_origin(&Uri::from_static("https://hub.example"), &Uri::from_static(url));
        assert!(is_hub("https://hub.example:443/file"));
        for url in ["http://hub.example:443", "https://cdn.hub.example", "https://hub.example:8443"] {
            assert!(!is_hub(url), "{url}");
        }
    }

    #[test]
    fn backoff_doubles_and_ends() {
        let error = RequestError::Status { code: 503, retry_after: None };
        let delays: Vec<u64> =
            (0..).map_while(|count| error.get_retry_delay(count)).map(|delay| delay.as_secs()).collect();
        assert_eq!(delays, [1, 2, 4, 8, 8]);
    }
}
