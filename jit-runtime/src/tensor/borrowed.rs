//! A borrowed description of any tensor, which is what a plan binds.

use std::borrow::Cow;
use std::fmt;
use std::rc::Rc;

use super::{Storage, Tensor};
use crate::backend::RawStream;
use crate::device::{Device, Stream};
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::layout::{Layout, Spec};

/// Anything, held only to be dropped.
pub(crate) trait Held {}
impl<T> Held for T {}

/// Another library's lock on memory that several of its tensors may share.
pub(crate) trait Lock {
    /// Equal for loans that share the lock.
    fn id(&self) -> [usize; 2];

    fn take(&self) -> Result<Box<dyn Held + '_>>;
}

/// Takes each lock once, and in one order. A second read guard would deadlock behind a waiting writer.
pub(crate) fn lock_all<'t, 'a: 't>(
    loans: impl IntoIterator<Item = &'t TensorRef<'a>>,
) -> Result<Vec<Box<dyn Held + 't>>> {
    let mut locks: Vec<_> = loans.into_iter().filter_map(|loan| loan.lock.as_deref()).collect();
    locks.sort_unstable_by_key(|lock| lock.id());
    locks.dedup_by_key(|lock| lock.id());
    locks.into_iter().map(Lock::take).collect()
}

/// A loan of a tensor's memory, ours or foreign, for reading or for writing too.
pub struct TensorRef<'a> {
    pub(crate) layout: Cow<'a, Layout>,
    /// That of its first element, to which it is aligned.
    pub(crate) address: usize,
    /// Missing for foreign memory.
    pub(crate) storage: Option<&'a Storage>,
    pub(crate) writable: bool,
    /// The stream that the work on foreign memory goes to.
    pub(crate) stream: Option<RawStream>,
    guard: Option<Box<dyn Held + 'a>>,
    /// The memory may be used only under it: see [`lock_all`].
    pub(crate) lock: Option<Rc<dyn Lock + 'a>>,
}

impl<'a> TensorRef<'a> {
    /// Lends foreign memory for reading. Strides count elements.
    ///
    /// # Safety
    /// For `'a`, and until the device has finished the work that uses it, all from the first element
    /// to the last is initialised memory of `device`, and nothing writes those elements.
    pub unsafe fn from_raw(
        address: *const std::ffi::c_void,
        shape: &[usize],
        strides: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let layout = Spec::new(device.id(), dtype, shape, strides).intern()?;
        let address = address as usize;
        if layout.span > 0 && (address == 0 || address.checked_add(layout.bytes()).is_none()) {
            return Err(err!(Argument, "{address:#x} is not the address of a tensor"));
        }
        if layout.span > 0 && !address.is_multiple_of(dtype.bytes()) {
            return Err(err!(Argument, "the address {address:#x} is not aligned to an element of {dtype}"));
        }
        Ok(Self {
            layout: Cow::Owned(layout),
            address,
            storage: None,
            writable: false,
            stream: None,
            guard: None,
            lock: None,
        })
    }

    /// Lends it for writing too.
    ///
    /// # Safety
    /// It came from [`from_raw`](Self::from_raw), its elements may be written, and nothing but the
    /// call that it is bound to uses them meanwhile.
    pub unsafe fn writable(self) -> Self {
        Self { writable: true, ..self }
    }

    /// Says that the work on this foreign memory goes to `stream`. A call that names no stream then uses that one.
    pub fn on(self, stream: Stream) -> Self {
        Self { stream: Some(stream.0), ..self }
    }

    /// Keeps `guard`, such as a lock on the memory, until the work has been enqueued.
    pub fn holding(mut self, guard: impl Sized + 'a) -> Self {
        self.guard = Some(Box::new((guard, self.guard.take())));
        self
    }

    /// The same loan, for a shorter time, in which its lock is held.
    #[inline]
    pub(crate) fn reborrow(&self) -> TensorRef<'_> {
        TensorRef { layout: Cow::Borrowed(&self.layout), guard: None, lock: None, ..*self }
    }

    /// The same loan, for a shorter time, with its lock still to be taken.
    pub(crate) fn relend(&self) -> TensorRef<'_> {
        TensorRef { lock: self.lock.clone(), ..self.reborrow() }
    }
}

impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorRef({})", self.layout)
    }
}

/// What a plan can bind: `&Tensor` to read, `&mut Tensor` to write, or a loan of foreign memory.
pub trait IntoTensorRef<'a> {
    /// Makes the loan.
    fn into_tensor_ref(self) -> Result<TensorRef<'a>>;
}

impl Tensor {
    /// Lends it for reading.
    #[inline]
    pub(crate) fn lend(&self) -> TensorRef<'_> {
        let (layout, storage) = (Cow::Borrowed(&self.layout), Some(&*self.storage));
        TensorRef { layout, address: self.address, storage, writable: false, stream: None, guard: None, lock: None }
    }
}

impl<'a> IntoTensorRef<'a> for &'a Tensor {
    #[inline]
    fn into_tensor_ref(self) -> Result<TensorRef<'a>> {
        Ok(self.lend())
    }
}

impl<'a> IntoTensorRef<'a> for &'a mut Tensor {
    #[inline]
    fn into_tensor_ref(self) -> Result<TensorRef<'a>> {
        self.begin_write()?;
        Ok(TensorRef { writable: true, ..self.lend() })
    }
}

impl<'a> IntoTensorRef<'a> for TensorRef<'a> {
    #[inline]
    fn into_tensor_ref(self) -> Result<Self> {
        Ok(self)
    }
}
