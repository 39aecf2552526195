//! Other ways to see a tensor's storage. None copies, but for a reshape that strides cannot express.

use super::Tensor;
use crate::error::{Result, err};
use crate::layout::{Dims, Spec, contiguous};

impl Tensor {
    /// A view with any shape and strides, that starts `offset` elements into the storage.
    #[track_caller]
    pub fn as_strided(&self, shape: impl AsRef<[usize]>, strides: impl AsRef<[usize]>, offset: usize) -> Result<Self> {
        let spec = Spec { shape: shape.as_ref().into(), strides: strides.as_ref().into(), ..self.shown().spec() };
        let (layout, width) = (spec.intern()?, self.dtype().bytes());
        let room = self.storage.bytes / width;
        if layout.span > 0 && offset.saturating_add(layout.span) > room {
            return Err(err!(Argument, "{layout} at offset {offset} reaches past its storage of {room} elements"));
        }
        let address = self.storage.memory.address() + offset.min(room) * width;
        Ok(Self { storage: self.storage.clone(), layout, address })
    }

    /// Swaps the last two axes. A vector or a scalar stays as it is.
    #[track_caller]
    pub fn t(&self) -> Self {
        self.transpose(-1, -2).unwrap_or_else(|_| self.clone())
    }

    /// Swaps two axes. A negative axis counts from the end.
    #[track_caller]
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let mut order: Vec<_> = (0..self.rank() as isize).collect();
        order.swap(self.axis("transpose", first)?, self.axis("transpose", second)?);
        self.permute(order)
    }

    /// Axis `i` of the view is axis `order[i]`.
    #[track_caller]
    pub fn permute(&self, order: impl AsRef<[isize]>) -> Result<Self> {
        let order = order.as_ref();
        let axes = order.iter().map(|&axis| self.axis("permute", axis)).collect::<Result<Dims>>()?;
        if axes.len() != self.rank() || !(0..self.rank()).all(|axis| axes.contains(&axis)) {
            return Err(err!(Argument, "permute: {order:?} must name each axis of {} once", self.layout));
        }
        let pick = |dims: &Dims| axes.iter().map(|&axis| dims[axis]).collect::<Dims>();
        self.as_strided(pick(&self.layout.shape), pick(&self.layout.strides), self.offset())
    }

    /// The `length` elements from `start` along an axis.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, length: usize) -> Result<Self> {
        let (axis, mut shape) = (self.axis("narrow", axis)?, self.shown().shape.clone());
        if start.saturating_add(length) > shape[axis] {
            return Err(err!(
                Argument,
                "narrow: {length} from {start} passes the end of axis {axis} of {}",
                self.layout
            ));
        }
        shape[axis] = length;
        self.as_strided(shape, &self.layout.strides, self.offset() + start * self.layout.strides[axis])
    }

    /// Broadcasts to `shape`: axes of size 1 repeat, and new ones come first.
    #[track_caller]
    pub fn expand(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let refuse = || err!(Argument, "expand: {} does not broadcast to {shape:?}", self.layout);
        let mut strides = Dims::from_elem(0, shape.len().checked_sub(self.rank()).ok_or_else(refuse)?);
        for ((size, stride), &wanted) in self.shown().axes().zip(&shape[strides.len()..]) {
            strides.push(if size == wanted { stride } else { (size == 1).then_some(0).ok_or_else(refuse)? });
        }
        self.as_strided(shape, strides, self.offset())
    }

    /// The same elements in row-major order: a view where strides can express it, else a copy.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        if Spec::contiguous(self.layout.device, self.dtype(), shape).intern()?.elements != self.numel() {
            return Err(err!(Argument, "reshape: {} and {shape:?} differ in their number of elements", self.layout));
        }
        match self.reshaped_strides(shape) {
            Some(strides) => self.as_strided(shape, strides, self.offset()),
            None => self.copy()?.reshape(shape),
        }
    }

    fn reshaped_strides(&self, shape: &[usize]) -> Option<Dims> {
        let mut strides = contiguous(shape);
        if self.layout.is_contiguous() {
            return Some(strides);
        }
        // From the innermost axis out, new axes are cut from a run of evenly spaced elements.
        let mut old = self.layout.axes().rev().filter(|&(size, _)| size != 1);
        let (mut run, mut step) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            while run % size != 0 {
                let (more, stride) = old.next()?;
                if run == 1 {
                    step = stride;
                } else if stride != run * step {
                    return None;
                }
                run *= more;
            }
            strides[axis] = step;
            (run, step) = (run / size, step * size);
        }
        Some(strides)
    }

    fn axis(&self, operation: &str, axis: isize) -> Result<usize> {
        let place = if axis < 0 { self.rank().checked_add_signed(axis) } else { Some(axis as usize) };
        let refuse = || err!(Argument, "{operation}: {} has no axis {axis}", self.layout);
        place.filter(|&place| place < self.rank()).ok_or_else(refuse)
    }
}
