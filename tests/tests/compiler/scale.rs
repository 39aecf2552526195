//! Huge graphs: no pass recurses on their depth, and planning grows in step with their size.

use std::time::Instant;

use gpu_jit::ErrorKind;
use gpu_jit::prelude::*;
use gpu_jit_tests::{devices, values};

use crate::{filled, try_run};

/// Plans and runs a graph of `inputs` vectors of `[0, 1, 2]` on a 2 MiB stack, and prints how long that took.
fn on_a_small_stack(name: &str, inputs: usize, body: fn(&[Value]) -> Value, expected: [f64; 3]) {
    for device in devices() {
        let work = || {
            let inputs: Vec<_> = (0..inputs).map(|_| filled(&[3], DType::I32, &device, |i| i as f64)).collect();
            let start = Instant::now();
            let (plan, y) = try_run(&inputs.iter().collect::<Vec<_>>(), &Options::new(), |_, x| vec![body(x)]).unwrap();
            println!("{name} on {device}: {} kernels in {:.2?}", plan.kernel_count(), start.elapsed());
            assert_eq!(values(&y[0]), expected, "{name} on {device}");
        };
        std::thread::scope(|scope| {
            _ = std::thread::Builder::new().stack_size(2 << 20).spawn_scoped(scope, work).unwrap()
        });
    }
}

fn chain<const PAIRS: u32>() {
    let chain = |x: &[Value]| (0..PAIRS).fold(x[0], |y, _| (y + x[0]).abs());
    on_a_small_stack(&format!("{} operations", 2 * PAIRS), 1, chain, [0, 1, 2].map(|x| (x * (PAIRS + 1)).into()));
}

#[test]
fn a_chain_of_20_000_operations() {
    chain::<10_000>();
}

#[test]
#[ignore = "slow"]
fn a_chain_of_100_000_operations() {
    chain::<50_000>();
}

#[test]
#[ignore = "slow"]
fn chains_of_100_000_that_never_repeat_or_never_fuse() {
    let distinct =
        |x: &[Value]| (0..100_000).fold(x[0], |y, step| if step % 2 == 0 { y + step } else { step as i64 - y });
    let expected =
        [0, 1, 2].map(|x| (0..100_000).fold(x, |y, step| if step % 2 == 0 { y + step } else { step - y }).into());
    on_a_small_stack("100,000 different operations", 1, distinct, expected);
    let views = |x: &[Value]| (0..25_000).fold(x[0], |y, _| y.flip([0]).unsqueeze(0).t().flatten(0, 1));
    on_a_small_stack("100,000 views", 1, views, [0.0, 1.0, 2.0]);
    let reductions = |x: &[Value]| (0..50_000).fold(x[0], |y, _| y.amax([0]) - y);
    on_a_small_stack("50,000 reductions", 1, reductions, [0.0, 1.0, 2.0]);
}

#[test]
fn sixty_four_nested_squarings() {
    on_a_small_stack("64 squarings", 1, |x| (0..64).fold(x[0], |y, _| y * y), [0.0, 1.0, 0.0]);
    // Each level reads the one below at two indices, so inlining it all would double the work 64 times.
    let crossed = |x: &[Value]| (0..64).fold(x[0], |y, _| y * y.flip([0]));
    on_a_small_stack("64 crossed squarings", 1, crossed, [0.0, 1.0, 0.0]);
}

#[test]
fn five_thousand_inputs() {
    let sum = |x: &[Value]| x[1..].iter().fold(x[0], |sum, &x| sum + x);
    on_a_small_stack("the sum of 5,000 inputs", 5000, sum, [0.0, 5000.0, 10_000.0]);
}

#[test]
#[ignore = "slow"]
fn a_stack_of_five_thousand_inputs() {
    on_a_small_stack("a stack of 5,000 inputs", 5000, |x| Value::stack(x, 0).amax([0]), [0.0, 1.0, 2.0]);
}

#[test]
fn past_a_limit_comes_a_refusal_that_names_it() {
    type Body = fn(Value) -> Value;
    let bodies: [(Body, &str); 4] = [
        (|x| x.reshape([1; 4]).conv2d(x.reshape([1; 4]), Conv::new().stride(1_i64 << 49)), "281474976710656"),
        (|x| x.reshape([1; 17]), "16"),
        (|x| x.expand([(1_i64 << 48) + 1]), "281474976710656"),
        (|x| Value::cat(vec![x; 65_537], 0), "65536"),
    ];
    let x = filled(&[1], DType::F32, &gpu_jit_tests::cpu(), |_| 1.0);
    for (body, limit) in bodies {
        let error = try_run(&[&x], &Options::new(), |_, x| vec![body(x[0])]).unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(limit), "{error}");
    }
}

#[test]
#[ignore = "slow"]
fn a_graph_with_too_many_nodes_or_inputs_is_refused() {
    let x = filled(&[1], DType::F32, &gpu_jit_tests::cpu(), |_| 1.0);
    let long = try_run(&[&x], &Options::new(), |_, x| vec![(0..1 << 20).fold(x[0], |y, _| -y)]);
    let wide = try_run(&vec![&x; 65_537], &Options::new(), |_, x| vec![-x[0]]);
    for (error, limit) in [(long.unwrap_err(), "1048576"), (wide.unwrap_err(), "65536")] {
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(limit), "{error}");
    }
}

/// A transformer of width 256 over 64 tokens. Gives its inputs and its output.
fn transformer(g: &Graph, layers: usize) -> (Vec<Value>, Value) {
    let mut inputs = Vec::new();
    let mut input = |rows: usize, columns: usize| {
        inputs.push(g.typed_tensor(&format!("w{}", inputs.len()), DType::F32, [rows, columns], [columns, 1]));
        inputs[inputs.len() - 1]
    };
    let mut x = input(64, 256);
    for _ in 0..layers {
        let h = x.rms_norm(input(1, 256).squeeze(0), 1e-5);
        let [q, k, v] = [(); 3].map(|()| h.matmul(input(256, 256).t()).reshape([1, 64, 4, 64]).transpose(1, 2));
        let mixed = q.scaled_dot_product_attention(k, v, Attention::new().causal());
        x += mixed.transpose(1, 2).reshape([64, 256]).matmul(input(256, 256).t());
        let h = x.rms_norm(input(1, 256).squeeze(0), 1e-5);
        x += (h.matmul(input(1024, 256).t()).silu() * h.matmul(input(1024, 256).t())).matmul(input(256, 1024).t());
    }
    (inputs, x)
}

/// It counts allocations, which unlike time are the same on a busy machine.
#[test]
fn planning_grows_linearly() {
    for device in devices() {
        let [small, large] = [30, 300].map(|layers| {
            let (start, mut plan) = (Instant::now(), None);
            let usage = allocation_counter::measure(|| {
                let g = Graph::new(&device);
                plan = Some(g.build(transformer(&g, layers), &Options::new()).unwrap().0);
            });
            let (time, plan, count, peak) = (start.elapsed(), plan.unwrap(), usage.count_total, usage.bytes_max);
            let (steps, workspace) = (plan.steps().len(), plan.workspace_size().unwrap());
            println!(
                "{layers} layers on {device}: {steps} steps, {time:.2?}, {count} allocations, {peak} bytes at most"
            );
            (count, peak, workspace)
        });
        assert!(large.0 < 11 * small.0 && large.1 < 13 * small.1, "{small:?} and {large:?} on {device}");
        assert_eq!(large.2, small.2, "the workspace on {device}");
    }
}
