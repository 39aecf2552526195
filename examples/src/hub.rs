//! A model's files: in a folder, or on the Hugging Face Hub behind its standard cache.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

/// Where one model's files are.
pub struct Repo {
    name: String,
    /// The model's folder in the hub's cache; `None` when `name` is itself a folder.
    cache: Option<PathBuf>,
}

impl Repo {
    /// A folder, or else a name on the hub such as `timm/resnet18.a1_in1k`. Nothing is fetched yet.
    pub fn open(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { name: name.into(), cache: None });
        }
        let parts: Vec<_> = name.split('/').collect();
        ensure!(
            parts.len() <= 2 && parts.iter().all(|part| is_plain(part)),
            "{name} is neither a folder nor a hub name"
        );
        let hub = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let hub = hub.context("there is no home folder for the model cache: set HF_HOME")?;
        Ok(Self { name: name.into(), cache: Some(hub.join(format!("models--{}", parts.join("--")))) })
    }

    /// The path of a file, which is downloaded unless it is at hand.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.first_of(&[file])
    }

    /// The path of whichever of these files the model has. One that is at hand needs no network.
    pub fn first_of(&self, files: &[&str]) -> Result<PathBuf> {
        let (name, wanted) = (&self.name, files.join(" or "));
        self.find(files)?.with_context(|| match self.cache {
            Some(_) => format!("{name} is not a folder, and the hub has no model of that name with {wanted}"),
            None => format!("the folder {name} has no {wanted}"),
        })
    }

    /// The path of a file that the model need not have.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find(&[file])
    }

    fn find(&self, files: &[&str]) -> Result<Option<PathBuf>> {
        for file in files {
            ensure!(is_plain(file), "{} names the file {file:?}, which is not a plain file name", self.name);
        }
        let Some(cache) = &self.cache else {
            return Ok(files.iter().map(|file| Path::new(&self.name).join(file)).find(|path| path.is_file()));
        };
        let noted = |kind: &str, file: &str| Some(cache.join(kind).join(self.commit()?).join(file));
        if let Some(path) = files.iter().filter_map(|file| noted("snapshots", file)).find(|path| path.is_file()) {
            return Ok(Some(path));
        }
        for file in files.iter().filter(|file| !noted(".no_exist", file).is_some_and(|note| note.exists())) {
            let fetched = self.download(cache, file);
            if let Some(path) = fetched.with_context(|| format!("cannot download {file} of {}", self.name))? {
                return Ok(Some(path));
            }
            // The note spares the next run a request, so a cache that cannot take it loses nothing else.
            if let Some(note) = noted(".no_exist", file) {
                let _ = note.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&note, ""));
            }
        }
        Ok(None)
    }

    /// Reads a JSON file.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        read_json(&self.file(file)?)
    }

    /// The revision that the cache holds. Later files come from the same one.
    fn commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.cache.as_ref()?.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_plain(commit))
    }

    /// Puts a file in the cache as `huggingface_hub` does. `None` means that the hub does not have it.
    fn download(&self, cache: &Path, file: &str) -> Result<Option<PathBuf>> {
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        ensure!(!["1", "on", "yes", "true"].contains(&offline.as_str()), "it is not cached, and HF_HUB_OFFLINE is set");
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/');
        let agent = agent();

        // The hub's own answer names the commit and the blob; the store that it redirects to does not.
        let revision = self.commit().unwrap_or_else(|| "main".into());
        let mut url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.name);
        let mut renames = 0..5;
        let (commit, etag) = loop {
            let head = authorized(agent.head(&url)).config().max_redirects(0).build().call().context(url.clone())?;
            let header =
                |name| Some(head.headers().get(name)?.to_str().ok()?.trim_start_matches("W/").replace('"', ""));
            let etag = header("x-linked-etag").or_else(|| header("etag"));
            match (head.status().as_u16(), header("x-repo-commit").zip(etag), header("location")) {
                (404, ..) => return Ok(None),
                (401 | 403, ..) => bail!("the hub has no such model, or it is private or gated and needs HF_TOKEN"),
                (200..=399, Some((commit, etag)), _) if is_plain(&commit) && is_plain(&etag) => break (commit, etag),
                (300..=399, _, Some(to)) if to.starts_with('/') && renames.next().is_some() => {
                    url = format!("{endpoint}{to}");
                }
                _ => bail!("{url} answered {} and named no revision", head.status()),
            }
        };

        let [blobs, refs, snapshot] = ["blobs", "refs", &format!("snapshots/{commit}")].map(|part| cache.join(part));
        for folder in [&blobs, &refs, &snapshot] {
            fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        }
        if !blobs.join(&etag).is_file() {
            let response = authorized(agent.get(&url)).call().context(url.clone())?;
            ensure!(response.status() == 200, "{url} answered {}", response.status());
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
            let bar = response.body().content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
            let bar = bar.with_style(style).with_message(file.to_owned());
            write_whole(&blobs, &etag, bar.wrap_read(response.into_body().into_reader()))?;
        }
        let path = snapshot.join(file);
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(Path::new("../../blobs").join(&etag), &path);
        #[cfg(not(unix))]
        let linked = fs::hard_link(blobs.join(&etag), &path);
        // Another process may have made the link first.
        if !path.is_file() {
            linked.with_context(|| path.display().to_string())?;
        }
        write_whole(&refs, "main", commit.as_bytes())?;
        Ok(Some(path))
    }
}

/// Reads a JSON file; an error names it.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| path.display().to_string())
}

/// Writes a file that appears whole or not at all.
fn write_whole(folder: &Path, name: &str, mut from: impl io::Read) -> Result<()> {
    let mut partial =
        tempfile::Builder::new().suffix(".incomplete").make_in(folder, |path| fs::File::create_new(path))?;
    io::copy(&mut from, &mut partial)?;
    partial.persist(folder.join(name))?;
    Ok(())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, and builds in a fraction of the time")]
fn agent() -> ureq::Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(300)));
    config.build().into()
}

/// Adds the user's hub token, which gated models need.
fn authorized<B>(request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
    match variable("HF_TOKEN") {
        Some(token) => request.header("authorization", format!("Bearer {}", token.trim())),
        None => request,
    }
}

fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether this is safe as one part of a path and of a URL.
fn is_plain(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
