//! `gpu-jit profile`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gpu_jit::{Plan, StepTime, Timing};
use serde_json::{Value, json};

use crate::Report;
use crate::inputs::{Inputs, Scalars};
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Profile {
    #[command(flatten)]
    subject: Subject,
    /// The inputs, by name [default: made-up values, where the sizes are fixed]
    #[arg(long, value_name = "IN.safetensors")]
    inputs: Option<PathBuf>,
    #[command(flatten)]
    scalars: Scalars,
    /// Executions before any is timed
    #[arg(long, value_name = "N", default_value_t = Timing::default().warmup)]
    warmup: usize,
    /// Executions in one repeat
    #[arg(long, value_name = "N", default_value_t = Timing::default().number)]
    number: usize,
    /// Timings, with a synchronisation around each
    #[arg(long, value_name = "N", default_value_t = Timing::default().repeat)]
    repeat: usize,
    /// Write the steps as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl Profile {
    pub fn execute(self) -> Result<Report> {
        let (plan, timing) =
            (self.subject.plan()?, Timing { warmup: self.warmup, number: self.number, repeat: self.repeat });
        let mut inputs = Inputs::gather(&plan, self.inputs.as_deref(), &self.scalars)?;
        let mut outputs = Vec::new();
        let mut binding = inputs.bind(&plan);
        for output in plan.outputs() {
            outputs.push((output.uid(), binding.empty(output.uid())?));
        }
        let mut bound =
            outputs.iter_mut().fold(binding, |binding, (uid, tensor)| binding.output(*uid, tensor)).prepare()?;
        let (times, table) = (bound.profile(timing)?, bound.profile_steps(timing)?);
        if let Some(path) = &self.trace {
            fs::write(path, trace(&plan, &table.steps).to_string())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }

        let mut sorted = times.clone();
        sorted.sort_by(f64::total_cmp);
        let (least, median, most) = (sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]);
        let (name, device) = (plan.name(), plan.device());
        let whole = format!("median {median:.4} ms, from {least:.4} to {most:.4} in {} repeats", times.len());
        Ok(Report {
            text: format!("`{name}` on {}: {whole}\n\n{table}", device.describe()),
            json: json!({
                "name": name,
                "device": device.to_string(),
                "ms": times,
                "median_ms": median,
                "steps": table.steps.iter().map(row).collect::<Value>(),
            }),
        })
    }
}

fn row(it: &StepTime) -> Value {
    json!({
        "step": it.step,
        "name": it.name,
        "engine": it.engine,
        "ms": it.ms,
        "bytes": it.bytes,
        "flops": it.flops,
        "gb_per_s": it.gb_per_s(),
        "gflop_per_s": it.gflop_per_s(),
    })
}

/// The steps end to end, each at its median time, in Chrome's trace event format. That counts microseconds.
fn trace(plan: &Plan, steps: &[StepTime]) -> Value {
    let label = |kind, name: &str| json!({ "ph": "M", "pid": 1, "tid": 1, "name": kind, "args": { "name": name } });
    let mut events = vec![label("process_name", &plan.device().describe()), label("thread_name", plan.name())];
    // Perfetto rounds to nanoseconds, so a gap of two keeps the slices apart.
    let mut start = 0;
    for step in steps {
        let length = (step.ms * 1e6) as u64;
        let (ts, dur) = (start as f64 / 1e3, length as f64 / 1e3);
        events.push(json!({ "ph": "X", "pid": 1, "tid": 1, "name": step.name, "cat": step.engine, "ts": ts, "dur": dur, "args": row(step) }));
        start += length + 2;
    }
    json!({ "traceEvents": events, "displayTimeUnit": "ns" })
}
