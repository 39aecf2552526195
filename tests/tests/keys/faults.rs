//! Calls that a peer's cache took for one another.

use std::sync::atomic::{AtomicI32, Ordering};

use gpu_jit::cache::verify;
use gpu_jit::prelude::*;
use gpu_jit_tests::{assert_close, cpu, devices};

use crate::{counting, read, refused, traced, traces, vector};

#[test]
fn a_scalar_that_changes_is_another_plan() {
    #[gpu_jit(run)]
    fn scaled(g: &Graph, x: &Tensor, s: f32) -> Value {
        (g.input(x) * s).softmax(-1)
    }
    for device in devices() {
        let x = vector(&[0.0, 1.0], &device);
        assert_close(&scaled(&x, 1.0).unwrap(), &[0.268_941_4, 0.731_058_6]);
        assert_close(&scaled(&x, 2.0).unwrap(), &[0.119_202_9, 0.880_797_1]);
    }
}

#[test]
fn variants_that_hold_one_are_three_plans() {
    #[derive(CacheKey)]
    enum Number {
        Int(i64),
        Bool(bool),
        Float(f64),
    }
    #[gpu_jit(run)]
    fn plus(g: &Graph, x: &Tensor, number: Number) -> Value {
        match number {
            Number::Int(int) => g.input(x) + int,
            Number::Bool(flag) => g.input(x) + flag,
            Number::Float(float) => g.input(x) + float,
        }
    }
    for device in devices() {
        let x = Tensor::from_slice(&[true], [1], &device).unwrap();
        let types = [Number::Int(1), Number::Bool(true), Number::Float(1.0)].map(|one| plus(&x, one).unwrap().dtype());
        assert_eq!(types, [DType::I64, DType::Bool, DType::F32]);
    }
}

#[test]
fn the_two_zeros_are_two_plans() {
    #[gpu_jit(run)]
    fn inverse(g: &Graph, x: &Tensor, c: f32) -> Value {
        1.0 / (g.input(x) * c)
    }
    for device in devices() {
        let x = vector(&[1.0], &device);
        assert_eq!([read(inverse(&x, 0.0)), read(inverse(&x, -0.0))], [[f32::INFINITY], [f32::NEG_INFINITY]]);
    }
}

#[test]
fn each_instantiation_has_its_own_plans() {
    trait Step {
        const BY: f64;
    }
    struct A;
    struct B;
    impl Step for A {
        const BY: f64 = 1.0;
    }
    impl Step for B {
        const BY: f64 = 2.0;
    }
    #[gpu_jit(run)]
    fn f<S: Step, const TIMES: i64>(g: &Graph, x: &Tensor) -> Value {
        (g.input(x) + S::BY) * TIMES
    }
    for device in devices() {
        let x = vector(&[0.0], &device);
        assert_eq!([f::<A, 1>(&x), f::<B, 1>(&x), f::<B, 3>(&x)].map(read), [[1.0], [2.0], [6.0]]);
    }
}

#[test]
fn the_same_shapes_on_another_device_are_another_plan() {
    #[gpu_jit]
    fn fixed(g: &Graph, x: &Tensor) -> [Value; 2] {
        let x = g.input(x);
        [x, -x]
    }
    #[gpu_jit(run, dynamic)]
    fn free(g: &Graph, x: &Tensor) -> Value {
        -g.input(x)
    }
    for device in devices() {
        let x = vector(&[1.0, 2.0], &device);
        assert_eq!([fixed(&x).unwrap().0.device(), free(&x).unwrap().device()], [&device; 2]);
    }
}

#[test]
fn a_view_that_starts_one_element_in_is_read_rightly() {
    #[gpu_jit(run)]
    fn fixed(g: &Graph, x: &Tensor) -> Value {
        g.input(x) * 2.0
    }
    #[gpu_jit(run, dynamic)]
    fn free(g: &Graph, x: &Tensor) -> Value {
        g.input(x) * 2.0
    }
    for device in devices() {
        let whole = counting([257], &device);
        for start in [0, 1] {
            let (x, doubled) = (whole.narrow(0, start, 256).unwrap(), (start..start + 256).map(|n| 2.0 * n as f32));
            assert_eq!([read(fixed(&x)), read(free(&x))], [doubled.clone().collect::<Vec<_>>(), doubled.collect()]);
        }
    }
}

#[test]
fn one_tensor_twice_and_then_two() {
    #[gpu_jit(run)]
    fn f(g: &Graph, a: &Tensor, b: &Tensor) -> Value {
        g.input(a) * 10.0 + g.input(b)
    }
    #[gpu_jit]
    fn planned(g: &Graph, a: &Tensor, b: &Tensor) -> [Value; 3] {
        let (a, b) = (g.input(a), g.input(b));
        [a, b, a * 10.0 + b]
    }
    for device in devices() {
        let (a, b) = (vector(&[1.0], &device), vector(&[2.0], &device));
        assert_eq!([f(&a, &a), f(&a, &b), f(&b, &b)].map(read), [[11.0], [12.0], [22.0]]);
        let (plan, [a_id, b_id, _]) = planned(&a, &a).unwrap();
        assert_eq!(read(plan.bind().input(a_id, &a).input(b_id, &b).run().map(|mut all| all.remove(0))), [12.0]);
    }
}

