//! cudarc's slices and views, on the caller's context and stream.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut};
use gpu_jit::prelude::*;
use gpu_jit_tests::{cpu, devices};

use crate::{read, refused, vector};

/// Each GPU, with a stream that is not the device's own.
fn gpus() -> impl Iterator<Item = (Device, Arc<CudaStream>)> {
    devices().into_iter().filter(Device::is_cuda).map(|gpu| (gpu, CudaContext::new(0).unwrap().new_stream().unwrap()))
}

#[gpu_jit(run = CudaSlice<f32>)]
fn add(g: &Graph, a: &CudaSlice<f32>, b: &CudaView<f32>) -> Value {
    g.input(a) + g.input(b)
}

#[test]
fn slices_in_give_a_slice_out_on_their_stream() {
    for (_, stream) in gpus() {
        let (a, b) = (stream.clone_htod(&[1f32, 2.0]).unwrap(), stream.clone_htod(&[10f32, 20.0, 30.0]).unwrap());
        for (start, expected) in [(0, [11.0, 22.0]), (1, [21.0, 32.0])] {
            let sum = add(&a, &b.slice(start..start + 2)).unwrap();
            assert!(Arc::ptr_eq(sum.stream(), &stream));
            assert_eq!(stream.clone_dtoh(&sum).unwrap(), expected);
        }
        let elsewhere = stream.fork().unwrap().clone_htod(&[1f32, 2.0]).unwrap();
        refused(add(&a, &elsewhere.as_view()), &["`a`", "`b`", "another stream"]);
    }
}

#[test]
fn a_view_is_updated_beside_a_tensor_of_ours() {
    #[gpu_jit(run)]
    fn scale(g: &Graph, by: &Tensor, x: CudaViewMut<f32>) -> Value {
        g.update(g.input(&x), g.input(&x) * g.input(by));
        g.input(&x).sum([0])
    }
    for (gpu, stream) in gpus() {
        let mut x = stream.clone_htod(&[1f32, 2.0, 3.0]).unwrap();
        refused(scale(&vector(&[10.0], &cpu()), x.slice_mut(1..)), &["`x`", "cuda:0", "cpu"]);
        let total = scale(&vector(&[10.0], &gpu), x.slice_mut(1..));
        assert_eq!(stream.clone_dtoh(&x).unwrap(), [1.0, 20.0, 30.0]);
        assert_eq!(read(total), [50.0]);
    }
}

#[test]
fn slices_are_bindings() {
    #[gpu_jit]
    fn negated(g: &Graph, x: &CudaSlice<i32>) -> [Value; 2] {
        let x = g.input(x);
        [x, -x]
    }
    for (_, stream) in gpus() {
        let (x, mut y) = (stream.clone_htod(&[1, 2]).unwrap(), stream.alloc_zeros::<i32>(2).unwrap());
        let (plan, [x_id, y_id]) = negated(&x).unwrap();
        plan.bind().input(x_id, &x).output(y_id, &mut y).execute().unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), [-1, -2]);
    }
}
