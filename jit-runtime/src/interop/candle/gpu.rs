//! candle's CUDA storage, which is a slice of cudarc.

use std::any::Any;

use candle_core::{CpuStorage, CudaStorage, Device, InplaceOp1, Layout, Storage};
use cudarc::driver::DevicePtr;

use super::{Extent, Shared, record_write, refused};
use crate::error::{Result, err};
use crate::interop::cudarc::result;
use crate::tensor::{Held, TensorDesc, TensorRef};

pub(super) fn extent<T: Shared>(storage: &CudaStorage) -> Result<(Extent, Option<Box<dyn Held + '_>>)> {
    let slice = storage.as_cuda_slice::<T>().map_err(refused)?;
    let (address, order) = slice.device_ptr(slice.stream());
    Ok((Extent { address: address as usize, length: slice.len() }, Some(Box::new(order))))
}

/// # Safety
/// The loan is dropped before the storage is used or dropped.
pub(super) unsafe fn storage<T: Shared>(
    desc: &TensorDesc,
    origins: &[Box<dyn Any>],
) -> Result<(Storage, TensorRef<'static>)> {
    let Some(Device::Cuda(device)) = origins.iter().find_map(|origin| origin.downcast_ref()) else {
        return Err(err!(Argument, "no argument is a candle tensor on the GPU, whose device it needs"));
    };
    // SAFETY: the caller's promise.
    let (slice, loan) = unsafe { result::<T>(&device.cuda_stream(), desc)? };
    Ok((Storage::Cuda(CudaStorage::wrap_cuda_slice(slice, device.clone())), loan))
}

/// An operation in place is the one way to a storage's record of writes.
pub(super) struct Written;

impl InplaceOp1 for Written {
    fn name(&self) -> &'static str {
        "gpu-jit"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        record_write(storage);
        Ok(())
    }
}
