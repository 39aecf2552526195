//! The models that the examples run, written against gpu-jit's public API, and what it takes to load them.

pub mod bert;
mod checkpoint;
pub mod dialogue;
mod hub;
pub mod llama;
pub mod matrix;
pub mod picture;
mod random;
pub mod reference;
pub mod resnet;
mod sampler;

use std::process::ExitCode;

pub use checkpoint::{Checkpoint, Source};
pub use hub::Repo;
pub use random::Random;
pub use sampler::Sampler;

/// Ends an example: an error becomes one line that names each cause.
pub fn finish(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {}", format!("{error:#}").replace('\n', " "));
    ExitCode::FAILURE
}

/// What a `#[gpu_jit]` function has built so far, by the end of its path.
pub fn built(function: &str) -> anyhow::Result<gpu_jit::cache::CacheInfo> {
    gpu_jit::cache::find(function).ok_or_else(|| anyhow::anyhow!("{function} has not run"))
}

/// The plan that a `#[gpu_jit]` function built last.
pub fn newest_plan(function: &str) -> anyhow::Result<gpu_jit::Plan> {
    built(function)?.plans().pop().ok_or_else(|| anyhow::anyhow!("{function} has no plan"))
}
