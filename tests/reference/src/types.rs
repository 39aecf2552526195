//! Element types: their ranges, their rounding and PyTorch's promotion.

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Type {
    Bool,
    U8,
    I8,
    U32,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

use Type::*;

impl Type {
    /// Every type.
    pub const ALL: [Self; 10] = [Bool, U8, I8, U32, I32, I64, F16, BF16, F32, F64];

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self >= F16
    }

    /// 0 for bool, 1 for integers and 2 for floats.
    pub(crate) fn category(self) -> u8 {
        u8::from(self != Bool) + u8::from(self.is_float())
    }

    /// The type that the inner steps of one operation use.
    pub(crate) fn wide(self) -> Self {
        if matches!(self, F16 | BF16) { F32 } else { self }
    }

    /// The type of an operation that gives floats.
    pub(crate) fn floating(self) -> Self {
        if self.is_float() { self } else { F32 }
    }

    /// The type of a sum or a product.
    pub(crate) fn summed(self) -> Self {
        if self.is_float() { self } else { I64 }
    }

    /// `torch.promote_types`, with the next wider type where PyTorch has one that we lack, or has no rule.
    pub(crate) fn promote(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (U8, I8) => I32,
            (I8, U32) | (U32, I32) => I64,
            (F16, BF16) => F32,
            (_, higher) => higher,
        }
    }

    /// The least and the greatest integer.
    pub(crate) fn range(self) -> (i64, i64) {
        match self {
            Bool => (0, 1),
            U8 => (0, 255),
            I8 => (-128, 127),
            U32 => (0, u32::MAX.into()),
            I32 => (i32::MIN.into(), i32::MAX.into()),
            _ => (i64::MIN, i64::MAX),
        }
    }

    /// An integer modulo the size of this type's range.
    pub(crate) fn wrap(self, value: i128) -> i64 {
        let (low, high) = self.range();
        match self {
            Bool => (value != 0).into(),
            _ => {
                ((value - i128::from(low)).rem_euclid(i128::from(high) - i128::from(low) + 1) + i128::from(low)) as i64
            }
        }
    }

    /// The gap between 1 and the next float.
    pub(crate) fn epsilon(self) -> f64 {
        match self {
            F16 => 1.0 / 1024.0,
            BF16 => 1.0 / 128.0,
            F32 => f32::EPSILON.into(),
            _ => f64::EPSILON,
        }
    }

    /// The least normal float.
    pub(crate) fn least(self) -> f64 {
        match self {
            F16 => 1.0 / 16384.0,
            BF16 | F32 => f32::MIN_POSITIVE.into(),
            _ => f64::MIN_POSITIVE,
        }
    }

    /// The greatest finite float.
    pub(crate) fn greatest(self) -> f64 {
        match self {
            F16 => 65504.0,
            BF16 => f32::from_bits(0x7f7f_0000).into(),
            F32 => f32::MAX.into(),
            _ => f64::MAX,
        }
    }

    /// The relative error allowed to a function such as `exp`, before its result is stored.
    pub(crate) fn slack(self) -> f64 {
        if self == F64 { 1e-13 } else { 1.3e-6 }
    }

    /// The nearest float of this type. As in PyTorch, half types are reached through f32.
    pub fn round(self, value: f64) -> f64 {
        let single = f64::from(value as f32);
        match self {
            F64 => value,
            F16 | BF16 if single.is_finite() => {
                let power = f64::from_bits(single.to_bits() & (0x7ff << 52)).max(self.least());
                let step = power * self.epsilon();
                let nearest = (single / step).round_ties_even() * step;
                if nearest.abs() > self.greatest() { f64::INFINITY.copysign(single) } else { nearest }
            }
            _ => single,
        }
    }
}
