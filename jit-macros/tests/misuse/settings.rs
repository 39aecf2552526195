use gpu_jit::prelude::*;

#[gpu_jit(fast, run)] // Wrong
fn unknown(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(dynamic, dynamic, run)] // Wrong
fn twice(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(heur = [A, C], run)] // Wrong
fn unknown_mode(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(heur = [A, A], run)] // Wrong
fn mode_twice(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(heur = [], run)] // Wrong
fn no_mode(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(heur, run)] // Wrong
fn no_value(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(capacity = 0, run)] // Wrong
fn zero(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(capacity = "8", run)] // Wrong
fn text(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(dynamic = true, run)] // Wrong
fn flag_value(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(dynamic tf32, run)] // Wrong
fn no_comma(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(key = "my_key", run)] // Wrong
fn key_text(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit(crate = "jit", run)] // Wrong
fn crate_text(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[graph_cache(heur = A)] // Wrong
fn not_a_plan(n: u32) -> u32 {
    n
}

#[gpu_jit(run)]
#[gpu_jit(dynamic)] // Wrong
fn attribute_twice(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

// The callers of a wrong function get no errors of their own.
fn main() {
    let _: [fn(&Tensor) -> gpu_jit::Result<Tensor>; 4] = [unknown, unknown_mode, zero, attribute_twice];
    let _ = not_a_plan(1);
}
