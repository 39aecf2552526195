//! Comparison within PyTorch's tolerances.

use gpu_jit::{DType, Tensor};

use crate::values;

/// How far a result may be from what is expected: `absolute + relative * |expected|`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

impl Tolerance {
    /// That of `torch.testing.assert_close`. Integers are exact.
    pub fn of(dtype: DType) -> Self {
        let (relative, absolute) = match dtype {
            DType::F64 => (1e-7, 1e-7),
            DType::F32 => (1.3e-6, 1e-5),
            DType::F16 => (1e-3, 1e-5),
            DType::BF16 => (1.6e-2, 1e-5),
            _ => (0.0, 0.0),
        };
        Self { relative, absolute }
    }

    /// Widened for a reduction of this length, by its square root.
    pub fn over(self, length: usize) -> Self {
        let growth = (length.max(1) as f64).sqrt();
        Self { relative: self.relative * growth, absolute: self.absolute * growth }
    }

    /// Whether `got` is near enough. NaN matches NaN, and an infinity only itself.
    pub fn admits(self, got: f64, expected: f64) -> bool {
        if expected.is_finite() {
            (got - expected).abs() <= self.absolute + self.relative * expected.abs()
        } else {
            got == expected || got.is_nan() && expected.is_nan()
        }
    }

    /// Panics unless each element of `got`, in row-major order, is near enough.
    #[track_caller]
    pub fn check(self, got: &Tensor, expected: &[f64]) {
        let (device, values) = (got.device(), values(got));
        assert_eq!(values.len(), expected.len(), "the number of elements of {got:?}");
        let mut wrong = (0..values.len()).filter(|&place| !self.admits(values[place], expected[place]));
        if let Some(place) = wrong.next() {
            let (count, got, expected) = (1 + wrong.count(), values[place], expected[place]);
            panic!(
                "on {device}, {count} of {} elements are wrong; at {place} expected {expected}, got {got}",
                values.len()
            );
        }
    }
}

/// Panics unless `got` is within its type's tolerance of `expected`.
#[track_caller]
pub fn assert_close(got: &Tensor, expected: &[f64]) {
    Tolerance::of(got.dtype()).check(got, expected);
}
