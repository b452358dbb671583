//! GET requests to the Hub, with the token, and the retries that huggingface_hub makes.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment;
use crate::error::{Fault, fault};

/// The seconds before each retry, unless the Hub says how long to wait.
const BACKOFF: [u64; 5] = [1, 2, 4, 8, 8];

/// A failed connection usually means that there is no network, so it gets fewer retries.
const RECONNECTIONS: usize = 2;

/// The Hub counts requests in windows of five minutes. A longer wait is an error.
const LONGEST_WAIT_SECONDS: u64 = 600;

pub(super) enum Failure {
    /// The Hub did not answer, or denied access. The cache may stand in for it.
    Unavailable(Fault),
    /// The Hub has no such thing, or what it sent cannot be used.
    Definite(Fault),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unavailable(fault) => {
                Self { message: format!("{fault}, and the cache lacks what is needed"), ..fault }
            }
            Failure::Definite(fault) => fault,
        }
    }
}

pub(super) struct Request<'a> {
    pub url: &'a str,
    /// The value of the `Range` header.
    pub range: Option<String>,
    /// The longest wait for a connection, and for each piece of the answer.
    pub timeout: Duration,
    /// Whether the cache can stand in. Then only a rate limit is worth waiting for.
    pub has_fallback: bool,
}

impl<'a> Request<'a> {
    pub fn new(url: &'a str) -> Self {
        Self { url, range: None, timeout: environment::download_timeout(), has_fallback: false }
    }
}

pub(super) struct Session {
    agent: Agent,
    token: Option<String>,
    pub quiet: bool,
}

impl Session {
    pub fn new(quiet: bool) -> Self {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum keys, but aws-lc takes minutes to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(environment::user_agent())
            .http_status_as_error(false)
            // The Hub redirects a renamed repository to itself, and a large file to its storage.
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost);
        Self { agent: config.build().into(), token: environment::token(), quiet }
    }

    /// Returns a successful response.
    pub fn get(&self, request: &Request<'_>) -> Result<Response<Body>, Failure> {
        if environment::is_offline() {
            return Err(Failure::Unavailable(fault!("HF_HUB_OFFLINE is set")));
        }
        let (url, mut retries) = (request.url, 0);
        loop {
            let backoff = BACKOFF.get(retries).copied();
            let (fault, wait) = match self.send(request) {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) if response.status() == StatusCode::TOO_MANY_REQUESTS => {
                    (self.rate_limit(url, &response), backoff.map(|it| asked_wait(&response, it)))
                }
                Ok(response) if is_passing(response.status()) => {
                    let wait = backoff.map(|it| asked_wait(&response, it));
                    let fault = fault!("cannot reach {url} ({})", response.status());
                    (fault, wait.filter(|_| !request.has_fallback))
                }
                Ok(response) => return Err(refusal(url, &response)),
                Err(cause) => {
                    let wait = backoff.filter(|_| retries < RECONNECTIONS && !request.has_fallback);
                    (fault!("cannot reach {url} ({cause})"), wait)
                }
            };
            let Some(seconds) = wait.filter(|&seconds| seconds <= LONGEST_WAIT_SECONDS) else {
                return Err(Failure::Unavailable(fault));
            };
            if !self.quiet {
                let _ = writeln!(std::io::stderr(), "{fault}: trying again in {seconds} s");
            }
            std::thread::sleep(Duration::from_secs(seconds));
            retries += 1;
        }
    }

    fn send(&self, request: &Request<'_>) -> Result<Response<Body>, ureq::Error> {
        let timeout = Some(request.timeout);
        let config = self.agent.get(request.url).config();
        let mut builder = config.timeout_connect(timeout).timeout_per_read(timeout).build();
        if let Some(token) = &self.token {
            builder = builder.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = &request.range {
            builder = builder.header("Range", range);
        }
        builder.call()
    }

    fn rate_limit(&self, url: &str, response: &Response<Body>) -> Fault {
        let when = match asked_wait(response, 0) {
            0 => "later".into(),
            seconds => format!("in {seconds} s"),
        };
        let sign_in = match self.token {
            Some(_) => "",
            None => ", or send a token (HF_TOKEN), for which the limit is higher",
        };
        fault!("the Hub's rate limit is reached: {url} answers {}", response.status())
            .hint(format!("run again {when}{sign_in}"))
    }
}

fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The seconds until a used-up window ends, from `RateLimit: "api";r=0;t=55`, or else those in
/// `Retry-After`, or else `default`.
fn asked_wait(response: &Response<Body>, default: u64) -> u64 {
    let field = |name| {
        let mut fields = header(response, "ratelimit")?.split([';', ',']);
        fields.find_map(|field| field.trim().strip_prefix(name))?.parse::<u64>().ok()
    };
    // `t` is rounded down to whole seconds.
    let window = field("t=").filter(|_| field("r=") == Some(0)).map(|it| it.saturating_add(1));
    window.or_else(|| header(response, "retry-after")?.trim().parse().ok()).unwrap_or(default)
}

fn refusal(url: &str, response: &Response<Body>) -> Failure {
    let fault = fault!("{url} answers {}", response.status()).hint(access_hint());
    // To a token without access, a private repository looks absent.
    let is_denied = matches!(response.status().as_u16(), 401 | 403)
        || header(response, "x-error-code") == Some("RepoNotFound");
    if is_denied { Failure::Unavailable(fault) } else { Failure::Definite(fault) }
}

pub(super) fn access_hint() -> String {
    let token = match environment::withholds_token() {
        true => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps HF_TOKEN from being sent",
        false => "set HF_TOKEN",
    };
    format!(
        "check the name and the revision. For a private or gated model, accept its terms and {token}"
    )
}
