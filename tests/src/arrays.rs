//! Between the evaluator's arrays and the product's tensors.

use gpu_jit::{DType, Device, Tensor};
use gpu_jit_reference::{Array, Number, Type};

use crate::{bytes, values};

/// In the order of [`Type::ALL`].
const DTYPES: [DType; 10] = {
    use DType::*;
    [Bool, U8, I8, U32, I32, I64, F16, BF16, F32, F64]
};

/// The product's name for a type.
pub fn dtype(ty: Type) -> DType {
    DTYPES[ty as usize]
}

/// A contiguous tensor of an array's elements.
pub fn to_tensor(array: &Array, device: &Device) -> Tensor {
    let (dtype, mut data) = (dtype(array.ty), Vec::new());
    for number in &array.data {
        match number {
            Number::Int(int) if dtype == DType::I64 => data.extend(int.to_le_bytes()),
            _ => data.extend(bytes(number.value(), dtype)),
        }
    }
    Tensor::from_bytes(&data, &array.shape, dtype, device).unwrap()
}

/// A tensor's elements, exactly.
pub fn to_array(tensor: &Tensor) -> Array {
    let ty = Type::ALL.into_iter().find(|&ty| dtype(ty) == tensor.dtype()).unwrap();
    let data = match ty {
        Type::I64 => tensor.to_vec().unwrap().into_iter().map(Number::Int).collect(),
        _ if ty.is_float() => values(tensor).into_iter().map(Number::exact).collect(),
        _ => values(tensor).into_iter().map(|value| Number::Int(value as i64)).collect(),
    };
    Array { ty, shape: tensor.shape().to_vec(), data }
}
