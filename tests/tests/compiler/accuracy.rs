//! The approximated functions, over the whole range of each float type.

use std::rc::Rc;

use gpu_jit::prelude::*;
use gpu_jit::{bf16, f16};
use gpu_jit_reference::{Arg, Array, Call, Number, Type, evaluate};
use gpu_jit_tests::{devices, tensor, translate, values};

use crate::try_run;

/// Each function, and the absolute error in f32 that it may have beside the relative one. That is not zero
/// where PyTorch's own formula cancels: the activations far below zero, and the waves near their zeros.
const FUNCTIONS: [(&str, &str, f64); 20] = [
    ("exp", "", 0.0),
    ("exp2", "", 0.0),
    ("expm1", "", 0.0),
    ("log", "", 0.0),
    ("log2", "", 0.0),
    ("log1p", "", 0.0),
    ("tanh", "", 0.0),
    ("erf", "", 0.0),
    ("sqrt", "", 0.0),
    ("rsqrt", "", 0.0),
    ("tan", "", 0.0),
    ("sin", "", 1e-7),
    ("cos", "", 1e-7),
    ("sigmoid", "", 1e-7),
    ("silu", "", 1e-7),
    ("gelu", "none", 1e-6),
    ("gelu", "tanh", 1e-6),
    ("mish", "", 1e-7),
    ("softplus", "", 1e-7),
    ("elu", "", 0.0),
];

/// Checks every function at these points, and prints its worst error as a share of what is allowed.
fn check(dtype: DType, ty: Type, points: &[f64], relative: f64, least: f64) {
    let exact =
        Array { ty: Type::F64, shape: vec![points.len()], data: points.iter().map(|&x| Number::exact(x)).collect() };
    let exact = [Rc::new(exact)];
    let call = |(op, mode, _): (&str, &str, f64)| Call {
        op: op.into(),
        args: [Arg::Value(0)].into_iter().chain((op == "gelu").then(|| mode.into())).collect(),
    };
    let expected = FUNCTIONS.map(|function| evaluate(&call(function), &exact).unwrap().remove(0));
    let mut faults = Vec::new();
    for device in devices() {
        let x = tensor(points, [points.len()], dtype, &device);
        let trace =
            |g: &Graph, x: &[Value]| FUNCTIONS.map(|function| translate(&call(function), g, x).unwrap()[0]).into();
        let (_, results) = try_run(&[&x], &Options::new(), trace).unwrap();
        for (((op, mode, absolute), expected), result) in FUNCTIONS.iter().zip(&expected).zip(&results) {
            let absolute = if ty == Type::F64 { absolute * 1e-8 } else { *absolute };
            let share = |(expected, got): (&Number, f64)| match expected.value() {
                // An odd function keeps the sign of a zero.
                0.0 if got == 0.0 && absolute == 0.0 => f64::from(got.signum() != expected.value().signum()) * 2.0,
                exact if got == ty.round(exact) || got.is_nan() && exact.is_nan() || *expected == Number::Unknown => {
                    0.0
                }
                exact => ((got - exact).abs() / (relative * exact.abs() + absolute + least)).min(f64::INFINITY),
            };
            let got = values(result);
            let shares = expected.data.iter().zip(got.iter().copied()).map(share).enumerate();
            let (place, worst) = shares.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            let (x, got, expected) = (points[place], got[place], expected.data[place].value());
            let line = format!("{device} {dtype} {op} {mode}: {worst:.2} at {x:e}, giving {got:e} for {expected:e}");
            println!("{line}");
            faults.extend((worst > 1.0).then_some(line));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Special values, the edges of overflow and underflow, and a close comb where activations bend.
fn landmarks(greatest: f64, least: f64) -> impl Iterator<Item = f64> {
    let edges = [greatest.ln(), greatest.log2(), least.ln(), least.log2(), 1.0, 20.0, std::f64::consts::PI];
    let near = edges.into_iter().flat_map(|edge| (-40..=40).map(move |step| edge * (1.0 + f64::from(step) * 2e-7)));
    let special = [0.0, f64::INFINITY, f64::NAN, greatest, least];
    special.into_iter().chain(near).chain((0..6000).map(|step| f64::from(step) / 499.0)).flat_map(|x| [x, -x])
}

#[test]
fn f32_over_every_exponent() {
    let sweep = (0..=u32::MAX).step_by(200_003).map(|bits| f32::from_bits(bits).into());
    let least = f32::MIN_POSITIVE.into();
    let points: Vec<_> = landmarks(f32::MAX.into(), least).map(|x| Type::F32.round(x)).chain(sweep).collect();
    check(DType::F32, Type::F32, &points, 1.3e-6, least);
}

#[test]
fn f64_over_every_exponent() {
    let sweep = (0..=u64::MAX).step_by(2_000_000_000_000_003).map(f64::from_bits);
    let points: Vec<_> = landmarks(f64::MAX, f64::MIN_POSITIVE).chain(sweep).collect();
    check(DType::F64, Type::F64, &points, 1e-13, f64::MIN_POSITIVE);
}

/// A half result is the f32 one rounded once, so it is at most a hair over half a step away.
#[test]
fn half_types_over_every_exponent() {
    let all = |widen: fn(u16) -> f64| {
        (0..=u16::MAX).filter(|bits| bits % 7 == 0 || bits % 128 == 0).map(widen).collect::<Vec<_>>()
    };
    check(DType::F16, Type::F16, &all(|bits| f16::from_bits(bits).into()), 0.51 / 1024.0, 3.1e-8);
    check(DType::BF16, Type::BF16, &all(|bits| bf16::from_bits(bits).into()), 0.51 / 128.0, f32::MIN_POSITIVE.into());
}
