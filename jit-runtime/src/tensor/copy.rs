//! Copies between layouts, devices and the host. Those that rearrange elements go through the host.

use std::borrow::Cow;

use super::{Tensor, TensorRef, watch};
use crate::backend::Backend;
use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::error::{Result, err};
use crate::layout::{Dims, Layout, Spec, contiguous};

impl Tensor {
    /// Its elements in row-major order, once the work on the device's stream is done.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.lend().to_vec(self.device().backend())
    }

    /// The bytes of its elements, in row-major order.
    #[track_caller]
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = filled(self.layout.elements * self.dtype().bytes())?;
        self.lend().read(self.device().backend(), &mut bytes)?;
        Ok(bytes)
    }

    /// Its elements with no copy, if it is contiguous and on the host.
    #[track_caller]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        check_type::<T>(&self.layout)?;
        watch::read_data(self.storage.id)?;
        if !self.device().backend().is_host() || !self.layout.is_contiguous() {
            return Err(err!(Argument, "{} is not a slice of the host's memory: use `to_vec`", self.layout));
        }
        // SAFETY: it is initialised host memory of this length, and a write needs the only handle, mutably.
        let bytes = unsafe { std::slice::from_raw_parts(self.address as *const u8, self.layout.bytes()) };
        if T::DTYPE == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return Err(err!(Argument, "{} has bytes that are not 0 or 1: `to_vec` reads them as true", self.layout));
        }
        // SAFETY: the address is aligned to an element, and these bytes are values of `T`.
        Ok(unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), self.layout.elements) })
    }

    /// A contiguous copy with storage of its own.
    #[track_caller]
    pub fn copy(&self) -> Result<Self> {
        self.copy_to(self.device())
    }

    /// Itself if it is contiguous, else a copy that is.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copy() }
    }

    /// Itself if it is on `device`, else a copy there. As in PyTorch, that keeps the strides of a
    /// tensor that has neither gaps nor repeats, and is otherwise contiguous.
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if device == self.device() {
            Ok(self.clone())
        } else if self.layout.disjoint && self.layout.span == self.layout.elements {
            self.copy_span(device)
        } else {
            self.copy_to(device)
        }
    }

    /// A copy with these strides. Where they make elements overlap, those must be equal.
    #[track_caller]
    pub(crate) fn with_strides(&self, strides: Dims) -> Result<Self> {
        let layout = Spec { strides, ..self.layout.spec() }.intern()?;
        let (data, mut span) = (self.to_bytes()?, filled(layout.bytes())?);
        rearrange(&layout, (&data, &contiguous(&layout.shape)), (&mut span, &layout.strides));
        let copy = Self::allocate(layout, self.device(), self.device().backend().stream())?;
        copy.upload(&span)?;
        if !copy.layout.disjoint && copy.to_bytes()? != data {
            return Err(err!(Argument, "the elements of {} overlap, and these values differ there", copy.layout));
        }
        Ok(copy)
    }

    /// Overwrites its elements with those of a tensor of its type and shape, on any device.
    #[track_caller]
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        if (source.dtype(), &source.layout.shape) != (self.dtype(), &self.layout.shape) {
            return Err(err!(Argument, "cannot copy {} into {}", source.layout, self.layout));
        }
        self.write(&source.to_bytes()?)
    }

    /// Overwrites its elements, in row-major order.
    pub fn copy_from_slice<T: Element>(&mut self, data: &[T]) -> Result<()> {
        check_type::<T>(&self.layout)?;
        self.write(bytemuck::cast_slice(data))
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        check_length(&self.layout, data)?;
        if !self.layout.disjoint {
            return Err(err!(Argument, "cannot write {}, whose elements overlap", self.layout));
        }
        self.begin_write()?;
        if self.layout.is_contiguous() {
            return self.upload(data);
        }
        let mut span = filled(self.layout.bytes())?;
        span.copy_from_slice(&self.lend().span(self.device().backend())?);
        rearrange(&self.layout, (data, &contiguous(&self.layout.shape)), (&mut span, &self.layout.strides));
        self.upload(&span)
    }

    /// Writes its whole span. The caller has just made it, or has begun a write.
    pub(super) fn upload(&self, span: &[u8]) -> Result<()> {
        assert_eq!(span.len(), self.layout.bytes());
        if span.is_empty() {
            return Ok(());
        }
        // SAFETY: the span lies within the storage, to which there is no other handle.
        unsafe { self.device().backend().upload(span, self.address) }
    }

    #[track_caller]
    fn copy_to(&self, device: &Device) -> Result<Self> {
        if self.layout.is_contiguous() {
            return self.reshape(&self.layout.shape)?.copy_span(device);
        }
        let copy = Self::from_bytes(&self.to_bytes()?, &self.layout.shape, self.dtype(), device)?;
        Ok(if self.is_constant() { copy.constant() } else { copy })
    }

    #[track_caller]
    fn copy_span(&self, device: &Device) -> Result<Self> {
        watch::read_data(self.storage.id)?;
        let layout = Spec { device: device.id(), ..self.layout.spec() }.intern()?;
        let copy = Self::allocate(layout, device, device.backend().stream())?;
        copy.upload(&self.lend().span(self.device().backend())?)?;
        Ok(copy)
    }

    /// Moves a tensor that is mapped from a file to memory of its own.
    #[cold]
    pub(super) fn unmap(&mut self) -> Result<()> {
        *self = self.copy_span(self.device())?;
        Ok(())
    }
}

