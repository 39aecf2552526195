//! `gpu-jit run`.

use std::path::PathBuf;

use anyhow::Result;
use gpu_jit::{Safetensors, Tensor};
use serde_json::{Value, json};

use crate::Report;
use crate::inputs::{Inputs, Scalars, distinct};
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    subject: Subject,
    /// The inputs, by name. Only a graph that has none may leave it out
    #[arg(long, value_name = "IN.safetensors")]
    inputs: Option<PathBuf>,
    /// Where to write the outputs, and the inputs that the graph updates
    #[arg(long, value_name = "OUT.safetensors")]
    outputs: PathBuf,
    #[command(flatten)]
    scalars: Scalars,
}

impl Run {
    pub fn execute(self) -> Result<Report> {
        let plan = self.subject.plan()?;
        if let (None, Some(first)) = (&self.inputs, plan.inputs().first()) {
            anyhow::bail!("the graph has the input {first}: pass --inputs");
        }
        let (outputs, mut inputs) = (plan.outputs(), Inputs::gather(&plan, self.inputs.as_deref(), &self.scalars)?);
        distinct(outputs.iter().chain(plan.inputs().iter().filter(|input| input.is_state())))?;
        let results = inputs.bind(&plan).run()?;
        let state = inputs.tensors.iter().filter(|(input, _)| input.is_state()).map(|(input, tensor)| (input, tensor));
        let written: Vec<_> =
            outputs.iter().zip(&results).chain(state).map(|(it, tensor)| (it.name(), tensor)).collect();
        Safetensors::save(&self.outputs, written.iter().copied())?;

        let line = |(name, it): &(&str, &Tensor)| format!("\n  {name}: {}{:?}", it.dtype(), it.shape());
        let entry = |(name, it): &(&str, &Tensor)| json!({ "name": name, "dtype": it.dtype().to_string(), "shape": it.shape() });
        let (device, lines) = (plan.device().to_string(), written.iter().map(line).collect::<String>());
        Ok(Report {
            text: format!("ran `{}` on {device}, and wrote {}{lines}", plan.name(), self.outputs.display()),
            json: json!({ "name": plan.name(), "device": device, "outputs": written.iter().map(entry).collect::<Value>() }),
        })
    }
}
