//! Checking a plan against its unfused graph, and turning fusion off.

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering};

use gpu_jit::prelude::*;
use gpu_jit::{CustomKernel, ErrorKind, Result};
use gpu_jit_tests::{assert_close, cpu, devices, private_cache, tensor, uniform, values};

use crate::assert_says;

#[test]
fn a_right_plan_passes_and_nothing_is_written() -> Result<()> {
    #[gpu_jit(dynamic)]
    fn step(g: &Graph, x: &Tensor, cache: &Tensor, at: Runtime<usize>) -> [Value; 4] {
        let (x, cache, at) = (g.input(x), g.input(cache), g.scalar(at));
        let scale = g.constant(&tensor(&[0.5], [1], x.dtype(), g.device()));
        g.update(cache.narrow(0, at, 1), x.mean(keepdim(0)));
        [x, cache, at, (x.matmul(cache.t()) * scale).softmax(-1)]
    }
    for device in devices() {
        for dtype in [DType::F32, DType::F16] {
            let x = tensor(&uniform(1, 24), [8, 3], dtype, &device).t();
            let mut cache = tensor(&uniform(2, 40), [5, 8], dtype, &device);
            let before = values(&cache);
            let (plan, [x_id, cache_id, at_id, _]) = step(&x, &cache, Runtime(0))?;
            plan.bind().input(x_id, &x).input(cache_id, &mut cache).scalar(at_id, 2_i64).check()?;
            assert_eq!(values(&cache), before);
            assert_says(&plan.bind().input(x_id, &x).check().unwrap_err(), &["`cache` is not bound"]);
        }
    }
    Ok(())
}

#[test]
fn the_first_operation_that_disagrees_is_named() -> Result<()> {
    static CALLS: AtomicI32 = AtomicI32::new(0);
    let g = Graph::new(&cpu()).io(DType::F32);
    let x = g.tensor("x", [4], [1]);
    let unsteady = CustomKernel::new("unsteady", "").output(DType::F32, [4]).launch(1, 1).host(|call| {
        call.output::<f32>(0)?[2] = CALLS.fetch_add(1, Ordering::Relaxed) as f32;
        Ok(())
    });
    // SAFETY: the graph is for the CPU.
    let ([y], line) = (unsafe { g.custom(unsteady, [x.exp()]) }, line!());
    let (plan, [x_id, _]) = g.build([x, (y + x).tanh().sum(..)], &Options::new())?;
    let error = plan.bind().input(x_id, &tensor(&[0.0; 4], [4], DType::F32, &cpu())).check().unwrap_err();
    assert_eq!((error.kind(), error.location().map(|at| at.line())), (ErrorKind::Mismatch, Some(line)));
    assert_says(&error, &["`unsteady`", "1 of 4 elements", "element 2"]);
    Ok(())
}

/// A fused kernel does not round 2049 to f16, so it rightly differs from the unfused graph.
#[test]
fn a_difference_within_a_fused_kernel_is_found() -> Result<()> {
    for device in devices() {
        let (g, data) = (Graph::new(&device), tensor(&[2048.0], [1], DType::F16, &device));
        let x = g.input(&data);
        let more = x.abs() + 1;
        let (excess, line) = (more - x, line!());
        let (plan, [x_id, _]) = g.build([x, excess.exp()], &Options::new())?;
        let error = plan.bind().input(x_id, &data).check().unwrap_err();
        assert_eq!(error.location().map(|at| at.line()), Some(line), "{error}");
        assert_says(&error, &["`sub`", "is 1.0, and unfused 0.0"]);
        plan.bind().input(x_id, &data).check_within(1.0)?;
    }
    Ok(())
}

#[test]
fn one_variable_turns_fusion_off() -> Result<()> {
    #[gpu_jit]
    fn chain(g: &Graph, x: &Tensor) -> [Value; 2] {
        let x = g.input(x);
        [x, (x * 2).exp().sum(..)]
    }
    let x = tensor(&[0.0, 0.5], [2], DType::F32, &cpu());
    let (plan, _) = chain(&x)?;
    assert_close(&plan.launch([&x])?[0], &[1.0 + 1_f64.exp()]);
    if env::var("GPU_JIT_FUSION").is_ok_and(|setting| setting == "0") {
        assert_eq!(plan.kernel_count(), 3);
        return Ok(());
    }
    assert_eq!(plan.kernel_count(), 1);
    // The child shares the disk cache, which must not give it the fused plan.
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "check::one_variable_turns_fusion_off"]).env("GPU_JIT_CACHE_DIR", private_cache());
    let report = String::from_utf8(child.env("GPU_JIT_FUSION", "0").output().unwrap().stdout).unwrap();
    assert!(report.contains("1 passed"), "{report}");
    Ok(())
}
