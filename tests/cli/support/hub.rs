//! A mock Hugging Face Hub, on a port of its own, with the one repository `owner/name`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use assert_cmd::Command;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Project;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const CACHE: &str = ".hf/hub/models--owner--name";
pub const RUN: &[&str] = &["run", "recipe.toml"];

pub struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
    /// Answers everything with this status.
    pub status: Option<u16>,
    /// Answers the next requests with these statuses, last first.
    pub next_statuses: Vec<u16>,
    /// Lines that go with such a status.
    pub headers: &'static str,
    /// Names this commit for the branches, and denies access to it.
    pub gated_commit: Option<&'static str>,
    /// Sends whole files, as some mirrors do.
    pub ignores_ranges: bool,
    /// Refuses to send a file's bytes from a position other than its start.
    pub refuses_to_resume: bool,
    /// Breaks off each download after this many bytes.
    pub cut_after: Option<usize>,
    /// Changes the last byte of each weight file.
    pub corrupt: bool,
    /// Leaves each request for a whole file of weights open and unanswered, in this list.
    pub stalled: Option<Vec<TcpStream>>,
}

impl Hub {
    pub fn serve<'a>(files: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| state.lock().unwrap().answer(stream));
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The files asked for since the last call, sorted.
    pub fn downloads(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.state().requests);
        let file = |head: &String| {
            Some(head.split(' ').nth(1)?.split_once(&format!("resolve/{COMMIT}/"))?.1.into())
        };
        let mut files: Vec<_> = requests.iter().filter_map(file).collect();
        files.sort();
        files
    }

    /// The binary, which knows of no other hub, cache, token or proxy.
    pub fn command(&self, project: &Project, arguments: &[&str]) -> Command {
        let mut command = project.command();
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|start| upper.starts_with(start))
                || upper.ends_with("_PROXY")
            {
                command.env_remove(name);
            }
        }
        command
            .env("HF_HOME", project.path(".hf"))
            .env("HF_ENDPOINT", &self.endpoint)
            .args(arguments);
        command
    }
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
        let path = head.split(' ').nth(1).unwrap().to_owned();
        self.requests.push(head.to_lowercase());
        let range = self
            .requests
            .last()
            .unwrap()
            .lines()
            .find_map(|line| line.strip_prefix("range: bytes="));
        let range = range.filter(|_| !self.ignores_ranges).map(|range| {
            let (first, last) = range.split_once('-').unwrap();
            (first.parse().unwrap(), last.parse().ok())
        });
        let is_download =
            range.is_none() && path.starts_with("/storage") && !path.ends_with(".json");
        if let Some(stalled) = self.stalled.as_mut().filter(|_| is_download) {
            return stalled.push(stream);
        }
        let (status, header, body) = match self.next_statuses.pop().or(self.status) {
            Some(status) => (status, self.headers.into(), Vec::new()),
            None => self.route(&path, range),
        };
        let length = body.len();
        let sent =
            self.cut_after.filter(|_| path.starts_with("/storage")).unwrap_or(length).min(length);
        let head = format!(
            "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n{header}\r\n"
        );
        // A client that has read what it needs hangs up.
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
    }

    /// `range` has the first byte, and perhaps the last.
    fn route(&self, path: &str, range: Option<(usize, Option<usize>)>) -> (u16, String, Vec<u8>) {
        let api = path.strip_prefix("/api/models/owner/name/").unwrap_or_default();
        if ["revision/main", "revision/refs%2Fpr%2F1"].contains(&api) {
            (
                200,
                String::new(),
                json!({ "sha": self.gated_commit.unwrap_or(COMMIT) }).to_string().into(),
            )
        } else if self.gated_commit.is_some()
            || self.refuses_to_resume && range.is_some_and(|it| it.0 > 0)
        {
            (403, String::new(), Vec::new())
        } else if let Some(query) = api.strip_prefix(&format!("tree/{COMMIT}?")) {
            // One file on the first page, and the rest on the second.
            let (first, rest) = (self.files.iter().take(1), self.files.iter().skip(1));
            let (link, page): (_, Vec<_>) = match query {
                "cursor=2" => (String::new(), rest.map(entry).collect()),
                _ => (
                    "Link: </elsewhere?cursor=2>; rel=\"next\"\r\n".into(),
                    first.map(entry).collect(),
                ),
            };
            (200, link, json!(page).to_string().into())
        } else if let Some(name) = path.strip_prefix(&format!("/owner/name/resolve/{COMMIT}/")) {
            (302, format!("Location: /storage/{name}\r\n"), Vec::new())
        } else if let Some(name) = path.strip_prefix("/storage/") {
            let mut bytes = self.files[&name.replace("%20", " ")].clone();
            *bytes.last_mut().unwrap() ^= u8::from(self.corrupt && !name.ends_with(".json"));
            match range {
                Some((first, last)) => {
                    (206, String::new(), bytes[first..=last.unwrap_or(bytes.len() - 1)].into())
                }
                None => (200, String::new(), bytes),
            }
        } else {
            (404, String::new(), Vec::new())
        }
    }
}

fn entry((path, bytes): (&String, &Vec<u8>)) -> serde_json::Value {
    let (hash, size) = (hex::encode(Sha256::digest(bytes)), bytes.len());
    let lfs = (!path.ends_with(".json")).then(|| json!({ "oid": hash, "size": size }));
    json!({ "type": "file", "path": path, "oid": hash[..40], "size": size, "lfs": lfs })
}
