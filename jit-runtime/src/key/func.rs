//! Functions and closures as arguments.

use std::any::type_name;
use std::ops::Deref;

use super::CacheKey;
use super::writer::{KeyWriter, Tag};
use crate::__frames_itself;

/// A function or a closure, keyed by its identity, and by `K` for what it captures. The function
/// [`Func()`] makes one, and the body calls it as it would the closure.
#[derive(Clone, Copy)]
pub struct Func<F, K = ()> {
    function: F,
    captures: K,
}

/// Passes a function, or a closure that captures nothing. Each has a plan of its own.
///
/// ```
/// use gpu_jit::prelude::*;
///
/// #[gpu_jit(run)]
/// fn apply(g: &Graph, x: &Tensor, f: Func<impl Fn(Value) -> Value, impl CacheKey>) -> Value {
///     f(g.input(x))
/// }
///
/// let x = Tensor::from_slice(&[-1.0f32, 2.0], [2], &Device::cpu())?;
/// assert_eq!(apply(&x, Func(Value::relu))?.to_vec::<f32>()?, [0.0, 2.0]);
/// let step = 0.5;
/// assert_eq!(apply(&x, Func::keyed(step, |x| x + step))?.to_vec::<f32>()?, [-0.5, 2.5]);
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[expect(non_snake_case, reason = "it reads as the type's constructor")]
#[inline]
pub fn Func<F>(function: F) -> Func<F> {
    const {
        assert!(
            size_of::<F>() == 0,
            "this closure captures values, which its type does not tell apart: write `Func::keyed(captured_values, closure)`"
        );
    }
    Func { function, captures: () }
}

impl<F, K: CacheKey> Func<F, K> {
    /// Passes a closure that captures. `captures` must hold all that it depends on.
    pub fn keyed(captures: K, function: F) -> Self {
        Self { function, captures }
    }
}

impl<F, K> Deref for Func<F, K> {
    type Target = F;
    fn deref(&self) -> &F {
        &self.function
    }
}

impl<F, K: CacheKey> CacheKey for Func<F, K> {
    #[inline]
    fn key<'a>(&'a self, key: &mut KeyWriter<'a>) {
        key.typed(Tag::Function, 0, typeid::of::<F>());
        key.note("function", type_name::<F>);
        key.field("captures", &self.captures);
    }

    __frames_itself!();
}
