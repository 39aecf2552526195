//! Users' own kernels.

use gpu_jit::prelude::*;
use gpu_jit::{CustomKernel, Module, Plan, Result};
use gpu_jit_tests::cuda;

/// `y = factor * x`, over a dynamic length.
fn scale(g: &Graph, x: Value, factor: &str) -> Value {
    let source = format!(
        "extern \"C\" __global__ void scale(const float* x, float* y, long long n) {{
            long long i = blockIdx.x * 2LL + threadIdx.x;
            if (i < n) y[i] = {factor} * x[i];
        }}"
    );
    launch(g, x, &source)
}

fn launch(g: &Graph, x: Value, source: &str) -> Value {
    let kernel = CustomKernel::new("scale", source).output(DType::F32, x.shape()).scalar(x.numel());
    // SAFETY: the kernels that compile touch only the first `n` elements of each f32 tensor.
    let [y] = unsafe { g.custom(kernel.launch(x.numel().div_ceil(2), 2), [x]) };
    y
}

fn build(device: &Device, body: impl Fn(&Graph, Value) -> Value) -> Result<Plan> {
    let (g, x) = (Graph::new(device), Tensor::from_slice(&[0f32; 3], [3], device)?);
    let x = g.input(Dyn::new(&x, [0]));
    Ok(g.build([x, body(&g, x)], &Options::new())?.0)
}

#[test]
fn two_kernels_of_one_name_run_at_any_size_and_export() {
    let Some(device) = cuda() else { return };
    let plan = build(&device, |g, x| scale(g, scale(g, x, "2") + 1.0, "10")).unwrap();
    assert!(plan.module().functions().iter().any(|function| function.name().starts_with("scale_")));
    let folder = tempfile::tempdir().unwrap();
    plan.export(folder.path().join("scale"), &device.target()).unwrap();
    // SAFETY: this test has just exported it.
    let loaded = unsafe { Module::open(folder.path().join("scale")).unwrap().load(&device).unwrap() };
    let x = Tensor::from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0], [5], &device).unwrap();
    for plan in [plan, loaded] {
        assert_eq!(plan.launch([&x]).unwrap()[0].to_vec::<f32>().unwrap(), [30.0, 50.0, 70.0, 90.0, 110.0]);
    }
}

#[test]
fn a_compile_error_shows_the_users_line() {
    let Some(device) = cuda() else { return };
    let error = build(&device, |g, x| scale(g, x, "nonesuch")).unwrap_err().to_string();
    assert!(error.contains("scale(3)") && error.contains("y[i] = nonesuch * x[i]"), "{error}");
}

#[test]
fn a_kernel_with_other_parameters_is_refused() {
    let Some(device) = cuda() else { return };
    for parameters in ["const float* x, float* y", "const float* x, float* y, int n"] {
        let source = format!("extern \"C\" __global__ void scale({parameters}) {{}}");
        let error = build(&device, |g, x| launch(g, x, &source)).unwrap_err().to_string();
        assert!(error.contains("it must take 2 pointers, then 1 of long long"), "{error}");
    }
}

#[test]
fn local_memory_is_seen_where_a_kernel_has_some() {
    let Some(device) = cuda() else { return };
    let source = "extern \"C\" __global__ void scale(const float* x, float* y, long long n) {
        float kept[100];
        for (int i = 0; i < 100; i++) kept[i] = x[i % n];
        y[0] = kept[n % 100];
    }";
    let plan = build(&device, |g, x| launch(g, x, source)).unwrap();
    assert!(crate::cubin::frame_sizes(plan.module()).iter().any(|&bytes| bytes >= 400));
}
