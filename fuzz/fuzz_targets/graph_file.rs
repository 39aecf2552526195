//! Graph files are refused, or planned and run, and never cause a panic or a stray access.

#![no_main]

use gpu_jit_tests::{graph_file, try_graph_file};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

fuzz_target!(|text: &[u8]| {
    try_graph_file(text);
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    gpu_jit_fuzz::mutate(data, size, max_size, seed, graph_file)
});
