//! Downloads, from a hub that the test serves itself.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use crate::run::{Run, example, small_llama};

/// Serves the `config.json` of `test/whole`, and that of `test/cut`, whose connection ends early. Gives its address.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let (request, config) = (lines.collect::<String>(), small_llama().to_string());
            let (status, sent) = match request.split('/').nth(2) {
                Some("whole") => ("200 OK", config.len()),
                Some("cut") => ("200 OK", 10),
                _ => ("404 Not Found", config.len()),
            };
            let body = if request.starts_with("GET") { &config[..sent] } else { "" };
            let headers = format!("etag: \"e1\"\r\nx-repo-commit: c1\r\ncontent-length: {}", config.len());
            write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    address
}

fn chat(hub: &str, cache: &Path, model: &str) -> Run {
    let run = example("chat").args(["x", "--random", "1", "--max-tokens", "2", "--model", model]);
    run.env("HF_ENDPOINT", hub).env("HF_HUB_CACHE", cache).env("HF_TOKEN", "").env("NO_PROXY", "127.0.0.1")
}

#[test]
fn a_download_goes_in_the_standard_cache_and_then_works_offline() {
    let (hub, cache) = (serve(), tempfile::tempdir().unwrap());
    let offline = || chat(&hub, cache.path(), "test/whole").env("HF_HUB_OFFLINE", "1");
    offline().fails_with(&["test/whole", "HF_HUB_OFFLINE"]);
    let reply = chat(&hub, cache.path(), "test/whole").succeeds();
    let read = |path: &str| std::fs::read_to_string(cache.path().join("models--test--whole").join(path)).unwrap();
    assert_eq!((read("refs/main"), read("snapshots/c1/config.json")), ("c1".into(), small_llama().to_string()));
    assert_eq!(offline().succeeds(), reply);
}

#[test]
fn a_model_that_the_hub_lacks_is_named() {
    let cache = tempfile::tempdir().unwrap();
    chat(&serve(), cache.path(), "test/absent").fails_with(&["test/absent", "the hub has no model of that name"]);
}

#[test]
fn a_download_that_ends_early_leaves_nothing() {
    let cache = tempfile::tempdir().unwrap();
    chat(&serve(), cache.path(), "test/cut").fails_with(&["cannot download config.json of test/cut"]);
    assert_eq!(std::fs::read_dir(cache.path().join("models--test--cut/blobs")).unwrap().count(), 0);
}
