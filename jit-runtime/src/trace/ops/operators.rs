//! Rust's operators on values.

use std::ops;

use super::Operand;
use crate::graph::{Binary, Unary};
use crate::trace::Value;

// Only `f64` and `i64` stand on the left, so that `(1.0 / x).relu()` infers.
macro_rules! operators {
    ($($trait:ident $method:ident $assign:ident $assign_method:ident [$($left:ty)*] $call:ident $how:expr;)*) => {$(
        impl<T: Into<Operand>> ops::$trait<T> for Value {
            type Output = Value;
            #[track_caller]
            fn $method(self, other: T) -> Value {
                self.$call(stringify!($method), $how, [self.into(), other.into()])
            }
        }
        impl<T: Into<Operand>> ops::$assign<T> for Value {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = ops::$trait::$method(*self, other);
            }
        }
        $(impl ops::$trait<Value> for $left {
            type Output = Value;
            #[track_caller]
            fn $method(self, other: Value) -> Value {
                other.$call(stringify!($method), $how, [self.into(), other.into()])
            }
        })*
    )*};
}
operators! {
    Add add AddAssign add_assign [f64 i64] arithmetic Binary::Add;
    Sub sub SubAssign sub_assign [f64 i64] arithmetic Binary::Sub;
    Mul mul MulAssign mul_assign [f64 i64] arithmetic Binary::Mul;
    Div div DivAssign div_assign [f64 i64] arithmetic Binary::Div;
    Rem rem RemAssign rem_assign [f64 i64] composed Value::floored_remainder;
    BitAnd bitand BitAndAssign bitand_assign [i64] arithmetic Binary::And;
    BitOr bitor BitOrAssign bitor_assign [i64] arithmetic Binary::Or;
    BitXor bitxor BitXorAssign bitxor_assign [i64] arithmetic Binary::Xor;
    Shl shl ShlAssign shl_assign [i64] arithmetic Binary::Shl;
    Shr shr ShrAssign shr_assign [i64] arithmetic Binary::Shr;
}

impl ops::Neg for Value {
    type Output = Self;
    #[track_caller]
    fn neg(self) -> Self {
        self.map("neg", |dtype| self.unary(Unary::Neg, dtype))
    }
}

impl ops::Not for Value {
    type Output = Self;
    #[track_caller]
    fn not(self) -> Self {
        self.bitwise_not()
    }
}
