//! `gpu-jit show`.

use std::io::{IsTerminal, stdout};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::ColorChoice;
use gpu_jit::{Candidate, Module, Parameter, Step};
use serde_json::{Value, json};

use crate::Report;
use crate::subject::Choices;

#[derive(clap::Args)]
pub struct Show {
    /// A graph file, or a module's folder. None of its code is run
    #[arg(value_name = "GRAPH|MODULE")]
    path: PathBuf,
    /// What to compile a graph for [default: the target of the best device]
    #[arg(long)]
    target: Option<String>,
    #[command(flatten)]
    choices: Choices,
    /// Print only the steps, with every candidate of each
    #[arg(long, group = "part")]
    steps: bool,
    /// Print only the generated source
    #[arg(long, group = "part")]
    source: bool,
    /// Draw the graph, with a box round each step, to FILE or else to standard output
    #[arg(long, group = "part", value_name = "FILE")]
    svg: Option<Option<PathBuf>>,
    /// When to colour the source
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

impl Show {
    pub fn execute(self) -> Result<Report> {
        let module = if self.path.is_dir() {
            self.choices.open(&self.path, self.target.is_some())?
        } else {
            self.choices.compile(&self.path, self.target.as_deref())?
        };
        let mut json = describe(&module);
        let text = match &self.svg {
            Some(Some(path)) => {
                fs::write(path, module.to_svg()).with_context(|| format!("cannot write {}", path.display()))?;
                format!("wrote {}", path.display())
            }
            Some(None) => {
                json["svg"] = module.to_svg().into();
                module.to_svg()
            }
            None if self.steps => format!("{module:#}"),
            None => {
                json["source"] = module.source().into();
                let source = if self.is_colored() { module.colored_source() } else { module.source() };
                if self.source { source } else { format!("{module}\n\n{source}") }
            }
        };
        Ok(Report { text, json })
    }

    fn is_colored(&self) -> bool {
        let wanted = || stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        self.color == ColorChoice::Always || (self.color == ColorChoice::Auto && wanted())
    }
}

pub fn describe(module: &Module) -> Value {
    let parameters = |list: Vec<Parameter>| list.iter().map(parameter).collect::<Value>();
    json!({
        "name": module.name(),
        "target": module.target(),
        "inputs": parameters(module.inputs()),
        "scalars": parameters(module.scalars()),
        "outputs": parameters(module.outputs()),
        "steps": module.steps().iter().map(step).collect::<Value>(),
        "functions": module.functions(),
    })
}

fn parameter(it: &Parameter) -> Value {
    json!({ "name": it.name(), "dtype": it.dtype().to_string(), "shape": it.shape(), "state": it.is_state() })
}

fn step(it: &Step) -> Value {
    json!({
        "name": it.name(),
        "engine": it.chosen().engine(),
        "kernels": it.kernel_count(),
        "chosen": it.chosen_index(),
        "candidates": it.candidates().iter().map(candidate).collect::<Value>(),
    })
}

fn candidate(it: &Candidate) -> Value {
    json!({
        "engine": it.engine(),
        "detail": it.detail(),
        "mode": it.mode().to_string(),
        "deterministic": it.is_deterministic(),
        "workspace_bytes": it.workspace_size(),
        "refusal": it.refusal(),
        "ms": it.time_ms(),
    })
}
