#![no_main]

use gpu_jit_tests::{manifest, try_manifest};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

fuzz_target!(|text: &[u8]| _ = try_manifest(text));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    gpu_jit_fuzz::mutate(data, size, max_size, seed, manifest)
});
