//! The GPU that code is built for, and building it with NVRTC.

use super::api::cublaslt::CublasLt;
use super::api::cudnn::Cudnn;
use super::api::nvrtc::Nvrtc;
use super::emit::PRELUDE;
use super::engines::{self, Request};
use super::run::{Context, Gpu};
use crate::backend::{Candidate, Compiler};
use crate::compile::{Buffer, Step, Traits};
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::module::{Artifact, Source, balance, in_parallel};
use crate::options::{Heur, Options};

/// The compute capabilities that can be named, each with the multiprocessors of a typical card.
const TARGETS: [(u32, i64); 11] = [
    (75, 40),
    (80, 108),
    (86, 72),
    (87, 16),
    (89, 128),
    (90, 132),
    (100, 148),
    (103, 148),
    (110, 20),
    (120, 170),
    (121, 48),
];

pub(super) struct Target {
    name: String,
    /// The compute capability: 90 for 9.0.
    pub arch: u32,
    pub multiprocessors: i64,
    /// The GPU itself. Without it, libraries are taken to be there, and are asked when the plan loads.
    pub context: Option<&'static Context>,
}

impl Target {
    pub fn of(gpu: &Gpu) -> Self {
        let &Gpu { arch, multiprocessors, context, .. } = gpu;
        Self { name: format!("sm_{arch}"), arch, multiprocessors, context: Some(context) }
    }

    pub fn named(name: &str) -> Result<Self> {
        let all = TARGETS.map(|(arch, multiprocessors)| Self {
            name: format!("sm_{arch}"),
            arch,
            multiprocessors,
            context: None,
        });
        let names = all.each_ref().map(|target| &*target.name).join(", ");
        let found = all.into_iter().find(|target| target.name == name);
        found.ok_or_else(|| err!(Argument, "`{name}` is not a CUDA target: write one of {names}"))
    }

    pub fn has_tensor_cores_for(&self, dtype: DType) -> bool {
        dtype == DType::F16 || (dtype == DType::BF16 && self.arch >= 80)
    }
}

impl Compiler for Target {
    fn target(&self) -> &str {
        &self.name
    }

    fn toolchain(&self) -> String {
        let nvrtc = Nvrtc::get().ok().map(Nvrtc::version);
        let libraries =
            self.context.map(|_| (CublasLt::get().ok().map(CublasLt::version), Cudnn::get().ok().map(Cudnn::version)));
        format!("{} multiprocessors, NVRTC {nvrtc:?}, cuBLASLt and cuDNN {libraries:?}", self.multiprocessors)
    }

    fn traits(&self) -> Traits {
        Traits { busy_rows: self.multiprocessors / 2, pads_convolutions: false }
    }

    fn candidates(&self, step: &Step, buffers: &[Buffer], mode: Heur, options: &Options) -> Vec<Candidate> {
        engines::candidates(Request { target: self, name: &step.name, buffers, mode, options }, &step.work)
    }

    fn compile(&self, sources: &[Source]) -> Result<Vec<Artifact>> {
        let nvrtc = Nvrtc::get()?;
        // No contraction: a value that a later pass computes again must have the same bits.
        let options =
            [&format!("--gpu-architecture={}", self.name), "--std=c++17", "--fmad=false", "-w"].map(String::from);
        // A user's source is compiled by itself, so that its names cannot meet ours or another's.
        let (users, ours): (Vec<_>, Vec<_>) = sources.iter().partition(|source| engines::is_custom(source));
        let mut groups = balance(ours, std::thread::available_parallelism().map_or(1, usize::from));
        groups.extend(users.into_iter().map(|source| vec![source]));
        in_parallel(&groups, |group| {
            let prelude = if engines::is_custom(group[0]) { "" } else { PRELUDE };
            let source = group.iter().fold(prelude.to_owned(), |text, source| text + "\n" + &source.text);
            let binary = nvrtc.compile(&source, &options)?;
            Ok(Artifact { functions: group.iter().map(|source| source.name.clone()).collect(), source, binary })
        })
    }
}
