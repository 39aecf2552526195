//! The clocks. They match those of the peers' scripts.

use std::time::Instant;

use anyhow::Result;

/// The microseconds of one call, and its result.
pub fn once<T>(call: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    let result = call()?;
    Ok((start.elapsed().as_secs_f64() * 1e6, result))
}

/// The median microseconds of at least 25 calls and half a second, after three to warm up.
pub fn typical<T>(mut call: impl FnMut() -> Result<T>) -> Result<f64> {
    (0..3).try_for_each(|_| call().map(drop))?;
    let (mut samples, mut total) = (Vec::new(), 0.0);
    while samples.len() < 25 || total < 5e5 {
        let (us, _) = once(&mut call)?;
        samples.push(us);
        total += us;
    }
    Ok(median(samples))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}
