//! `gpu-jit cache`.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use gpu_jit::{DiskCache, DiskEntry};
use serde_json::{Value, json};

use crate::Report;

#[derive(clap::Subcommand)]
pub enum Cache {
    /// List the entries, the one that was used last first
    List,
    /// Remove the entries that were used longest ago, down to a size
    Prune {
        /// The size to leave, in MiB [default: the cache's cap]
        #[arg(long, value_name = "N")]
        max_mb: Option<u64>,
    },
    /// Remove every entry
    Clear,
}

impl Cache {
    pub fn execute(self) -> Result<Report> {
        let cache =
            DiskCache::current().context("the disk cache is off: GPU_JIT_CACHE is 0, or there is no home folder")?;
        let removed = match self {
            Self::List => return Ok(list(&cache, &cache.entries()?)),
            Self::Prune { max_mb } => {
                cache.prune(max_mb.map_or(cache.max_bytes(), |size| size.saturating_mul(1 << 20)))?
            }
            Self::Clear => cache.clear()?,
        };
        let left = cache.entries()?;
        Ok(Report {
            text: format!("removed {}\n{}", amount(&removed), summary(&cache, &left)),
            json: json!({
                "removed": removed.len(),
                "removed_bytes": bytes(&removed),
                "left": left.len(),
                "left_bytes": bytes(&left),
            }),
        })
    }
}

fn list(cache: &DiskCache, entries: &[DiskEntry]) -> Report {
    let (mut text, mut rows) = (String::new(), Vec::<Value>::new());
    for entry @ DiskEntry { path, bytes, used, .. } in entries {
        let (name, target) = entry.name_and_target().unzip();
        let age = match used.elapsed().unwrap_or_default().as_secs() {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds / 60),
            seconds @ ..172_800 => format!("{} h", seconds / 3600),
            seconds => format!("{} days", seconds / 86_400),
        };
        let (shown, machine) =
            (name.as_deref().unwrap_or("(damaged)").escape_debug().to_string(), target.as_deref().unwrap_or(""));
        text += &format!("{shown:<24} {machine:<10} {:>9} {age:>8} ago  {}\n", size(*bytes), path.display());
        let used = used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        rows.push(
            json!({ "name": name, "target": target, "bytes": bytes, "used": used, "path": path.to_string_lossy() }),
        );
    }
    Report { text: text + &summary(cache, entries), json: rows.into() }
}

pub fn summary(cache: &DiskCache, entries: &[DiskEntry]) -> String {
    format!("{} holds {}, of at most {}", cache.folder().display(), amount(entries), size(cache.max_bytes()))
}

fn amount(entries: &[DiskEntry]) -> String {
    format!("{} {} ({})", entries.len(), if entries.len() == 1 { "entry" } else { "entries" }, size(bytes(entries)))
}

fn bytes(entries: &[DiskEntry]) -> u64 {
    entries.iter().map(|entry| entry.bytes).sum()
}

fn size(bytes: u64) -> String {
    if bytes < 1 << 20 {
        format!("{} KiB", bytes.div_ceil(1024))
    } else {
        format!("{:.1} MiB", bytes as f64 / 1048576.0)
    }
}
