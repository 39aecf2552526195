use gpu_jit::prelude::*;

#[gpu_jit] // Wrong
struct NotAFunction;

#[gpu_jit(run)]
async fn asynchronous(g: &Graph, x: &Tensor) -> Value { // Wrong
    g.input(x)
}

#[graph_cache]
const fn constant(n: u32) -> u32 { // Wrong
    n
}

#[graph_cache]
fn opaque(n: u32) -> impl Clone { // Wrong
    n
}

#[gpu_jit]
fn no_graph(x: &Tensor) -> Value { // Wrong
    todo!()
}

#[gpu_jit]
fn mutable_graph(g: &mut Graph, x: &Tensor) -> Value { // Wrong
    g.input(x)
}

#[gpu_jit]
fn two_graphs(g: &Graph, h: &Graph, x: &Tensor) -> Value { // Wrong
    g.input(x)
}

#[gpu_jit]
fn pattern(g: &Graph, (x, y): (&Tensor, &Tensor)) -> Value { // Wrong
    g.input(x) + g.input(y)
}

fn main() {}
