//! What the passes give: steps in order, and their buffers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::expr::Expr;
use crate::graph::{Attend, Custom, ValueId, Window};
use crate::kernel::{BufferId, Kernel};

/// What the passes need to know of a target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traits {
    /// The number of rows that keeps the whole device busy. A long reduction with fewer is not fused
    /// with its consumers, so that an engine can split it.
    pub busy_rows: i64,
    /// Whether a convolution's padding is written to memory first, so that its loads have no masks.
    pub pads_convolutions: bool,
}

/// Whose memory a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Home {
    Input(u32),
    Output(u32),
    /// Part of the planned workspace, aligned to 256 bytes.
    Workspace,
    /// Computed from `Role::Constant` inputs alone, with no symbols, and kept between calls for as
    /// long as those are the same storage at the same version. Aligned to 256 bytes. A call that
    /// writes one writes only such buffers, and reads only those and constant inputs.
    Derived,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Buffer {
    pub dtype: DType,
    pub elements: Expr,
    pub home: Home,
    /// Whether it is `Derived`, or a constant input.
    pub constant: bool,
}

/// A tensor within a buffer. Strides and offset count elements; a stride may be 0 but is never negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Strided {
    pub buffer: BufferId,
    pub dtype: DType,
    pub offset: Expr,
    pub shape: Vec<Expr>,
    pub strides: Vec<Expr>,
}

/// The operands of the convolution that a kernel's `Dot` is, for a library that takes it whole. That
/// kernel's parallel axes are exactly: batch, group, channel within the group, height and width.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub x: Strided,
    pub w: Strided,
    pub window: Window,
    /// The type that the graph gives the sums, in which they may be stored before the rest of the kernel.
    pub result: DType,
}

/// As `Op::Attention`. The last axis of `out` has stride 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Attention {
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    pub mask: Option<Strided>,
    pub out: Strided,
    pub options: Attend,
}

/// Work that runs in order along the last axis of each tensor. Their other axes have equal sizes,
/// and each point of those is independent.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Lines {
    /// Sums in the compute type.
    Cumsum {
        x: Strided,
        out: Strided,
    },
    /// `out` already holds the base.
    Scatter {
        indices: Strided,
        source: Strided,
        out: Strided,
        add: bool,
    },
    TopK {
        x: Strided,
        values: Strided,
        indices: Strided,
        largest: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    /// Pointwise work, reductions, or a matmul with what is fused before and after it.
    Fused(Kernel),
    /// The kernel alone says it all; the operands are there for libraries.
    Conv(Kernel, Box<Convolution>),
    Attention(Box<Attention>),
    Lines(Box<Lines>),
    /// Each tensor is a whole, contiguous buffer.
    Custom {
        custom: Arc<Custom>,
        operands: Vec<Strided>,
        results: Vec<Strided>,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// Its main operations, as a C identifier: `matmul_add_gelu`.
    pub name: String,
    pub work: Work,
    /// The values of the user's graph that it computes, views aside.
    pub values: Vec<ValueId>,
}

/// A step whose results are `Home::Derived` runs only when those are missing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
}

impl Work {
    /// The tensors of work that is not a kernel: those read, and those written.
    pub fn tensors(&self) -> (Vec<&Strided>, Vec<&Strided>) {
        match self {
            Self::Fused(_) | Self::Conv(..) => (Vec::new(), Vec::new()),
            Self::Attention(a) => ([&a.q, &a.k, &a.v].into_iter().chain(&a.mask).collect(), vec![&a.out]),
            Self::Lines(lines) => match &**lines {
                Lines::Cumsum { x, out } => (vec![x], vec![out]),
                Lines::Scatter { indices, source, out, .. } => (vec![indices, source, out], vec![out]),
                Lines::TopK { x, values, indices, .. } => (vec![x], vec![values, indices]),
            },
            Self::Custom { operands, results, .. } => (operands.iter().collect(), results.iter().collect()),
        }
    }

    /// The tensors of [`Self::tensors`], each once, with those that are only read first.
    pub fn tensors_mut(&mut self) -> Vec<&mut Strided> {
        match self {
            Self::Fused(_) | Self::Conv(..) => Vec::new(),
            Self::Attention(a) => {
                [&mut a.q, &mut a.k, &mut a.v].into_iter().chain(&mut a.mask).chain([&mut a.out]).collect()
            }
            Self::Lines(lines) => match &mut **lines {
                Lines::Cumsum { x, out } => vec![x, out],
                Lines::Scatter { indices, source, out, .. } => vec![indices, source, out],
                Lines::TopK { x, values, indices, .. } => vec![x, values, indices],
            },
            Self::Custom { operands, results, .. } => operands.iter_mut().chain(results).collect(),
        }
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        match self {
            Self::Fused(kernel) | Self::Conv(kernel, _) => Some(kernel),
            _ => None,
        }
    }

    /// The buffers that it reads, with repeats.
    pub fn reads(&self) -> Vec<BufferId> {
        match self.kernel() {
            Some(kernel) => kernel.loads().map(|from| from.buffer).collect(),
            None => self.tensors().0.iter().map(|tensor| tensor.buffer).collect(),
        }
    }

    /// The buffers that it writes, with repeats.
    pub fn writes(&self) -> Vec<BufferId> {
        match self.kernel() {
            Some(kernel) => kernel.stores.iter().map(|store| store.to.buffer).collect(),
            None => self.tensors().1.iter().map(|tensor| tensor.buffer).collect(),
        }
    }
}
