//! A function that makes its own graph and is bound by UID, as in cudnn-frontend.

use std::time::Instant;

use gpu_jit::prelude::*;

#[gpu_jit(heur = [A, B])]
fn conv(device: &Device, batch: usize) -> (Graph, [Value; 3]) {
    let g = Graph::new(device).name("conv").io(DType::F16).intermediate(DType::F32).compute(DType::F32);
    let x = g.tensor("X", [batch, 64, 56, 56], [56 * 56 * 64, 1, 56 * 64, 64]);
    let w = g.tensor("W", [64, 64, 3, 3], [3 * 3 * 64, 1, 3 * 64, 64]);
    let y = x.conv2d(w, Conv::new().padding(1)).relu();
    (g, [x, w, y])
}

/// A tensor of one value, whose channels are innermost in memory.
fn nhwc(value: f32, [n, c, h, w]: [usize; 4], device: &Device) -> gpu_jit::Result<Tensor> {
    Tensor::from_slice(&vec![f16::from_f32(value); n * c * h * w], [n, h, w, c], device)?.permute([0, 3, 1, 2])
}

fn main() -> gpu_jit::Result<()> {
    let (device, batch) = (Device::best(), 8);
    let x = nhwc(1.0, [batch, 64, 56, 56], &device)?;
    let w = nhwc(1.0 / 64.0, [64, 64, 3, 3], &device)?;

    println!("{}", device.describe());
    for call in ["first", "second"] {
        let start = Instant::now();
        let (plan, [x_id, w_id, y_id]) = conv(&device, batch)?;
        let planned = start.elapsed();

        let mut y = plan.empty(y_id)?;
        plan.bind().input(x_id, &x).input(w_id, &w).output(y_id, &mut y).execute()?;
        device.synchronize()?;
        println!("{call} call: the plan in {planned:.1?}, the result in {:.1?}", start.elapsed() - planned);

        // Each output counts the taps that fall inside the image.
        let values: Vec<f16> = y.narrow(0, 0, 1)?.narrow(1, 0, 1)?.to_vec()?;
        println!("  a corner is {}, an edge {} and the inside {}", values[0], values[1], values[57]);
    }
    println!("\n{}", conv(&device, batch)?.0);
    Ok(())
}
