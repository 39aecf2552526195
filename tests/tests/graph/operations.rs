//! What PyTorch's recorded results cannot show: random numbers, and indices out of range.

use gpu_jit::prelude::*;
use gpu_jit_tests::{Tolerance, devices, tensor, values};

use crate::run;

const DRAWS: usize = 20_000;

#[gpu_jit(run)]
fn draws(g: &Graph, ones: &Tensor, seed: Runtime<i64>) -> [Value; 5] {
    let (ones, seed) = (g.input(ones), g.scalar(seed));
    let shape = &ones.shape();
    [
        g.rand(shape, seed),
        g.rand(shape, seed),
        g.randn(shape, seed),
        g.randint(-2, 3, shape, seed),
        ones.dropout(0.25, seed),
    ]
}

/// Panics unless the mean of `f` is within five standard errors of `mean`.
#[track_caller]
fn assert_mean(sample: &[f64], f: impl Fn(f64) -> f64, mean: f64, variance: f64) {
    let got = sample.iter().map(|&x| f(x)).sum::<f64>() / DRAWS as f64;
    assert!((got - mean).abs() < 5.0 * (variance / DRAWS as f64).sqrt(), "expected {mean}, got {got}");
}

#[test]
fn random_numbers_have_their_distributions_and_depend_on_the_seed_alone() {
    let draw =
        |device: &Device, seed| draws(&tensor(&[1.0; DRAWS], [DRAWS], DType::F32, device), Runtime(seed)).unwrap();
    let expected = draw(&devices()[0], 7).map(|tensor| values(&tensor));
    let [uniform, second, normal, whole, kept] = &expected;
    assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
    assert_mean(uniform, |x| x, 0.5, 1.0 / 12.0);
    assert_mean(normal, |x| x, 0.0, 1.0);
    assert_mean(normal, |x| x * x, 1.0, 2.0);
    (-2..3).for_each(|each| assert_mean(whole, |x| f64::from(x == f64::from(each)), 0.2, 0.16));
    assert_mean(kept, |x| f64::from(x == 0.0), 0.25, 0.1875);
    assert_mean(kept, |x| x, 1.0, 1.0 / 3.0);

    // Another draw, or another seed, is not correlated with it.
    for other in [second, &values(&draw(&devices()[0], 8)[0])] {
        let products: Vec<_> = uniform.iter().zip(other).map(|(a, b)| (a - 0.5) * (b - 0.5)).collect();
        assert_mean(&products, |x| x, 0.0, 1.0 / 144.0);
    }
    for device in devices() {
        for (got, expected) in draw(&device, 7).iter().zip(&expected) {
            Tolerance::of(got.dtype()).check(got, expected);
        }
    }
}

#[test]
fn an_index_out_of_range_reads_zero_and_writes_nothing() {
    for device in devices() {
        let x = tensor(&[1.0, 2.0, 3.0], [3], DType::F32, &device);
        let at = tensor(&[3.0, -1.0, 1.0], [3], DType::I64, &device);
        let results = run([&x, &at], |_, [x, at]| {
            [x.gather(0, at), x.index([at]), x.scatter(0, at, 9), x.scatter_mul(0, at, 9), x.index_put([at], 9, true)]
        });
        let expected = [[0.0, 0.0, 2.0], [0.0, 3.0, 2.0], [1.0, 9.0, 3.0], [1.0, 18.0, 3.0], [1.0, 11.0, 12.0]];
        assert_eq!(results.map(|result| values(&result)), expected);
    }
}

#[test]
fn a_copy_is_safe_from_a_later_update() {
    #[gpu_jit(run)]
    fn swap_halves(g: &Graph, x: &mut Tensor) -> Value {
        let x = g.input(x);
        let (left, right) = (x.narrow(0, 0, 1), x.narrow(0, 1, 1));
        let old = left.copy();
        g.update(left, right);
        g.update(right, old);
        left * 10
    }
    for device in devices() {
        let mut x = tensor(&[1.0, 2.0], [2], DType::F32, &device);
        assert_eq!(values(&swap_halves(&mut x).unwrap()), [20.0]);
        assert_eq!(values(&x), [2.0, 1.0]);
    }
}
