//! Huge graphs: no pass recurses on their depth, and planning grows in step with their size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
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

#[test]
fn a_chain_of_100_000_operations() {
    let chain = |x: &[Value]| (0..50_000).fold(x[0], |y, _| (y + x[0]).abs());
    on_a_small_stack("100,000 operations", 1, chain, [0.0, 50_001.0, 100_002.0]);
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
    on_a_small_stack("a stack of 5,000 inputs", 5000, |x| Value::stack(x, 0).amax([0]), [0.0, 1.0, 2.0]);
}

#[test]
fn past_a_limit_comes_a_refusal_that_names_it() {
    let bodies: [(fn(Value) -> Value, &str); 3] = [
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

/// What a thread has allocated. Unlike time, it is the same on a busy machine.
#[derive(Clone, Copy, Default)]
struct Usage {
    allocations: usize,
    live: isize,
    peak: isize,
}

thread_local!(static USAGE: Cell<Usage> = const { Cell::new(Usage { allocations: 0, live: 0, peak: 0 }) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let Usage { allocations, live, peak } = USAGE.get();
    USAGE.set(Usage {
        allocations: allocations + usize::from(bytes > 0),
        live: live + bytes,
        peak: peak.max(live + bytes),
    });
}

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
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

#[test]
fn planning_grows_linearly() {
    for device in devices() {
        let [small, large] = [30, 300].map(|layers| {
            USAGE.take();
            let (start, g) = (Instant::now(), Graph::new(&device));
            let (plan, _) = g.build(transformer(&g, layers), &Options::new()).unwrap();
            let (time, usage @ Usage { allocations, peak, .. }) = (start.elapsed(), USAGE.get());
            let (kernels, workspace) = (plan.kernel_count(), plan.workspace_size().unwrap());
            println!("{layers} layers on {device}: {kernels} kernels, {time:.2?}, {allocations} allocations, a peak of {peak} bytes");
            (usage, workspace)
        });
        assert!(large.0.allocations < 11 * small.0.allocations && large.0.peak < 13 * small.0.peak, "on {device}");
        assert_eq!(large.1, small.1, "the workspace on {device}");
    }
}
