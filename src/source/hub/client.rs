//! The requests that pipe makes of the Hub: a revision's commit, its files, and their bytes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::Body;
use ureq::http::{Response, StatusCode};

use super::cache::{Entry, Tree, is_hash};
use super::environment;
use super::http::{self, Failure, Request, Session};
use crate::error::fault;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) struct Client {
    session: Session,
    endpoint: String,
    repository: String,
}

impl Client {
    pub fn new(repository: &str, quiet: bool) -> Self {
        let (session, endpoint) = (Session::new(quiet), environment::endpoint());
        Self { session, endpoint, repository: repository.into() }
    }

    pub fn commit(&self, revision: &str, has_fallback: bool) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let revision = utf8_percent_encode(revision, ESCAPED);
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.repository);
        let timeout = environment::lookup_timeout();
        let response =
            self.session.get(&Request { timeout, has_fallback, ..Request::new(&url) })?;
        let Revision { sha } = json(&url, response)?;
        is_hash(&sha).then_some(sha).ok_or(Failure::Definite(fault!("{url} names no commit")))
    }

    pub fn tree(&self, commit: &str, has_fallback: bool) -> Result<Tree, Failure> {
        let url = format!("{}/api/models/{}/tree/{commit}", self.endpoint, self.repository);
        let (mut items, mut query) =
            (Vec::<Item>::new(), Some("recursive=true&expand=false".to_owned()));
        while let Some(page) = query.map(|query| format!("{url}?{query}")) {
            let response = self.session.get(&Request { has_fallback, ..Request::new(&page) })?;
            query = next_query(&response);
            items.extend(json::<Vec<_>>(&page, response)?);
        }
        Ok(Tree::new(
            items.into_iter().filter(|item| item.r#type == "file").map(Item::entry).collect(),
        ))
    }

    pub fn file_url(&self, commit: &str, path: &str) -> String {
        let escaped = utf8_percent_encode(path, ESCAPED).to_string().replace("%2F", "/");
        format!("{}/{}/resolve/{commit}/{escaped}", self.endpoint, self.repository)
    }

    /// Some bytes of a file.
    pub fn range(&self, url: &str, range: Range<usize>) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while bytes.len() < range.len() {
            let (start, before) = (range.start + bytes.len(), bytes.len());
            let (first, mut body) = self.body(url, start as u64, Some(range.end as u64))?;
            let read = io::copy(&mut (&mut body).take(start as u64 - first), &mut io::sink())
                .and_then(|_| body.take((range.end - start) as u64).read_to_end(&mut bytes));
            if bytes.len() == before {
                return Err(broken(url, read.err()));
            }
        }
        Ok(bytes)
    }

    /// Appends what the file lacks. A broken download is resumed as long as it makes progress.
    pub fn download(
        &self,
        url: &str,
        size: u64,
        file: &mut File,
        bar: &ProgressBar,
    ) -> Result<(), Failure> {
        let failed = |cause| broken(url, Some(cause));
        let mut done = file.metadata().map_err(failed)?.len();
        while done < size {
            let (start, body) = self.body(url, done, None)?;
            file.set_len(start).and_then(|()| file.seek(SeekFrom::Start(start))).map_err(failed)?;
            bar.set_position(start);
            // One byte too many is enough to show that the file is not the one listed.
            let body = bar.wrap_read(body.take(size - start + 1));
            let copied = io::copy(&mut io::BufReader::with_capacity(1 << 20, body), file);
            let before = std::mem::replace(&mut done, file.metadata().map_err(failed)?.len());
            if done <= before {
                return Err(broken(url, copied.err()));
            }
        }
        Ok(())
    }

    /// Asks for a file's bytes from `start` up to `end`. Returns the position of the body's first
    /// byte too, which is 0 from a mirror that ignores ranges.
    fn body(&self, url: &str, start: u64, end: Option<u64>) -> Result<(u64, impl Read), Failure> {
        let range = match end {
            Some(end) => Some(format!("bytes={start}-{}", end - 1)),
            None => (start > 0).then(|| format!("bytes={start}-")),
        };
        let response = self.session.get(&Request { range, ..Request::new(url) })?;
        let first = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((first, response.into_body().into_reader()))
    }

    /// The bar is drawn only on a terminal.
    pub fn progress_bar(&self, path: &str, size: u64) -> ProgressBar {
        if self.session.quiet || environment::hides_progress() {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template(
            "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left",
        );
        ProgressBar::new(size)
            .with_style(style.expect("the template is valid"))
            .with_message(format!("Downloading {path}"))
            .with_finish(ProgressFinish::AndClear)
    }
}

/// The error for a broken download. With no `cause`, the response ended too soon.
fn broken(url: &str, cause: Option<io::Error>) -> Failure {
    let cause = cause.unwrap_or(io::ErrorKind::UnexpectedEof.into());
    Failure::Definite(fault!("cannot download {url}: {cause}"))
}

fn json<T: DeserializeOwned>(url: &str, mut response: Response<Body>) -> Result<T, Failure> {
    let text = response.body_mut().read_to_vec().map_err(|cause| cause.to_string());
    let parsed =
        text.and_then(|text| serde_json::from_slice(&text).map_err(|cause| cause.to_string()));
    parsed
        .map_err(|cause| Failure::Unavailable(fault!("cannot read the answer of {url} ({cause})")))
}

/// The query of the next page's link. The rest is not used: a mirror passes on the Hub's own links.
fn next_query(response: &Response<Body>) -> Option<String> {
    let next = http::header(response, "link")?.split('<').find(|it| it.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.split_once('?')?.1.to_owned())
}

/// An entry of the Hub's listing.
#[derive(Deserialize)]
struct Item {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl Item {
    fn entry(self) -> (String, Entry) {
        let (lfs_sha256, lfs_size) = self.lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
        let Self { path, oid: blob_id, size, xet_hash, .. } = self;
        (path, Entry { size, blob_id, lfs_sha256, lfs_size, xet_hash })
    }
}
