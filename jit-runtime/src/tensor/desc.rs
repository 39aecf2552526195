//! A tensor's description, with no data.

use std::fmt;

use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Layout, Spec};

/// A tensor's type, shape, strides and device. It builds a plan before there is any data.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    pub(crate) layout: Layout,
    pub(crate) device: Device,
}

impl TensorDesc {
    /// Describes a contiguous tensor.
    pub fn new(shape: impl AsRef<[usize]>, dtype: DType, device: &Device) -> Result<Self> {
        Ok(Self { layout: Spec::contiguous(device.id(), dtype, shape.as_ref()).intern()?, device: device.clone() })
    }

    /// The same with other strides, in elements.
    pub fn with_strides(self, strides: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self { layout: Spec { strides: strides.as_ref().into(), ..self.layout.spec() }.intern()?, ..self })
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.layout.strides
    }
}

impl fmt::Debug for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorDesc({})", self.layout)
    }
}
