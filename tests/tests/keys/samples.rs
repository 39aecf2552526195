//! The programs that the API was designed around, as they were written.

use gpu_jit::prelude::*;
use gpu_jit_tests::{assert_close, devices, private_cache, values};

#[gpu_jit(heur = [A, B])]
fn linear_gelu(g: &Graph, x: &Tensor, w: &Tensor, bias: &Tensor) -> [Value; 4] {
    let [x, w, bias] = [x, w, bias].map(|t| g.input(t));
    [x, w, bias, (x.matmul(w.t()) + bias).gelu()]
}

#[test]
fn a_function_gives_a_plan_and_uids() -> gpu_jit::Result<()> {
    private_cache();
    let device = Device::best(); // CUDA if it works, else the CPU; also Device::cpu(), Device::cuda(0)?
    let x = Tensor::from_slice(&[0.5f32; 128 * 768], [128, 768], &device)?;
    let w = Tensor::from_slice(&[1.0f32 / 256.0; 16 * 768], [16, 768], &device)?;
    let bias = Tensor::from_slice(&[-0.5f32; 16], [16], &device)?;
    let (plan, [x_id, w_id, b_id, y_id]) = linear_gelu(&x, &w, &bias)?; // built once, then a lookup
    let mut y = plan.empty(y_id)?;
    plan.bind().input(x_id, &x).input(w_id, &w).input(b_id, &bias).output(y_id, &mut y).execute()?;
    let values: Vec<f32> = y.to_vec()?;

    // Each element is gelu(1), which is the normal distribution's mass below 1.
    assert_eq!(values.len(), 128 * 16);
    assert!(values.iter().all(|value| (value - 0.841_344_7).abs() < 1e-5), "{}", values[0]);
    assert!(linear_gelu(&x, &w, &bias)?.0.ptr_eq(&plan));
    Ok(())
}

#[derive(CacheKey)]
struct Norm {
    weight: Tensor,
    eps: f32,
}

impl Norm {
    #[gpu_jit(heur = [A, B], run)]
    fn forward(&self, g: &Graph, x: &Tensor, residual: &Tensor) -> (Value, Value) {
        let h = g.input(x) + g.input(residual);
        (h, h.rms_norm(g.input(&self.weight), self.eps))
    }
}

#[test]
fn a_method_runs_with_self_in_its_key() -> gpu_jit::Result<()> {
    for device in devices() {
        let pair = |a: f32, b: f32| Tensor::from_slice(&[a, b], [2], &device);
        let (x, residual) = (pair(0.0, 3.0)?, pair(1.0, 4.0)?);
        // The mean square of [1, 7] is 25.
        for (weight, eps, expected) in [(1.0, 0.0, [0.2, 1.4]), (2.0, 0.0, [0.4, 2.8]), (2.0, 75.0, [0.2, 1.4])] {
            let norm = Norm { weight: pair(weight, weight)?, eps };
            let (h, y) = norm.forward(&x, &residual)?;
            assert_eq!(h.to_vec::<f32>()?, [1.0, 7.0]);
            assert_close(&y, &expected);
        }
    }
    Ok(())
}

#[gpu_jit(heur = [A, B])]
fn conv(device: &Device, batch: usize) -> (Graph, [Value; 3]) {
    let g = Graph::new(device).name("conv").io(DType::F16).intermediate(DType::F32).compute(DType::F32);
    let x = g.tensor("X", [batch, 64, 56, 56], [56 * 56 * 64, 1, 56 * 64, 64]);
    let w = g.tensor("W", [64, 64, 3, 3], [3 * 3 * 64, 1, 3 * 64, 64]);
    let y = x.conv2d(w, Conv::new().padding(1)).relu();
    (g, [x, w, y])
}

#[test]
fn a_function_with_no_g_makes_its_own_graph() -> gpu_jit::Result<()> {
    private_cache();
    let device = Device::best();
    let (plan, [x_id, w_id, y_id]) = conv(&device, 1)?;
    let filled = |value: f32, [n, c, h, w]: [usize; 4]| {
        Tensor::from_slice(&vec![f16::from_f32(value); n * c * h * w], [n, h, w, c], &device)?.permute([0, 3, 1, 2])
    };
    let (x, w, mut y) = (filled(1.0, [1, 64, 56, 56])?, filled(1.0 / 64.0, [64, 64, 3, 3])?, plan.empty(y_id)?);
    plan.bind().input(x_id, &x).input(w_id, &w).output(y_id, &mut y).execute()?;

    assert_eq!((y.dtype(), &y.strides()[1..]), (DType::F16, &[1, 56 * 64, 64][..]));
    // Each element counts the pixels under its window.
    let y = values(&y);
    assert_eq!([y[0], y[1], y[57]], [4.0, 6.0, 9.0]);
    assert!(conv(&device, 1)?.0.ptr_eq(&plan));
    Ok(())
}
