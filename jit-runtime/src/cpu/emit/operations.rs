//! The C for each operation on whole vectors. `math.h` holds the functions that it names.

use crate::dtype::{DType, Scalar};
use crate::graph::{Binary, Op, Reduction, Unary};
use crate::kernel::{Code, Instr, Val};

/// The C type of the lanes that hold a type.
pub(super) fn lane_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::U8 | DType::I8 => "i32",
        _ => dtype.compute().name(),
    }
}

pub(super) fn constant(value: Scalar, dtype: DType) -> String {
    let lane = match (value, dtype) {
        (Scalar::Float(value), DType::F64) => format!("f64_of({:#x}ull) /* {value:?} */", value.to_bits()),
        (Scalar::Float(value), _) if (value as f32).is_finite() => format!("{:?}f", value as f32),
        (Scalar::Float(value), _) => format!("f32_of({:#x}) /* {value} */", (value as f32).to_bits()),
        (Scalar::Int(value), DType::Bool) => (-value).to_string(),
        (Scalar::Int(i64::MIN), _) => "1ull << 63".into(),
        (Scalar::Int(value), _) => value.to_string(),
    };
    format!("splat_{}({lane})", lane_type(dtype))
}

/// Brings a result that was computed in wider lanes back into its type's range.
fn wrapped(value: String, dtype: DType) -> String {
    match dtype {
        DType::U8 => format!("({value}) & 255"),
        DType::I8 => format!("({value}) << 24 >> 24"),
        _ => value,
    }
}

pub(super) fn unary(op: Unary, dtype: DType, Val(a): Val) -> String {
    let value = match op {
        Unary::Neg => format!("-v{a}"),
        Unary::Not => format!("~v{a}"),
        _ => format!("{}_{}(v{a})", Op::Unary(op).name(), lane_type(dtype)),
    };
    wrapped(value, dtype)
}

/// `dtype` is the operands'.
pub(super) fn binary(op: Binary, dtype: DType, Val(a): Val, Val(b): Val) -> String {
    let infix = |symbol| format!("v{a} {symbol} v{b}");
    let value = match (op, dtype) {
        // True is -1, which turns the order round.
        (Binary::Lt, DType::Bool) => infix(">"),
        (Binary::Le, DType::Bool) => infix(">="),
        (Binary::And, _) | (Binary::Min, DType::Bool) => infix("&"),
        (Binary::Or, _) | (Binary::Max, DType::Bool) => infix("|"),
        (Binary::Add, _) => infix("+"),
        (Binary::Sub, _) => infix("-"),
        (Binary::Mul, _) => infix("*"),
        (Binary::Div, DType::F32 | DType::F64) => infix("/"),
        (Binary::Xor, _) => infix("^"),
        (Binary::Eq, _) => infix("=="),
        (Binary::Ne, _) => infix("!="),
        (Binary::Lt, _) => infix("<"),
        (Binary::Le, _) => infix("<="),
        _ => format!("{}_{}(v{a}, v{b})", Op::Binary(op).name(), lane_type(dtype)),
    };
    match op {
        _ if op.is_comparison() => format!("MASK({value})"),
        Binary::Shr => value,
        _ => wrapped(value, dtype),
    }
}

pub(super) fn cast(from: DType, to: DType, Val(a): Val) -> String {
    let ty = lane_type(to);
    let plain = if from == DType::Bool { format!("CONVERT(-v{a}, v{ty})") } else { format!("CONVERT(v{a}, v{ty})") };
    match to {
        DType::Bool => format!("MASK(v{a} != 0)"),
        DType::F16 | DType::BF16 => format!("from_{to}(to_{to}({plain}))"),
        _ if from.is_float() && !to.is_float() => {
            let high = to.range().1.as_i64();
            let low = if to.range().0.as_i64() < 0 { format!("~{high}ll") } else { "0".into() };
            format!("LANES(v{ty}, saturated(v{a}[l], {low}, {high}ll))")
        }
        _ => wrapped(plain, to),
    }
}

/// The C that accumulates one reduction.
pub(super) struct Reducer {
    /// The function that combines two vectors, without its type.
    op: &'static str,
    dtype: DType,
    code: Code,
    pub ty: &'static str,
    pub identity: String,
}

impl Reducer {
    pub fn new(Instr { code, dtype }: &Instr) -> Self {
        let reduction = if let Code::Reduce(reduction, _) = *code { reduction } else { Reduction::Sum };
        let op = match (reduction, dtype) {
            (Reduction::Sum, _) => "add",
            (Reduction::Prod, _) => "mul",
            (Reduction::Min, DType::Bool) => "max", // True is -1.
            (Reduction::Max, DType::Bool) | (Reduction::Min, _) => "min",
            (Reduction::Max, _) => "max",
        };
        Self {
            op,
            dtype: *dtype,
            code: code.clone(),
            ty: lane_type(*dtype),
            identity: constant(reduction.identity(*dtype), *dtype),
        }
    }

    /// Whether a long run of it loses accuracy.
    pub fn rounds(&self) -> bool {
        self.op == "add" && self.dtype == DType::F32
    }

    pub fn combine(&self, a: &str, b: &str) -> String {
        format!("{}_{}({a}, {b})", self.op, self.ty)
    }

    /// `total` with the current element in it.
    pub fn accumulate(&self, total: &str) -> String {
        match self.code.operands()[..] {
            [Val(a), Val(b)] if self.dtype == DType::F32 => format!("fmadd(v{a}, v{b}, {total})"),
            [Val(a), Val(b)] => format!("v{a} * v{b} + {total}"),
            ref element => self.combine(&format!("v{}", element[0].0), total),
        }
    }

    /// The result, from a total for each lane.
    pub fn result(&self, total: String) -> String {
        wrapped(total, self.dtype)
    }

    /// The result of all the lanes together.
    pub fn across(&self, total: &str) -> String {
        let across = if self.dtype.bytes() == 8 { "ACROSS_WIDE" } else { "ACROSS" };
        self.result(format!("{across}({}, {}, {total})", self.op, self.ty))
    }
}
