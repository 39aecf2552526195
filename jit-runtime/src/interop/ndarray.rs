//! ndarray's arrays and views.

use std::any::Any;

use ndarray::{ArcArray, Array, ArrayRef, ArrayView, ArrayViewMut, CowArray, Dimension, IxDyn, ShapeBuilder};

use super::{forwards, host_result};
use crate::device::Device;
use crate::dtype::Element;
use crate::error::{Result, err};
use crate::key::foreign_keys;
use crate::tensor::{TensorDesc, TensorRef};
use crate::trace::inputs::ForeignTensor;

/// # Safety
/// These describe an array that is borrowed for `'a`.
unsafe fn lend<'a, T: Element>(first: *const T, shape: &[usize], strides: &[isize]) -> Result<TensorRef<'a>> {
    let strides = forwards(shape, strides.iter().map(|&stride| stride as i64))?;
    // SAFETY: the array's elements lie in one allocation of the host, and the borrow keeps them from writers.
    unsafe { TensorRef::from_raw(first.cast(), shape, &strides, T::DTYPE, &Device::cpu()) }
}

impl<T: Element, D: Dimension> ForeignTensor for ArrayRef<T, D> {
    fn lend(&self) -> Result<TensorRef<'_>> {
        // SAFETY: `self` is borrowed.
        unsafe { lend(self.as_ptr(), self.shape(), self.strides()) }
    }

    fn lend_mut(&mut self) -> Result<TensorRef<'_>> {
        let first = self.as_mut_ptr();
        // SAFETY: a mutable `ArrayRef` is the only way to its elements.
        unsafe { Ok(lend(first, self.shape(), self.strides())?.writable()) }
    }
}

impl<T: Element, D: Dimension> ForeignTensor for Array<T, D> {
    fn lend(&self) -> Result<TensorRef<'_>> {
        ArrayRef::lend(self)
    }

    fn lend_mut(&mut self) -> Result<TensorRef<'_>> {
        ArrayRef::lend_mut(self)
    }

    unsafe fn create(desc: &TensorDesc, _: &[Box<dyn Any>]) -> Result<(Self, TensorRef<'static>)> {
        // SAFETY: the array takes over the vector's allocation, and the caller promises the rest.
        let (elements, loan) = unsafe { host_result(desc)? };
        let shape = IxDyn(desc.shape());
        let array = match desc.layout.is_contiguous() {
            true => Array::from_shape_vec(shape, elements),
            false => Array::from_shape_vec(shape.strides(IxDyn(desc.strides())), elements),
        };
        let array = array.and_then(Array::into_dimensionality);
        Ok((
            array.map_err(|error| err!(Argument, "it is {}, which the array cannot hold: {error}", desc.layout))?,
            loan,
        ))
    }
}

impl<T: Element, D: Dimension> ForeignTensor for ArrayViewMut<'_, T, D> {
    fn lend(&self) -> Result<TensorRef<'_>> {
        ArrayRef::lend(self)
    }

    fn lend_mut(&mut self) -> Result<TensorRef<'_>> {
        ArrayRef::lend_mut(self)
    }
}

macro_rules! read_only {
    ($($array:ty),*) => {$(
        impl<T: Element, D: Dimension> ForeignTensor for $array {
            fn lend(&self) -> Result<TensorRef<'_>> {
                ArrayRef::lend(self)
            }
        }
    )*};
}
read_only!(ArrayView<'_, T, D>, ArcArray<T, D>, CowArray<'_, T, D>);

foreign_keys! {
    [T: Element, D: Dimension] ArrayRef<T, D>,
    [T: Element, D: Dimension] Array<T, D>,
    [T: Element, D: Dimension] ArrayView<'_, T, D>,
    [T: Element, D: Dimension] ArrayViewMut<'_, T, D>,
    [T: Element, D: Dimension] ArcArray<T, D>,
    [T: Element, D: Dimension] CowArray<'_, T, D>
}
