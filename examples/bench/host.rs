//! What the host pays: to launch a cached plan, and to build a new one.

use std::ffi::CString;

use anyhow::Result;
use cudarc::driver::result::{self as driver, stream::StreamKind};
use gpu_jit::DiskCache;
use gpu_jit::prelude::*;

use crate::expected::Data;
use crate::report::Row;
use crate::{Args, timing, workloads};

pub const RAW_LAUNCH: &str = "raw launch";

/// The best microseconds a call, of five batches that each start on an idle device.
fn host_time(mut wait: impl FnMut() -> Result<()>, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..5).try_fold(f64::INFINITY, |best, _| {
        wait()?;
        Ok(best.min(timing::once(|| (0..300).try_for_each(|_| call()))?.0 / 300.0))
    })
}

#[gpu_jit(heur = [A, B], run)]
fn add_rmsnorm(g: &Graph, x: &Tensor, residual: &Tensor, weight: &Tensor) -> [Value; 2] {
    workloads::add_rmsnorm(g.input(x), g.input(residual), g.input(weight))
}

/// A hit, two new outputs and the launch of one kernel, against the driver's launch of an empty one.
pub fn launch(args: &Args) -> Result<Row> {
    let data = [vec![1, 4096], vec![1, 4096], vec![4096]];
    let data = data.map(|shape| Data { shape, values: (0..4096u16).map(|at| f32::from(at % 7) - 2.0).collect() });
    let [x, residual, weight] = data.each_ref().map(|Data { shape, values }| {
        Tensor::from_slice(&values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>(), shape, &args.device)
    });
    let (x, residual, weight) = (x?, residual?, weight?);
    let call = || anyhow::Ok(add_rmsnorm(&x, &residual, &weight)?);
    workloads::check("add_rmsnorm", &data, &call()?)?;
    let ours = host_time(|| Ok(args.device.synchronize()?), || call().map(drop))?;
    Ok(Row::new(ours).with_peer(RAW_LAUNCH, raw_launch()?))
}

/// This runs in the context that gpu-jit's last launch left current.
fn raw_launch() -> Result<f64> {
    let ptx = c".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }";
    let stream = driver::stream::create(StreamKind::NonBlocking)?;
    // SAFETY: the text is PTX that ends in a zero byte, its kernel takes no parameters, and nothing is destroyed.
    unsafe {
        let kernel =
            driver::module::get_function(driver::module::load_data(ptx.as_ptr().cast())?, CString::new("empty")?)?;
        let launch = || Ok(driver::launch_kernel(kernel, (1, 1, 1), (256, 1, 1), 0, stream, &mut [])?);
        host_time(|| Ok(driver::stream::synchronize(stream)?), launch)
    }
}

/// The plan of `bias_gelu` with no disk cache. As for the peer, another build has loaded the compiler before.
pub fn cold_build(args: &Args) -> Result<Row> {
    DiskCache::set(None);
    let name = "bias_gelu";
    workloads::plan("copy", &[Tensor::zeros([64], DType::F32, &args.device)?])?;
    let (data, inputs) = workloads::inputs(name, &args.device)?;
    let (us, (plan, _)) = timing::once(|| Ok(workloads::plan(name, &inputs)?))?;
    args.show(&plan);
    workloads::check(name, &data, &plan.launch(&inputs)?)?;
    Ok(Row::new(us))
}
