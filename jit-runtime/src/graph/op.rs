//! The closed set of operations.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Binary, Reduction, Unary};
use crate::dtype::Scalar;
use crate::error::Result;
use crate::expr::Expr;

/// What a node does. Nothing is implicit: operands are already expanded and cast, axes are not
/// negative, and a node's result types hold every size that the operation does not imply.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Op {
    /// The graph's input of this index, before any update.
    Input(u32),
    /// One value in every element. It is held in the result's compute type, so a half one is not rounded.
    Const(Scalar),
    /// An expression's value, as an i64 of rank 0.
    Size(Expr),
    /// The run-time scalar in this symbol, of rank 0: an i64, or an f64 whose bits the symbol holds.
    Runtime(u32),
    /// 0, 1, 2, ... as i64 of rank 1.
    Iota,
    Unary(Unary),
    Binary(Binary),
    /// `(condition, if true, if false)`.
    Where,
    /// To the result's type, as [`Scalar::cast`] does it. It always rounds, even from a half type to itself.
    Cast,
    /// The sorted `axes` stay, with size 1.
    Reduce {
        op: Reduction,
        axes: Vec<usize>,
    },

    /// The same elements in row-major order.
    Reshape,
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Vec<usize>),
    /// Repeats axes of size 1. The rank stays.
    Expand,
    /// Element `i` along `axis` is the operand's `start + i * step`. A negative step flips.
    Slice {
        axis: usize,
        start: Expr,
        step: i64,
    },
    /// Sliding windows: `axis` counts them, and a new last axis runs within one. Element `(i, j)` is
    /// the operand's `i * step + j * dilation`.
    Unfold {
        axis: usize,
        step: usize,
        dilation: usize,
    },
    /// Element `i` along `axis` is the operand's `i - before`, or what `fill` says outside it. Nothing is cropped.
    Pad {
        axis: usize,
        before: usize,
        fill: Fill,
    },
    Cat {
        axis: usize,
    },
    /// `(source, indices)`, with equal sizes off `axis`; the result has the indices' shape. Indices
    /// are i64, and one that is negative or past the end reads 0.
    Gather {
        axis: usize,
    },

    /// `(base, indices, source)`: a copy of `base` into which `source` is written, or added, in
    /// order along `axis`. Indices are i64 and have the source's shape, which equals the base's off
    /// `axis`. One that is negative or past the end is skipped.
    Scatter {
        axis: usize,
        add: bool,
    },
    /// The running sum. Not for bool.
    Cumsum {
        axis: usize,
    },
    /// Two results, sorted: values, and their i64 indices. NaN is greatest; of equals the first comes first.
    TopK {
        axis: usize,
        largest: bool,
    },

    /// `[.., m, k]` by `[.., k, n]`, with equal batch sizes and one type, not bool. Half operands may give f32.
    Matmul,
    /// `[n, c, h, w]` with `[k, c / groups, r, s]`, of one float type. Half operands may give f32.
    Conv(Window),
    /// `q [b, h, m, d]`, `k [b, g, n, d]` and `v [b, g, n, e]` of one float type, where `g` divides
    /// `h`, give `[b, h, m, e]`. A fourth operand `[b, h, m, n]` is a mask: bool (true is seen) or a
    /// float to add. A row that sees nothing gives 0. Half operands may give f32.
    Attention(Attend),
    /// Floats only.
    Softmax {
        axis: usize,
        log: bool,
    },
    /// `(x, eps)`: `x / sqrt(mean(x * x) + eps)` over the last `axes` axes, after taking the mean
    /// from `x` if `center`. `eps` has rank 0 and the compute type of `x`.
    Norm {
        axes: usize,
        center: bool,
    },

    /// Uniform f32 in `[0, 1)` from an i64 seed of rank 0. `draw` counts the graph's earlier draws,
    /// so that no two are merged and dropping one changes no other.
    Random {
        draw: u32,
    },
    /// `(region, value)` of one type and shape: writes `value` over `region`, which is the input's
    /// latest version or a chain of `Reshape`, `Permute` and `Slice` over it. The result is the whole
    /// input's next version. No later node reads an earlier version, nor a view of one.
    Update {
        input: u32,
    },
    /// A user's kernel. Its operands and results are contiguous.
    Custom(Arc<Custom>),
}

/// What padding holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fill {
    Value(Scalar),
    /// The mirror image about the edge element; each side is shorter than the axis.
    Reflect,
    /// The edge element; the axis is not empty.
    Replicate,
}

/// A convolution's geometry, by height and width.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Window {
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Zeros before and after each axis.
    pub padding: [[usize; 2]; 2],
    pub groups: usize,
}

/// Attention's options.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Attend {
    /// Multiplies the scores.
    pub scale: Scalar,
    /// Query `i` sees key `j` only where `j <= i + causal`.
    pub causal: Option<Expr>,
}

/// A user's CUDA kernel, and what stands in for it on the CPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Custom {
    /// The `extern "C" __global__` function: a C identifier. It takes a pointer for each operand and
    /// result, then a `long long` for each of `scalars`.
    pub name: String,
    pub cuda: String,
    pub grid: [Expr; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub scalars: Vec<Expr>,
    /// Whether the node's last operands, one for each result, are not the kernel's but stand in for its results.
    #[serde(default)]
    pub decomposed: bool,
    #[serde(skip)]
    pub host: Option<HostFn>,
}

/// A user's closure over the bytes of the operands and the zeroed results, and the scalars. Equal by identity.
#[derive(Clone)]
pub(crate) struct HostFn(pub Arc<HostBody>);

pub(crate) type HostBody = dyn Fn(&[&[u8]], &mut [&mut [u8]], &[i64]) -> Result<()> + Send + Sync;

impl PartialEq for HostFn {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for HostFn {}

impl Hash for HostFn {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl fmt::Debug for HostFn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("closure")
    }
}

impl Op {
    /// Whether the result is elements of the one operand, with no arithmetic and no padding.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Expand | Self::Slice { .. } | Self::Unfold { .. })
    }

    /// A short name that is also a C identifier.
    pub fn name(&self) -> String {
        match self {
            Self::Unary(Unary::GeluTanh) => "gelu_tanh".into(),
            Self::Unary(op) => format!("{op:?}").to_lowercase(),
            Self::Binary(op) => format!("{op:?}").to_lowercase(),
            Self::Reduce { op: Reduction::Min, .. } => "amin".into(),
            Self::Reduce { op: Reduction::Max, .. } => "amax".into(),
            Self::Reduce { op, .. } => format!("{op:?}").to_lowercase(),
            Self::Softmax { log: true, .. } => "log_softmax".into(),
            Self::Norm { center: true, .. } => "layer_norm".into(),
            Self::Norm { center: false, .. } => "rms_norm".into(),
            Self::Custom(custom) => custom.name.clone(),
            other => {
                format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect::<String>().to_lowercase()
            }
        }
    }
}
