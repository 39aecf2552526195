//! Other libraries' tensors. Each is a `ForeignTensor`, and none is copied.

#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "cudarc")]
mod cudarc;
mod dlpack;
#[cfg(feature = "ndarray")]
mod ndarray;

pub use dlpack::DlPack;

use crate::error::{Result, err};
use crate::layout::Dims;

/// Signed strides as ours. One that is never stepped along may be negative.
fn forwards(shape: &[usize], strides: impl Iterator<Item = i64>) -> Result<Dims> {
    let forward = |(axis, (&size, stride)): (usize, (&usize, i64))| match size > 1 && stride < 0 {
        true => Err(err!(Argument, "its axis {axis} runs backwards: pass it forwards, and `flip` it in the graph")),
        false => Ok(stride.unsigned_abs() as usize),
    };
    shape.iter().zip(strides).enumerate().map(forward).collect()
}

/// A new result's elements, in the order of memory, and a writable loan of them.
///
/// # Safety
/// The loan is dropped before the elements are used, dropped, or moved out of their allocation.
#[cfg(any(feature = "candle", feature = "ndarray"))]
unsafe fn host_result<T: crate::Element>(desc: &crate::TensorDesc) -> Result<(Vec<T>, crate::TensorRef<'static>)> {
    if desc.device().is_cuda() || desc.dtype() != T::DTYPE {
        return Err(err!(Argument, "it is {}, and not {} on the host", desc.layout, T::DTYPE));
    }
    let mut elements = crate::tensor::filled::<T>(desc.layout.span)?;
    let address = elements.as_mut_ptr().cast_const().cast();
    // SAFETY: the vector holds the whole span, and nothing else has it yet.
    let loan = unsafe {
        crate::TensorRef::from_raw(address, desc.shape(), desc.strides(), T::DTYPE, desc.device())?.writable()
    };
    Ok((elements, loan))
}
