//! `gpu-jit doctor`.

use gpu_jit::{Device, DiskCache, Result};
use serde_json::{Value, json};

use crate::Report;

/// Nothing that is missing is a failure, since plans run with none of it.
pub fn report() -> Report {
    let mut devices = vec![("cpu".to_owned(), Ok(Device::cpu().describe()))];
    for ordinal in 0.. {
        match Device::cuda(ordinal) {
            Ok(gpu) => devices.push((gpu.to_string(), Ok(gpu.describe()))),
            Err(error) => {
                devices.extend((ordinal == 0).then(|| ("cuda".to_owned(), Err(error))));
                break;
            }
        }
    }
    let libraries: Vec<_> = gpu_jit::libraries().into_iter().map(|(name, found)| (name.to_owned(), found)).collect();
    let cache =
        DiskCache::current().map_or_else(|| Ok("off".into()), |cache| cache.check().and_then(|()| summary(&cache)));
    let (cache, best, version) = ([("disk".to_owned(), cache)], Device::best(), env!("CARGO_PKG_VERSION"));

    let mut text = format!("gpu-jit {version}; the best device is {best}, for the target {}\n", best.target());
    let mut json = json!({ "version": version, "best_device": best.to_string(), "target": best.target() });
    for (section, findings) in [("devices", &devices[..]), ("libraries", &libraries), ("cache", &cache)] {
        text += &format!("\n{section}\n");
        for (name, finding) in findings {
            text += &format!("  {:<3} {name:<12} {}\n", if finding.is_ok() { "ok" } else { "no" }, detail(finding));
        }
        let entry = |(name, finding): &(String, Result<String>)| json!({ "name": name, "ok": finding.is_ok(), "detail": detail(finding) });
        json[section] = findings.iter().map(entry).collect::<Value>();
    }
    Report { text, json }
}

fn detail(finding: &Result<String>) -> String {
    finding.clone().unwrap_or_else(|error| error.to_string())
}

fn summary(cache: &DiskCache) -> Result<String> {
    Ok(crate::cache::summary(cache, &cache.entries()?))
}
