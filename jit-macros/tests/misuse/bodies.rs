use gpu_jit::prelude::*;

#[gpu_jit(run)]
fn assigns(g: &Graph, x: &Tensor, calls: &mut u32) -> Value {
    *calls += 1; // Wrong
    g.input(x)
}

// The one exception: the compiler also points to the argument, which a miss walks again.
#[gpu_jit(run)]
fn moves(g: &Graph, x: Tensor) -> Value { // Wrong
    g.input(x) // Wrong
}

#[gpu_jit(run)]
fn sees_a_dynamic_shape(g: &Graph, x: Dyn<&Tensor>) -> Value {
    g.input(x) * x.shape()[0] as i64 // Wrong
}

#[gpu_jit(run)]
fn reads_a_run_time_scalar(g: &Graph, x: &Tensor, by: Runtime<f32>) -> Value {
    g.input(x) * by.0 // Wrong
}

fn main() {}
