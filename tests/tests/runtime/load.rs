//! Plans among many threads, and the life of the process.

use std::sync::{Barrier, mpsc};
use std::{fs, thread};

use gpu_jit::prelude::*;
use gpu_jit_tests::{cpu, devices, private_cache};

use crate::{HEAP, child, floats, read, two_layers, two_layers_case};

#[test]
fn sixty_four_threads_execute_one_plan() {
    for device in devices() {
        let ((plan, _), start) = (two_layers(16, &device, &Options::new()), Barrier::new(64));
        let work = |value: usize| {
            let ([x, w], expected) = two_layers_case(16, value as f32, &device);
            start.wait();
            (0..10).for_each(|_| assert_eq!(read(&plan.launch([&x, &w]).unwrap()[0]), expected));
        };
        thread::scope(|scope| (0..64).for_each(|value| _ = scope.spawn(move || work(value))));
    }
}

#[gpu_jit(run, capacity = 8)]
fn double(g: &Graph, x: &Tensor) -> Value {
    g.input(x) * 2.0
}

/// In a process of its own, since it counts what the whole process holds.
fn stays_flat(test: &str, shapes: usize) {
    if child::job().is_none() {
        return drop(child::run(child::command(test, "", &private_cache()).env("GPU_JIT_CACHE", "0")));
    }
    let held_after = |sizes: std::ops::Range<usize>| {
        for size in sizes {
            // The C compiler would take most of the time, so it builds one plan in twenty.
            let device = if size % 20 == 0 { cpu() } else { Device::interpreter() };
            assert_eq!(read(&double(&floats(&vec![1.5; size], [size], &device)).unwrap()), vec![3.0; size]);
        }
        let maps = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        (maps, fs::read_dir("/proc/self/fd").unwrap().count(), HEAP.get().1)
    };
    let (before, after) = (held_after(100..140), held_after(140..100 + shapes));
    assert!(after.0 <= before.0 + 16 && after.1 == before.1 && after.2 < before.2 + 50_000, "{before:?} {after:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn four_hundred_shapes_through_a_small_cache_leak_nothing() {
    stays_flat("load::four_hundred_shapes_through_a_small_cache_leak_nothing", 400);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "slow"]
fn ten_thousand_shapes_through_a_small_cache_leak_nothing() {
    stays_flat("load::ten_thousand_shapes_through_a_small_cache_leak_nothing", 10_000);
}

#[test]
fn exit_with_plans_cached_and_work_in_flight() {
    if child::job().is_none() {
        let test = "load::exit_with_plans_cached_and_work_in_flight";
        return (0..5).for_each(|_| drop(child::run(&mut child::command(test, "", &private_cache()))));
    }
    for device in devices() {
        let (started, running) = mpsc::sync_channel(0);
        thread::spawn(move || {
            let x = Tensor::zeros([if device.is_cuda() { 1 << 10 } else { 1 << 18 }], DType::F32, &device).unwrap();
            loop {
                double(&x).unwrap();
                let _ = started.try_send(());
            }
        });
        running.recv().unwrap();
    }
}

#[test]
fn finding_the_best_device_never_panics() {
    let Some(asked) = child::job() else {
        let run = |name| {
            let mut command = child::command("load::finding_the_best_device_never_panics", name, &private_cache());
            child::run(command.env("GPU_JIT_DEVICE", name)).len()
        };
        return assert_eq!(["", "interpreter", "abacus"].map(run), [0, 0, 1]);
    };
    // As in a `panic = "abort"` build, no panic can be caught.
    std::panic::set_hook(Box::new(|_| std::process::abort()));
    let best = Device::best();
    assert_eq!(best, asked.parse().or_else(|_| Device::cuda(0)).unwrap_or_else(|_| Device::cpu()));
}
