//! How both targets make their inputs.

use gpu_jit_tests::{Rng, mutated};

/// Changes the first `size` bytes of `data` as JSON, or as plain bytes, or starts afresh from a valid
/// `sample`, so that no corpus is needed. Gives the new size.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32, sample: fn(u64) -> Vec<u8>) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let text = match rng.u16(..300) {
        0 => Some(sample(rng.u64(..))),
        1..75 => None,
        _ => mutated(&data[..size], &mut rng),
    };
    match text.filter(|text| text.len() <= max_size) {
        Some(text) => {
            data[..text.len()].copy_from_slice(&text);
            text.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
}
