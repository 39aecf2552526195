//! Writes norms, softmax and random draws as plain operations, which then fuse like a user's own.

use super::program::Traits;
use super::simplify::Simplified;
use crate::dtype::{DType, Scalar};
use crate::expr::Expr;
use crate::graph::{Binary, Fill, Op, Reduction, Type, Unary, ValueId, Window};

/// The node's result in plainer operations, or `None` if it stays as it is.
pub(super) fn decompose(
    g: &mut Simplified,
    op: &Op,
    operands: &[ValueId],
    ty: &Type,
    traits: Traits,
) -> Option<ValueId> {
    let result = match *op {
        Op::Softmax { axis, log } => softmax(g, operands[0], axis, log),
        Op::Norm { axes, center } => norm(g, operands[0], operands[1], axes, center),
        Op::Random { draw } => random(g, operands[0], draw, ty),
        Op::Conv(ref window) if traits.pads_convolutions => {
            let x = (0..2).fold(operands[0], |x, side| g.zero_pad(x, 2 + side, window.padding[side]));
            g.add(Op::Conv(Window { padding: [[0; 2]; 2], ..window.clone() }), &[x, operands[1]], ty.clone())
        }
        _ => return None,
    };
    Some(g.cast(result, ty.dtype))
}

fn softmax(g: &mut Simplified, x: ValueId, axis: usize, log: bool) -> ValueId {
    let x = g.widen(x);
    let peak = g.reduce(Reduction::Max, x, vec![axis]);
    let shifted = g.binary(Binary::Sub, x, peak);
    let weights = g.unary(Unary::Exp, shifted);
    let total = g.reduce(Reduction::Sum, weights, vec![axis]);
    if log {
        let total = g.unary(Unary::Log, total);
        return g.binary(Binary::Sub, shifted, total);
    }
    let one = g.full_like(total, Scalar::Int(1));
    let scale = g.binary(Binary::Div, one, total);
    g.binary(Binary::Mul, weights, scale)
}

/// The variance is taken after the mean, so that a large mean costs no accuracy.
fn norm(g: &mut Simplified, x: ValueId, eps: ValueId, axes: usize, center: bool) -> ValueId {
    let mut x = g.widen(x);
    let Type { dtype, shape } = g.ir.ty(x).clone();
    let first = shape.len() - axes;
    let count = g.add(Op::Size(Expr::product(&shape[first..])), &[], Type { dtype: DType::I64, shape: Vec::new() });
    let count = g.cast(count, dtype);
    let mean = |g: &mut Simplified, x| {
        let sum = g.reduce(Reduction::Sum, x, (first..shape.len()).collect());
        g.binary(Binary::Div, sum, count)
    };
    if center {
        let mean = mean(g, x);
        x = g.binary(Binary::Sub, x, mean);
    }
    let squares = g.binary(Binary::Mul, x, x);
    let variance = mean(g, squares);
    let variance = g.binary(Binary::Add, variance, eps);
    let scale = g.unary(Unary::Rsqrt, variance);
    g.binary(Binary::Mul, x, scale)
}

/// SplitMix64, started from a hash of the seed and the draw, at each element's place. So every back
/// end and every schedule gives the same numbers.
fn random(g: &mut Simplified, seed: ValueId, draw: u32, ty: &Type) -> ValueId {
    const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
    let with = |g: &mut Simplified, op, x, bits: u64| {
        let constant = g.full_like(x, Scalar::Int(bits as i64));
        g.binary(op, x, constant)
    };
    let shifted = |g: &mut Simplified, x, count: u64| {
        let signed = with(g, Binary::Shr, x, count);
        with(g, Binary::And, signed, u64::MAX >> count)
    };
    let mix = |g: &mut Simplified, start| {
        [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)].into_iter().fold(
            start,
            |x, (count, factor)| {
                let high = shifted(g, x, count);
                let mixed = g.binary(Binary::Xor, x, high);
                with(g, Binary::Mul, mixed, factor)
            },
        )
    };
    let key = with(g, Binary::Add, seed, 0xd1b5_4a32_d192_ed03_u64.wrapping_mul(u64::from(draw) + 1));
    let key = mix(g, key);
    let places = g.add(Op::Iota, &[], Type { dtype: DType::I64, shape: vec![ty.elements()] });
    let steps = with(g, Binary::Mul, places, GAMMA);
    let state = g.binary(Binary::Add, steps, key);
    let bits = mix(g, state);
    let top = shifted(g, bits, 40);
    let top = g.cast(top, DType::I32);
    let top = g.cast(top, DType::F32);
    let scale = g.full_like(top, Scalar::Float(0.5_f64.powi(24)));
    let uniform = g.binary(Binary::Mul, top, scale);
    g.add(Op::Reshape, &[uniform], Type { dtype: DType::F32, shape: ty.shape.clone() })
}

impl Simplified {
    fn full_like(&mut self, like: ValueId, value: Scalar) -> ValueId {
        let ty = self.ir.ty(like).clone();
        self.add(Op::Const(value.cast(ty.dtype)), &[], ty)
    }

    fn cast(&mut self, x: ValueId, dtype: DType) -> ValueId {
        let ty = self.ir.ty(x);
        if ty.dtype == dtype { x } else { self.add(Op::Cast, &[x], Type { dtype, shape: ty.shape.clone() }) }
    }

    fn widen(&mut self, x: ValueId) -> ValueId {
        self.cast(x, self.ir.ty(x).dtype.compute())
    }

    fn unary(&mut self, op: Unary, x: ValueId) -> ValueId {
        self.add(Op::Unary(op), &[x], self.ir.ty(x).clone())
    }

    /// `b` has the rank of `a` or rank 0, and is broadcast to it.
    fn binary(&mut self, op: Binary, a: ValueId, mut b: ValueId) -> ValueId {
        let ty = self.ir.ty(a).clone();
        if self.ir.ty(b).shape.is_empty() {
            b = self.add(Op::Reshape, &[b], Type { dtype: ty.dtype, shape: vec![Expr::ONE; ty.shape.len()] });
        }
        let b = self.add(Op::Expand, &[b], ty.clone());
        self.add(Op::Binary(op), &[a, b], ty)
    }

    fn reduce(&mut self, op: Reduction, x: ValueId, axes: Vec<usize>) -> ValueId {
        let mut ty = self.ir.ty(x).clone();
        axes.iter().for_each(|&axis| ty.shape[axis] = Expr::ONE);
        self.add(Op::Reduce { op, axes }, &[x], ty)
    }

    fn zero_pad(&mut self, x: ValueId, axis: usize, [before, after]: [usize; 2]) -> ValueId {
        if before + after == 0 {
            return x;
        }
        let mut ty = self.ir.ty(x).clone();
        ty.shape[axis] = &ty.shape[axis] + before + after;
        self.add(Op::Pad { axis, before, fill: Fill::Value(Scalar::Float(0.0)) }, &[x], ty)
    }
}
