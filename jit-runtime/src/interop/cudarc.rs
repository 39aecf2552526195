//! cudarc's slices and views, as tensors of one axis. Work on them goes to their own stream.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError,
};

use crate::backend::RawStream;
use crate::device::{Device, Stream};
use crate::dtype::{DType, Element};
use crate::error::{Error, Result, err};
use crate::key::foreign_keys;
use crate::sync::lock;
use crate::tensor::{TensorDesc, TensorRef};
use crate::trace::inputs::ForeignTensor;

/// A loan whose work goes to `stream`.
///
/// # Safety
/// As [`TensorRef::from_raw`], for memory of the stream's context.
pub(super) unsafe fn on_stream<'a>(
    stream: &Arc<CudaStream>,
    address: u64,
    (shape, strides): (&[usize], &[usize]),
    dtype: DType,
) -> Result<TensorRef<'a>> {
    if !stream.context().is_primary() {
        return Err(err!(Argument, "it is not in its GPU's primary context: open that with `CudaContext::new`"));
    }
    let device = Device::cuda(stream.context().ordinal())?;
    // SAFETY: the caller's promise.
    let loan = unsafe { TensorRef::from_raw(address as *const _, shape, strides, dtype, &device)? };
    Ok(loan.on(kept(stream)))
}

/// Workspaces and results refer to the stream that last used them, so it is never destroyed.
fn kept(stream: &Arc<CudaStream>) -> Stream {
    static KEPT: Mutex<BTreeMap<usize, Arc<CudaStream>>> = Mutex::new(BTreeMap::new());
    let handle = stream.cu_stream() as usize;
    lock(&KEPT).entry(handle).or_insert_with(|| stream.clone());
    Stream(RawStream(handle))
}

fn lend<T: Element>(slice: &impl DevicePtr<T>) -> Result<TensorRef<'_>> {
    let (address, order) = slice.device_ptr(slice.stream());
    // SAFETY: the slice and its stream are borrowed, and `order` keeps later writers behind the work.
    Ok(unsafe { on_stream(slice.stream(), address, (&[slice.len()], &[1]), T::DTYPE)? }.holding(order))
}

fn lend_mut<T: Element>(slice: &mut impl DevicePtrMut<T>) -> Result<TensorRef<'_>> {
    let (length, stream) = (slice.len(), &slice.stream().clone());
    // SAFETY: the slice holds the stream, on the heap, for as long as it is borrowed.
    let (address, order) = slice.device_ptr_mut(unsafe { &*Arc::as_ptr(stream) });
    // SAFETY: the slice is borrowed mutably, and `order` keeps its later users behind the work.
    Ok(unsafe { on_stream(stream, address, (&[length], &[1]), T::DTYPE)?.writable() }.holding(order))
}

/// A new result's elements on `stream`, and a writable loan of them.
///
/// # Safety
/// The loan is dropped before the slice is used or dropped.
pub(super) unsafe fn result<T: Element + DeviceRepr>(
    stream: &Arc<CudaStream>,
    desc: &TensorDesc,
) -> Result<(CudaSlice<T>, TensorRef<'static>)> {
    if desc.dtype() != T::DTYPE {
        return Err(err!(Argument, "it is {}, and not {}", desc.layout, T::DTYPE));
    }
    let refused = |error: DriverError| -> Error { err!(OutOfMemory, "cannot allocate {}: {error}", desc.layout) };
    // SAFETY: the plan writes every element before anything reads one.
    let mut slice = unsafe { stream.alloc::<T>(desc.layout.span) }.map_err(refused)?;
    let address = slice.device_ptr_mut(stream).0;
    // SAFETY: the slice holds the whole span and the stream, and nothing else has it yet.
    let loan = unsafe { on_stream(stream, address, (desc.shape(), desc.strides()), T::DTYPE)?.writable() };
    Ok((slice, loan))
}

/// Makes its users on other streams wait for the work that is on its own.
pub(super) fn record_write<T>(slice: &mut CudaSlice<T>) {
    let stream = slice.stream().clone();
    drop(slice.device_ptr_mut(&stream));
}

impl<T: Element + DeviceRepr> ForeignTensor for CudaSlice<T> {
    fn lend(&self) -> Result<TensorRef<'_>> {
        lend(self)
    }

    fn lend_mut(&mut self) -> Result<TensorRef<'_>> {
        lend_mut(self)
    }

    fn origin(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.stream().clone()))
    }

    unsafe fn create(desc: &TensorDesc, origins: &[Box<dyn Any>]) -> Result<(Self, TensorRef<'static>)> {
        let stream = origins.iter().find_map(|origin| origin.downcast_ref());
        let stream = stream.ok_or_else(|| err!(Argument, "no argument is a slice of cudarc, whose stream it needs"))?;
        // SAFETY: the caller's promise.
        unsafe { result(stream, desc) }
    }

    fn written(&mut self) -> Result<()> {
        record_write(self);
        Ok(())
    }
}

impl<T: Element> ForeignTensor for CudaView<'_, T> {
    fn lend(&self) -> Result<TensorRef<'_>> {
        lend(self)
    }

    fn origin(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.stream().clone()))
    }
}

impl<T: Element> ForeignTensor for CudaViewMut<'_, T> {
    fn lend(&self) -> Result<TensorRef<'_>> {
        lend(self)
    }

    fn lend_mut(&mut self) -> Result<TensorRef<'_>> {
        lend_mut(self)
    }

    fn origin(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.stream().clone()))
    }
}

foreign_keys!([T: Element + DeviceRepr] CudaSlice<T>, [T: Element] CudaView<'_, T>, [T: Element] CudaViewMut<'_, T>);
