//! A module's `manifest.json`, and the checks that make one safe to look at.

use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Build, Call};
use crate::compile::Home;
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::expr::Expr;
use crate::graph::{Ir, Role, Signature, Symbol};

const FORMAT: u32 = 1;

#[derive(Serialize)]
struct Written<'a> {
    format: u32,
    version: &'a str,
    name: &'a str,
    target: &'a str,
    functions: Vec<Prototype>,
    artifacts: Vec<&'a [String]>,
    graph: &'a Ir,
    build: &'a Build,
}

/// What is read back. The rest follows from it, and is there for other tools.
#[derive(Deserialize)]
pub(super) struct Manifest<'a> {
    /// The functions in each artifact.
    pub artifacts: Vec<Vec<String>>,
    /// Not parsed, since a hit in the disk cache has the graph already.
    #[serde(borrow)]
    pub graph: &'a RawValue,
    pub build: Build,
}

/// The fields that every format has.
#[derive(Deserialize)]
pub(super) struct Header {
    format: u32,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub target: String,
}

pub(super) fn write(ir: &Ir, build: &Build) -> Result<Vec<u8>> {
    let written = Written {
        format: FORMAT,
        version: env!("CARGO_PKG_VERSION"),
        name: &ir.name,
        target: &build.target,
        functions: build.functions(&ir.signature).map(|(_, prototype)| prototype).collect(),
        artifacts: build.artifacts.iter().map(|artifact| &artifact.functions[..]).collect(),
        graph: ir,
        build,
    };
    serde_json::to_vec(&written).map_err(|error| err!(Format, "cannot write the manifest: {error}"))
}

pub(super) fn read(bytes: &[u8]) -> Result<Manifest<'_>> {
    let damaged = |error| err!(Format, "its manifest is damaged: {error}");
    match serde_json::from_slice::<Header>(bytes).map_err(damaged)?.format {
        FORMAT => serde_json::from_slice(bytes).map_err(damaged),
        other => Err(err!(Format, "it has format {other}, and this version of gpu-jit reads format {FORMAT}")),
    }
}

impl Build {
    /// Checks that every index in it is within what it indexes, and that its buffers are the graph's.
    pub fn verify(&self, ir: &Ir) -> Result<()> {
        let check = |holds: bool, what: &str| {
            if holds { Ok(()) } else { Err(err!(Format, "its manifest is damaged: {what} do not fit the rest")) }
        };
        let Signature { inputs, outputs, .. } = &ir.signature;
        let homes = (0..inputs.len() as u32).map(Home::Input).chain((0..outputs.len() as u32).map(Home::Output));
        let (bound, own) = self.buffers.split_at((inputs.len() + outputs.len()).min(self.buffers.len()));
        check(bound.iter().map(|buffer| buffer.home).eq(homes), "the inputs and outputs")?;
        check(own.iter().all(|buffer| matches!(buffer.home, Home::Workspace | Home::Derived)), "the buffers")?;
        let args = || self.calls.iter().flat_map(|call| &call.args);
        check(args().all(|arg| arg.buffer.index() < self.buffers.len()), "the calls' arguments")?;
        let is_read_only = |at: usize| inputs.get(at).is_some_and(|input| input.role != Role::State);
        check(!args().any(|arg| arg.writes && is_read_only(arg.buffer.index())), "the calls' writes")?;
        let is_constant = |at: usize| self.buffers[at].home == Home::Derived || is_read_only(at);
        let constant =
            |calls: &[Call]| calls.iter().flat_map(|call| &call.args).all(|arg| is_constant(arg.buffer.index()));
        check(self.calls.get(..self.setup).is_some_and(constant), "the calls that prepare constants")?;
        check(self.closures.iter().all(|&(call, _)| call < self.calls.len()), "the closures")?;
        self.steps.iter().try_for_each(|step| {
            let values = step.values.iter().all(|value| value.index() < ir.value_count());
            let calls = step.calls.start >= self.setup && self.calls.get(step.calls.clone()).is_some();
            check(values && calls && step.chosen < step.candidates.len(), "the steps")
        })
    }

    /// The first call of each function, and what it takes. A routine that is not generated is another
    /// function for each way that it is set up: `gemm`, `gemm.1`.
    pub fn functions<'a>(&'a self, signature: &'a Signature) -> impl Iterator<Item = (usize, Prototype)> + 'a {
        let generated: FxHashSet<_> = self.artifacts.iter().flat_map(|artifact| &artifact.functions).collect();
        let (mut seen, mut counts) = (FxHashSet::default(), FxHashMap::<_, usize>::default());
        let is_new = move |&(_, call): &(usize, &'a Call)| {
            seen.insert((&call.name, (!generated.contains(&call.name)).then_some(&call.spec)))
        };
        self.calls.iter().enumerate().filter(is_new).map(move |(at, call)| {
            let earlier = *counts.entry(&call.name).and_modify(|count| *count += 1).or_default();
            let name = if earlier == 0 { call.name.clone() } else { format!("{}.{earlier}", call.name) };
            let tensors = call.buffers().into_iter().map(|(buffer, writes)| {
                let buffer = &self.buffers[buffer];
                Formal::Tensor { dtype: buffer.dtype, elements: buffer.elements.clone(), writes }
            });
            let scalars = signature.symbols.iter().enumerate().map(|(at, symbol)| match symbol {
                Symbol::Scalar { dtype, .. } => Formal::Scalar { name: format!("s{at}"), dtype: *dtype },
                _ => Formal::Scalar { name: format!("s{at}"), dtype: DType::I64 },
            });
            (at, Prototype { name, parameters: tensors.chain(scalars).collect(), returns: "void" })
        })
    }
}

impl Call {
    /// Each buffer that it is given, once and in order, and whether it writes that.
    pub fn buffers(&self) -> Vec<(usize, bool)> {
        let mut seen = FxHashSet::default();
        let written: FxHashSet<_> = self.args.iter().filter(|arg| arg.writes).map(|arg| arg.buffer).collect();
        let distinct = self.args.iter().filter(|arg| seen.insert(arg.buffer));
        distinct.map(|arg| (arg.buffer.index(), written.contains(&arg.buffer))).collect()
    }
}

/// The name and the parameters of one function of a module: its tensors, and then the plan's symbols.
#[derive(Clone, Debug, Serialize)]
pub struct Prototype {
    name: String,
    pub(crate) parameters: Vec<Formal>,
    returns: &'static str,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Formal {
    Tensor { dtype: DType, elements: Expr, writes: bool },
    Scalar { name: String, dtype: DType },
}

impl Prototype {
    /// The function's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Prototype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |formal: &Formal| match formal {
            Formal::Tensor { dtype, elements, writes } => {
                format!("{}{dtype}[{elements}]", if *writes { "mut " } else { "" })
            }
            Formal::Scalar { name, dtype } => format!("{name}: {dtype}"),
        };
        write!(f, "{}({})", self.name, self.parameters.iter().map(show).collect::<Vec<_>>().join(", "))
    }
}
