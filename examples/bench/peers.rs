//! Running the peers, each in a process that prints a line of JSON for each measurement.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpu_jit_examples::Repo;
use gpu_jit_examples::bert;
use serde::Deserialize;

use crate::Args;
use crate::report::{Row, duration};
use crate::rows::Entry;

/// The scripts are in the program, so that it runs on a host that has no copy of the repository.
const SCRIPTS: [(&str, &str); 5] = [
    ("common.py", include_str!("../peers/common.py")),
    ("torch_peers.py", include_str!("../peers/torch_peers.py")),
    ("cudnn_frontend_peer.py", include_str!("../peers/cudnn_frontend_peer.py")),
    ("model_peers.py", include_str!("../peers/model_peers.py")),
    ("llama_peer.py", include_str!("../peers/llama_peer.py")),
];

/// One process of peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Torch,
    CudnnFrontend,
    MiniLm,
    ResNet,
    Candle,
    LlamaCpp,
}

impl Peer {
    fn command(self, args: &Args, scripts: &Path) -> Result<Command> {
        let threads = gpu_jit::threads().to_string();
        let script = match self {
            Self::Torch => "torch_peers.py",
            Self::CudnnFrontend => "cudnn_frontend_peer.py",
            Self::MiniLm | Self::ResNet => "model_peers.py",
            Self::LlamaCpp => "llama_peer.py",
            Self::Candle => {
                let repo = Repo::open(bert::DEFAULT.0)?;
                let mut command = Command::new("cargo");
                command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/candle")).env("RAYON_NUM_THREADS", threads);
                command.args(["run", "--release", "--quiet", "--package", "candle-peer", "--"]);
                // Like the scripts, it keeps freed memory mapped.
                command.env("MALLOC_MMAP_MAX_", "0").env("MALLOC_TRIM_THRESHOLD_", i32::MAX.to_string());
                command.args([repo.file("config.json")?, repo.file("model.safetensors")?]);
                return Ok(command);
            }
        };
        let mut command = Command::new(&args.python);
        let device = if args.device.is_cuda() { args.device.to_string() } else { "cpu".into() };
        command.arg(scripts.join(script)).args(["--threads", &threads, &device]);
        Ok(command)
    }
}

/// Adds the peers' times to the rows. A peer that cannot run is a warning, and its targets are not judged.
pub fn run(args: &Args, rows: &mut [(&Entry, Row)]) -> Result<()> {
    let scripts = tempfile::tempdir()?;
    SCRIPTS.iter().try_for_each(|(name, text)| std::fs::write(scripts.path().join(name), text))?;
    let mut peers: Vec<_> = rows.iter().flat_map(|(entry, _)| entry.peers.clone()).collect();
    peers.sort_unstable();
    peers.dedup();
    for peer in peers {
        if args.random.is_some() && !matches!(peer, Peer::Torch | Peer::CudnnFrontend) {
            eprintln!("warning: the peer {peer:?} downloads its model, so --random leaves it out");
        } else if let Err(error) = peer.command(args, scripts.path()).and_then(|command| collect(peer, command, rows)) {
            eprintln!("warning: the peer {peer:?} is missing from the table: {error:#}");
        }
    }
    Ok(())
}

fn collect(peer: Peer, mut command: Command, rows: &mut [(&Entry, Row)]) -> Result<()> {
    #[derive(Deserialize)]
    struct Line {
        name: String,
        peer: String,
        us: f64,
    }
    let mut names = Vec::new();
    for (entry, _) in rows.iter().filter(|(entry, _)| entry.peers.contains(&peer)) {
        if !names.contains(&&entry.peer_row) {
            names.push(&entry.peer_row);
        }
    }
    let log = tempfile::NamedTempFile::new()?;
    let child = command.args(names).stdout(Stdio::piped()).stderr(log.reopen()?).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines().map_while(Result::ok);
    for Line { name, peer, us } in lines.filter_map(|line| serde_json::from_str(&line).ok()) {
        eprintln!("{name}: {peer} {}", duration(us));
        for (_, row) in rows.iter_mut().filter(|(entry, _)| entry.peer_row == name) {
            row.peers_us.insert(peer.clone(), us);
        }
    }
    let status = child.wait()?;
    let log = String::from_utf8_lossy(&std::fs::read(log.path())?).into_owned();
    ensure!(status.success(), "{} ({status})", log.trim_end().lines().last().unwrap_or("it printed nothing"));
    Ok(())
}
