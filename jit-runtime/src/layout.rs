//! All that a plan assumes of a tensor, interned so that comparing two is comparing addresses.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, Weak};

use dashmap::DashMap;
use once_cell::sync::Lazy;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::dtype::DType;
use crate::error::{Result, err};

/// The most axes that a tensor has.
pub(crate) const MAX_RANK: usize = 32;

/// The most elements that a tensor has, or reaches over. Its bytes then fit an i64 many times.
pub(crate) const MAX_ELEMENTS: usize = 1 << 48;

/// A size or a stride for each axis.
pub(crate) type Dims = SmallVec<[usize; 5]>;

/// Which device, as plain data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DeviceId {
    Cpu,
    Interpreter,
    Cuda(u32),
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Interpreter => f.pad("interpreter"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

/// What else about a tensor changes its plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Flags {
    /// What is computed from it may be kept between calls.
    pub constant: bool,
}

/// A layout by value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub device: DeviceId,
    pub dtype: DType,
    pub flags: Flags,
    pub shape: Dims,
    /// In elements.
    pub strides: Dims,
}

/// The strides of a row-major tensor.
pub(crate) fn contiguous(shape: &[usize]) -> Dims {
    let mut strides = Dims::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

impl Spec {
    /// With no flags.
    pub fn new(device: DeviceId, dtype: DType, shape: &[usize], strides: &[usize]) -> Self {
        Self {
            device,
            dtype,
            flags: Flags::default(),
            shape: Dims::from_slice(shape),
            strides: Dims::from_slice(strides),
        }
    }

    pub fn contiguous(device: DeviceId, dtype: DType, shape: &[usize]) -> Self {
        Self::new(device, dtype, shape, &contiguous(shape))
    }

    /// The size and the stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The one layout with this value. It is an error if that passes a limit.
    pub fn intern(self) -> Result<Layout> {
        if let Some(known) = TABLE.get(&self).and_then(|entry| entry.upgrade()) {
            return Ok(Layout(known));
        }
        let (elements, span) = self.measure()?;
        let mut entry = TABLE.entry(self).or_default();
        Ok(Layout(entry.upgrade().unwrap_or_else(|| {
            let spec = entry.key().clone();
            let new = Arc::new(Interned { elements, span, disjoint: elements == 0 || spec.is_disjoint(), spec });
            *entry = Arc::downgrade(&new);
            new
        })))
    }

    /// The number of elements, and the number from the first to the last.
    fn measure(&self) -> Result<(usize, usize)> {
        let Self { shape, strides, .. } = self;
        if shape.len() != strides.len() {
            return Err(err!(Argument, "shape {shape:?} and strides {strides:?} differ in length"));
        }
        if shape.len() > MAX_RANK {
            return Err(err!(Limit, "a tensor has at most {MAX_RANK} axes, not {}", shape.len()));
        }
        let elements = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        let reach = |(size, stride): (usize, usize)| size.saturating_sub(1).saturating_mul(stride);
        let span = self.axes().map(reach).fold(1, usize::saturating_add);
        if strides.iter().fold(elements.max(span), |most, &stride| most.max(stride)) > MAX_ELEMENTS {
            return Err(err!(Limit, "shape {shape:?} with strides {strides:?} passes the limit of 2^48 elements"));
        }
        Ok(if shape.contains(&0) { (0, 0) } else { (elements, span) })
    }

    fn is_disjoint(&self) -> bool {
        let mut axes: SmallVec<[_; 5]> = self.axes().filter(|&(size, _)| size > 1).collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let widen = |last: usize, &(size, stride): &(usize, usize)| (stride > last).then(|| last + (size - 1) * stride);
        axes.iter().try_fold(0, widen).is_some()
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if self.strides != contiguous(&self.shape) {
            write!(f, " with strides {:?}", self.strides)?;
        }
        write!(f, " on {}", self.device)
    }
}

/// A [`Spec`] that is within the limits, and what follows from it.
#[derive(Debug)]
pub(crate) struct Interned {
    spec: Spec,
    pub elements: usize,
    /// The number of elements from the first to the last; 0 if there are none.
    pub span: usize,
    /// Whether it is proved that no two elements share an address.
    pub disjoint: bool,
}

/// The layouts that are in use. One leaves when its last handle goes.
static TABLE: Lazy<DashMap<Spec, Weak<Interned>, FxBuildHasher>> = Lazy::new(DashMap::default);

impl Drop for Interned {
    fn drop(&mut self) {
        // Another thread may have interned this value anew since the last handle went.
        TABLE.remove_if(&self.spec, |_, entry| entry.strong_count() == 0);
    }
}

impl Deref for Interned {
    type Target = Spec;
    #[inline]
    fn deref(&self) -> &Spec {
        &self.spec
    }
}

/// A handle to an interned layout. Two that are alive are equal exactly when their addresses are.
#[derive(Clone, Debug)]
pub(crate) struct Layout(Arc<Interned>);

impl Layout {
    /// Stands for the value only while a handle to it is held.
    #[inline]
    pub fn address(&self) -> usize {
        // Less the counts that come before the value, it is what the handle holds, and takes no arithmetic.
        Arc::as_ptr(&self.0) as usize - 2 * size_of::<usize>()
    }

    /// The value, to change and intern again.
    pub fn spec(&self) -> Spec {
        self.0.spec.clone()
    }

    /// The bytes from the first element to the end of the last.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.span * self.dtype.bytes()
    }

    pub fn is_contiguous(&self) -> bool {
        let next = |expected, (size, stride)| (size == 1 || stride == expected).then_some(expected * size);
        self.elements == 0 || self.axes().rev().try_fold(1, next).is_some()
    }
}

impl Deref for Layout {
    type Target = Interned;
    #[inline]
    fn deref(&self) -> &Interned {
        &self.0
    }
}

impl PartialEq for Layout {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Layout {}

impl Hash for Layout {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.address());
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.spec.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_layouts_are_one_and_leave_with_their_last_handle() {
        let spec = Spec::contiguous(DeviceId::Cuda(77), DType::F16, &[3, 5]);
        let (first, second) = (spec.clone().intern().unwrap(), spec.clone().intern().unwrap());
        assert_eq!(first.address(), second.address());
        drop(first);
        assert!(TABLE.contains_key(&spec));
        drop(second);
        assert!(!TABLE.contains_key(&spec));
    }
}
