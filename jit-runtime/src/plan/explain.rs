//! A plan's printed form.

use std::fmt;

use super::{Parameter, Plan};
use crate::module::Step;

/// A line a step, and one for each candidate that was refused; with `{:#}`, for every candidate.
pub(super) fn write_steps(f: &mut fmt::Formatter<'_>, steps: &[Step]) -> fmt::Result {
    for (place, step) in steps.iter().enumerate() {
        let folded = if step.kernel_count() == 0 { ", once" } else { "" };
        write!(f, "\n  step {place}: {}{folded}: {}", step.name, step.chosen())?;
        for (at, candidate) in step.candidates.iter().enumerate() {
            if f.alternate() || candidate.refusal.is_some() {
                write!(f, "\n    {} {at}: {candidate}", if at == step.chosen { '*' } else { ' ' })?;
            }
        }
    }
    Ok(())
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels = self.kernel_count();
        let plural = if kernels == 1 { "" } else { "s" };
        write!(f, "plan `{}` on {}: {kernels} kernel{plural}, ", self.name(), self.device().describe())?;
        match self.workspace_size() {
            Ok(bytes) => write!(f, "a workspace of {bytes} bytes")?,
            Err(_) => f.write_str("a dynamic workspace")?,
        }
        for (kind, parameters) in [("inputs", self.inputs()), ("scalars", self.scalars()), ("outputs", self.outputs())]
        {
            let shown = if f.alternate() { parameters.len() } else { parameters.len().min(8) };
            if shown > 0 {
                let list: Vec<_> = parameters[..shown].iter().map(Parameter::to_string).collect();
                write!(f, "\n  {kind}: {}", list.join(", "))?;
            }
            if shown < parameters.len() {
                write!(f, ", and {} more", parameters.len() - shown)?;
            }
        }
        write_steps(f, self.steps())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan(`{}` on {})", self.name(), self.device())
    }
}
