//! The three requests that pipe makes of the Hugging Face Hub.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{self, Entry, Tree, is_hash};
use crate::error::{Fault, fault};

pub(super) const ACCESS_HINT: &str = "check the name and the revision. For a private or gated \
                                      model, accept its terms and set HF_TOKEN";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) enum Failure {
    /// There was no answer, so the cache may stand in.
    Unreachable(String),
    Refused(Fault),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unreachable(cause) => fault!("{cause}, and the cache lacks what is needed"),
            Failure::Refused(fault) => fault,
        }
    }
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
    offline: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Client {
    pub fn new(repository: &str) -> Self {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum keys, but aws-lc takes minutes to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("pipe/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The Hub redirects a renamed repository to itself, and a large file to its storage.
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(Duration::from_secs(u32::into(patience.unwrap_or(30)))));
        let stored_token = || {
            let path =
                cache::path_from("HF_TOKEN_PATH").or_else(|| Some(cache::home()?.join("token")))?;
            std::fs::read_to_string(path).ok()
        };
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository: repository.into(),
            token: variable("HF_TOKEN").or_else(stored_token).map(|token| token.trim().into()),
            offline: ["1", "true", "on", "yes"].contains(&offline.as_str()),
        }
    }

    pub fn commit(&self, revision: &str) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let revision = utf8_percent_encode(revision, ESCAPED);
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.repository);
        let Revision { sha } = json(&url, self.get(&url, 0)?)?;
        is_hash(&sha).then_some(sha).ok_or(Failure::Refused(fault!("{url} names no commit")))
    }

    pub fn tree(&self, commit: &str) -> Result<Tree, Failure> {
        let url = format!("{}/api/models/{}/tree/{commit}", self.endpoint, self.repository);
        let (mut items, mut query) =
            (Vec::<Item>::new(), Some("recursive=true&expand=false".to_owned()));
        while let Some(page) = query.map(|query| format!("{url}?{query}")) {
            let response = self.get(&page, 0)?;
            query = next_query(&response);
            items.extend(json::<Vec<_>>(&page, response)?);
        }
        Ok(Tree::new(
            items.into_iter().filter(|item| item.r#type == "file").map(Item::entry).collect(),
        ))
    }

    /// Appends what the file lacks. A broken connection is taken up again while it makes progress.
    pub fn download(
        &self,
        commit: &str,
        path: &str,
        size: u64,
        file: &mut File,
    ) -> Result<(), Failure> {
        let escaped = utf8_percent_encode(path, ESCAPED).to_string().replace("%2F", "/");
        let url = format!("{}/{}/resolve/{commit}/{escaped}", self.endpoint, self.repository);
        let failed = |cause: io::Error| Failure::Refused(fault!("cannot download {url}: {cause}"));
        let bar = progress_bar(path, size);
        let mut done = file.metadata().map_err(failed)?.len();
        while done < size {
            let response = self.get(&url, done)?;
            let start = if response.status() == 206 { done } else { 0 };
            file.set_len(start).and_then(|()| file.seek(SeekFrom::Start(start))).map_err(failed)?;
            bar.set_position(start);
            // One byte too many is enough to show that the file is not the one listed.
            let body = response.into_body().into_reader().take(size - start + 1);
            let copied =
                io::copy(&mut io::BufReader::with_capacity(1 << 20, bar.wrap_read(body)), file);
            let before = std::mem::replace(&mut done, file.metadata().map_err(failed)?.len());
            if done <= before {
                return Err(failed(copied.err().unwrap_or(io::ErrorKind::UnexpectedEof.into())));
            }
        }
        file.sync_all().map_err(failed)
    }

    fn get(&self, url: &str, from_byte: u64) -> Result<Response<Body>, Failure> {
        if self.offline {
            return Err(Failure::Unreachable("HF_HUB_OFFLINE is set".into()));
        }
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header("Range", format!("bytes={from_byte}-"));
        }
        let unreachable = |cause| Failure::Unreachable(format!("cannot reach {url} ({cause})"));
        let response = request.call().map_err(|cause| unreachable(cause.to_string()))?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status if status.is_server_error() || status == 429 => {
                Err(unreachable(status.to_string()))
            }
            status => Err(Failure::Refused(fault!("{url} answers {status}").hint(ACCESS_HINT))),
        }
    }
}

fn json<T: DeserializeOwned>(url: &str, mut response: Response<Body>) -> Result<T, Failure> {
    let text = response.body_mut().read_to_vec().map_err(|cause| cause.to_string());
    let parsed =
        text.and_then(|text| serde_json::from_slice(&text).map_err(|cause| cause.to_string()));
    parsed
        .map_err(|cause| Failure::Unreachable(format!("cannot read the answer of {url} ({cause})")))
}

/// Only the query of the next page's link: a mirror passes on links to the Hub itself.
fn next_query(response: &Response<Body>) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let next = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.split_once('?')?.1.to_owned())
}

/// It is drawn only on a terminal.
fn progress_bar(path: &str, size: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left",
    );
    ProgressBar::new(size)
        .with_style(style.expect("the template is valid"))
        .with_message(format!("Downloading {path}"))
        .with_finish(ProgressFinish::AndClear)
}

/// An entry of the Hub's listing.
#[derive(Deserialize)]
struct Item {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Large>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Large {
    oid: String,
    size: u64,
}

impl Item {
    fn entry(self) -> (String, Entry) {
        let (lfs_sha256, lfs_size) = self.lfs.map(|large| (large.oid, large.size)).unzip();
        let Self { path, oid: blob_id, size, xet_hash, .. } = self;
        (path, Entry { size, blob_id, lfs_sha256, lfs_size, xet_hash })
    }
}
