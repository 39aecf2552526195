//! `gpu-jit build`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::Report;
use crate::subject::Choices;

#[derive(clap::Args)]
pub struct Build {
    /// A graph file
    graph: PathBuf,
    /// sm_80, sm_90, x86-64-v3, aarch64, ... [default: that of the best device]
    #[arg(long)]
    target: Option<String>,
    /// The module's folder [default: GRAPH's name and the target, in the current folder]
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    #[command(flatten)]
    choices: Choices,
}

impl Build {
    pub fn execute(self) -> Result<Report> {
        ensure!(!self.graph.is_dir(), "{} is a folder, and `build` takes a graph file", self.graph.display());
        let module = self.choices.compile(&self.graph, self.target.as_deref())?;
        let stem = self.graph.file_stem().unwrap_or_default().to_string_lossy();
        let path = self.output.unwrap_or_else(|| format!("{stem}-{}", module.target()).into());
        module.save(&path)?;
        let mut json = crate::show::describe(&module);
        json["path"] = path.to_string_lossy().into();
        Ok(Report { text: format!("{module}\nwrote {}", path.display()), json })
    }
}
