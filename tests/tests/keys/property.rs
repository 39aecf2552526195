//! Whatever the sequence of calls, a cached plan gives the result of a fresh build.

use std::collections::HashSet;

use gpu_jit::cache;
use gpu_jit::prelude::*;
use gpu_jit_tests::{Rng, devices, setting, tensor, values};

#[derive(CacheKey, Clone, Copy, Debug)]
enum Step {
    Scale(f32),
    Shift(i64),
    Divide(f32),
    Sum,
}

#[derive(CacheKey, Debug)]
struct Call {
    a: Tensor,
    b: Option<Tensor>,
    step: Step,
}

/// Every number in it is a small integer, an infinity or a NaN, so no choice of engine changes a bit.
fn body(call: &Call, a: Value, b: Option<Value>, scalar: impl Into<gpu_jit::Operand>) -> Value {
    let x = b.map_or(a, |b| a * 2 - b) + scalar;
    match call.step {
        Step::Scale(by) => x * by,
        Step::Shift(by) => x + by,
        Step::Divide(by) => x / by,
        Step::Sum => x.sum([-1]) + x.dim(0),
    }
}

macro_rules! cached {
    ($($name:ident($($settings:tt)*);)*) => {$(
        #[gpu_jit(run, $($settings)*)]
        fn $name(g: &Graph, call: &Call, scalar: Runtime<i64>) -> Value {
            body(call, g.input(&call.a), call.b.as_ref().map(|b| g.input(b)), g.scalar(scalar))
        }
    )*};
}
cached! {
    roomy();
    cramped(capacity = 3);
    flexible(dynamic);
}

/// With no macro, no key and no cache.
fn fresh(call: &Call, scalar: i64) -> gpu_jit::Result<Tensor> {
    let g = Graph::new(&Device::interpreter());
    let [a, b] =
        [Some(&call.a), call.b.as_ref()].map(|x| x.map(|x| tensor(&values(x), x.shape(), x.dtype(), g.device())));
    let y = body(call, g.constant(&a.unwrap()), b.map(|b| g.constant(&b)), scalar);
    Ok(g.build(y, &Options::new())?.0.bind().run()?.remove(0))
}

/// The choices that decide a call's key.
type Genes = [u8; 8];

fn operand([shape, layout, dtype]: [u8; 3], rng: &mut Rng, device: &Device) -> Tensor {
    let [rows, columns] = [[2, 2], [2, 3], [3, 2], [1, 2], [2, 1], [0, 2], [2, 2]][shape as usize % 7];
    let strides = [[columns, 1], [1, rows], [0, 1], [7, 2], [columns, 1]][layout as usize % 5];
    let data: Vec<_> = (0..24).map(|_| f64::from(rng.i8(-4..5))).collect();
    let data = tensor(&data, [24], [DType::F32, DType::F32, DType::I32, DType::F16][dtype as usize % 4], device);
    let view = data.as_strided([rows, columns], strides, rng.usize(0..3)).unwrap();
    if layout % 5 == 4 { view.constant() } else { view }
}

fn call(genes: Genes, rng: &mut Rng, device: &Device) -> Call {
    let a = operand([genes[0], genes[1], genes[2]], rng, device);
    let b = match genes[3] % 4 {
        0 => None,
        1 => Some(a.clone()),
        2 => Some(operand([genes[0], genes[1], genes[2]], rng, device)),
        _ => Some(operand([genes[4], genes[5], genes[6]], rng, device)),
    };
    let steps = [Step::Scale(1.0), Step::Shift(1), Step::Divide(1.0), Step::Divide(0.0), Step::Divide(-0.0), Step::Sum];
    Call { a, b, step: steps[genes[7] as usize % 6] }
}

/// `GPU_JIT_TEST_CALLS` and `GPU_JIT_TEST_SEED` make a longer or another run.
#[test]
fn a_cached_plan_gives_the_result_of_a_fresh_build() {
    let seen = |result: gpu_jit::Result<Tensor>| {
        result.ok().map(|y| format!("{} {:?} {:?}", y.dtype(), y.shape(), values(&y)))
    };
    for device in devices() {
        // A compiler takes a hundred times as long as the interpreter, and the keys are the same.
        let calls = setting("GPU_JIT_TEST_CALLS", 600) / if device == Device::interpreter() { 1 } else { 30 };
        let mut rng = Rng::with_seed(setting("GPU_JIT_TEST_SEED", 0));
        let (mut past, mut results) = (vec![Genes::default()], HashSet::new());
        for number in 0..calls {
            // Most calls repeat an earlier one or differ from it in one choice, where a key is most easily wrong.
            let mut genes = past[rng.usize(past.len().saturating_sub(12)..past.len())];
            if rng.bool() {
                genes[rng.usize(0..8)] = rng.u8(..);
            }
            past.push(genes);
            let (call, scalar) = (call(genes, &mut rng, &device), rng.i64(-3..4));
            let expected = seen(fresh(&call, scalar));
            for (name, function) in [("roomy", roomy as fn(&_, _) -> _), ("cramped", cramped), ("flexible", flexible)] {
                assert_eq!(seen(function(&call, Runtime(scalar))), expected, "call {number}, of `{name}`: {call:?}");
                if rng.u8(0..100) == 0 {
                    cache::clear(name);
                }
            }
            results.insert(expected);
        }
        assert!(results.len() > calls / 3, "only {} different results", results.len());
    }
    let [roomy, cramped, flexible] = ["roomy", "cramped", "flexible"].map(|name| cache::find(name).unwrap());
    assert!(roomy.hits > 0 && flexible.hits > 0 && cramped.evictions > 0);
}