/// In each of these, `backend` is that of the tensor's device.
impl TensorRef<'_> {
    #[track_caller]
    pub(crate) fn to_vec<T: Element>(&self, backend: &dyn Backend) -> Result<Vec<T>> {
        check_type::<T>(&self.layout)?;
        let mut values = filled::<T>(self.layout.elements)?;
        // SAFETY: any bytes are a value of every element type but bool, and those are mended below.
        let bytes = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(&*values)) };
        let read = self.read(backend, bytes);
        if T::DTYPE == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte != 0).into());
        }
        read.map(|()| values)
    }

    /// Fills `to`, which has room for exactly its elements, in row-major order.
    #[track_caller]
    fn read(&self, backend: &dyn Backend, to: &mut [u8]) -> Result<()> {
        if let Some(storage) = self.storage {
            watch::read_data(storage.id)?;
        }
        if !self.layout.is_contiguous() {
            let from = (&*self.span(backend)?, &*self.layout.strides);
            rearrange(&self.layout, from, (to, &contiguous(&self.layout.shape)));
        } else if !to.is_empty() {
            // SAFETY: a contiguous tensor's span is its elements.
            unsafe { backend.download(self.address, to)? };
        }
        Ok(())
    }

    /// The bytes from its first element to its last, on the host.
    pub(crate) fn span(&self, backend: &dyn Backend) -> Result<Cow<'_, [u8]>> {
        if self.layout.span == 0 {
            return Ok(Cow::Borrowed(&[]));
        }
        if backend.is_host() {
            // SAFETY: the span is initialised host memory, which is lent for as long as `self` lives.
            return Ok(unsafe { std::slice::from_raw_parts(self.address as *const u8, self.layout.bytes()) }.into());
        }
        let mut bytes = filled(self.layout.bytes())?;
        // SAFETY: the span is memory of this device.
        unsafe { backend.download(self.address, &mut bytes)? };
        Ok(bytes.into())
    }
}

fn check_type<T: Element>(layout: &Layout) -> Result<()> {
    if T::DTYPE == layout.dtype { Ok(()) } else { Err(err!(Argument, "{layout} does not hold {}", T::DTYPE)) }
}

pub(super) fn check_length(layout: &Layout, data: &[u8]) -> Result<()> {
    let (width, needed) = (layout.dtype.bytes(), layout.elements);
    if data.len() == needed * width {
        return Ok(());
    }
    Err(err!(Argument, "{layout} has {needed} elements, and the data has {}", data.len() as f64 / width as f64))
}

/// A vector of zeros, or an error where `vec!` would abort.
pub(crate) fn filled<T: Element>(length: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let refuse = |_| err!(OutOfMemory, "the host has no memory for {length} elements of {}", T::DTYPE);
    values.try_reserve_exact(length).map_err(refuse)?;
    values.resize(length, T::default());
    Ok(values)
}

/// Copies the elements of a tensor of the layout's type and shape between two spans with their strides.
fn rearrange(layout: &Layout, from: (&[u8], &[usize]), to: (&mut [u8], &[usize])) {
    fn walk<const WIDTH: usize>(layout: &Layout, from: (&[u8], &[usize]), to: (&mut [u8], &[usize])) {
        let (source, target) = (from.0.as_chunks::<WIDTH>().0, to.0.as_chunks_mut::<WIDTH>().0);
        let Some((&length, outer)) = layout.shape.split_last() else { return target[0] = source[0] };
        let mut index = Dims::from_elem(0, outer.len());
        for _ in 0..layout.elements / length.max(1) {
            let start = |strides: &[usize]| index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>();
            let (read, write) = (start(from.1), start(to.1));
            for i in 0..length {
                target[write + i * to.1[outer.len()]] = source[read + i * from.1[outer.len()]];
            }
            for (i, &size) in index.iter_mut().zip(outer).rev() {
                *i = (*i + 1) % size;
                if *i != 0 {
                    break;
                }
            }
        }
    }
    match layout.dtype.bytes() {
        1 => walk::<1>(layout, from, to),
        2 => walk::<2>(layout, from, to),
        4 => walk::<4>(layout, from, to),
        _ => walk::<8>(layout, from, to),
    }
}
