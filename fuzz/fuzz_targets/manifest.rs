//! Manifests are refused or can be shown, and never cause a panic.

#![no_main]

use gpu_jit_tests::{manifest, try_manifest};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

fuzz_target!(|text: &[u8]| {
    try_manifest(text);
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    gpu_jit_fuzz::mutate(data, size, max_size, seed, manifest)
});
