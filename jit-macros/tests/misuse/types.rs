use gpu_jit::prelude::*;

struct Config;

#[gpu_jit]
fn no_key(g: &Graph, x: &Tensor, _config: &Config) -> Value { // Wrong
    g.input(x)
}

#[gpu_jit]
fn bare_closure(g: &Graph, x: &Tensor, f: impl Fn(Value) -> Value) -> Value { // Wrong
    f(g.input(x))
}

#[gpu_jit]
fn no_bound<T>(g: &Graph, x: &Tensor, _extra: Option<T>) -> Value { // Wrong
    g.input(x)
}

impl Config {
    #[gpu_jit]
    fn method(&self, g: &Graph, x: &Tensor) -> Value { // Wrong
        g.input(x)
    }
}

#[gpu_jit]
fn wrong_result(g: &Graph, x: &Tensor) -> usize { // Wrong
    g.input(x).rank()
}

#[gpu_jit]
fn wrong_error(g: &Graph, x: &Tensor) -> Result<Value, Config> { // Wrong
    Ok(g.input(x))
}

#[gpu_jit(run = String)] // Wrong
fn wrong_tensor(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[graph_cache]
fn not_clone(_n: u32) -> Config { // Wrong
    Config
}

fn takes_nothing() -> u32 {
    0
}

#[gpu_jit(key = takes_nothing)] // Wrong
fn wrong_key(g: &Graph, x: &Tensor) -> Value {
    g.input(x)
}

#[gpu_jit]
fn bare_slice(g: &Graph, x: &[f32]) -> Value {
    g.input(x) // Wrong
}

fn main() {}