/// Past a few tensors, repeats are found in another way.
#[test]
fn one_tensor_twice_among_many() {
    #[gpu_jit(run)]
    fn joined(g: &Graph, parts: &[Tensor]) -> Value {
        Value::cat(parts.iter().map(|part| g.input(part)).collect::<Vec<_>>(), 0)
    }
    for device in devices() {
        let distinct: Vec<_> = (0..12).map(|n| vector(&[n as f32], &device)).collect();
        for (place, twin) in [(11, 0), (11, 11), (5, 4), (11, 0)] {
            let picks = (0..12).map(|n| if n == place { twin } else { n });
            let parts: Vec<_> = picks.clone().map(|n| distinct[n].clone()).collect();
            assert_eq!(read(joined(&parts)), picks.map(|n| n as f32).collect::<Vec<_>>());
        }
    }
}

#[gpu_jit(run, dynamic)]
fn add(g: &Graph, a: &Tensor, b: &Tensor) -> Value {
    g.input(a) + g.input(b)
}

#[test]
fn a_dynamic_axis_that_becomes_one_broadcasts() {
    for device in devices() {
        let b = vector(&[10.0, 20.0, 30.0], &device);
        assert_eq!(read(add(&counting([3, 3], &device), &b)), [10.0, 21.0, 32.0, 13.0, 24.0, 35.0, 16.0, 27.0, 38.0]);
        let sum = add(&counting([3, 1], &device), &b).unwrap();
        assert_eq!(sum.shape(), [3, 3]);
        assert_eq!(read(Ok(sum)), [10.0, 20.0, 30.0, 11.0, 21.0, 31.0, 12.0, 22.0, 32.0]);
    }
}

#[test]
fn dynamic_sizes_that_disagree_are_both_named() {
    for device in devices() {
        let [a, b, longer] = [4, 4, 5].map(|size| counting([size], &device));
        assert_eq!(read(add(&a, &b)), [0.0, 2.0, 4.0, 6.0]);
        refused(add(&a, &longer), &["5 and 4"]);
        assert_eq!(read(add(&b, &a)), [0.0, 2.0, 4.0, 6.0]);
    }
}

#[test]
fn the_verify_mode_reports_a_static_that_changed() {
    static STEP: AtomicI32 = AtomicI32::new(1);
    #[gpu_jit(run)]
    fn stepped(g: &Graph, x: &Tensor) -> Value {
        traced();
        g.input(x) + STEP.load(Ordering::Relaxed)
    }
    for device in devices() {
        let x = vector(&[1.0], &device);
        STEP.store(1, Ordering::Relaxed);
        assert_eq!([stepped(&x), verify(|| stepped(&x))].map(read), [[2.0]; 2]);
        STEP.store(77, Ordering::Relaxed);
        refused(verify(|| stepped(&x)), &["stepped", "stale", "77"]);
        assert_eq!((read(stepped(&x)), traces()), (vec![2.0], 3));
    }
}

#[test]
fn a_warm_cache_does_not_bake_in_a_dynamic_size() {
    #[graph_cache]
    fn count(x: &Tensor) -> usize {
        x.numel()
    }
    #[gpu_jit(run, dynamic)]
    fn mean(g: &Graph, x: &Tensor) -> Value {
        g.input(x).sum(..) / count(x)
    }
    let x = counting([4], &cpu());
    assert_eq!(count(&x), 4);
    refused(mean(&x), &["sizes of `x`", "dynamic"]);
}

#[test]
fn one_tensor_for_two_arguments_gives_each_input_its_own_name() {
    #[gpu_jit]
    fn less(g: &Graph, a: &Tensor, b: &Tensor) -> [Value; 3] {
        let (a, b) = (g.input(a), g.input(b));
        [a, b, a - b]
    }
    let [a, b] = [2, 2].map(|size| counting([size], &cpu()));
    let (plan, [a_id, b_id, _]) = less(&a, &a).unwrap();
    assert_eq!(["a", "b"].map(|name| plan.uid(name).unwrap()), [a_id, b_id]);
    assert!(verify(|| less(&a, &b)).unwrap().0.ptr_eq(&plan));
}

#[test]
fn the_verify_mode_accepts_a_custom_kernels_closure() {
    #[gpu_jit(run)]
    fn seven(g: &Graph, x: &Tensor) -> Value {
        let kernel = gpu_jit::CustomKernel::new("seven", "").output(DType::F32, [1]).launch(1, 1).host(|call| {
            call.output::<f32>(0)?[0] = 7.0;
            Ok(())
        });
        // SAFETY: the CPU runs only the closure.
        let [y] = unsafe { g.custom(kernel, [g.input(x)]) };
        y
    }
    let x = counting([1], &cpu());
    assert_eq!([seven(&x), verify(|| seven(&x))].map(read), [[7.0]; 2]);
}
