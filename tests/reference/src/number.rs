//! One element, with a bound on how far a right implementation may be from it.

use crate::Type;

/// What is known of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// An integer or a boolean, exactly.
    Int(i64),
    /// A float and its greatest absolute error. With no error, even the sign of a zero is fixed.
    Float(f64, f64),
    /// Rounding decides it: it lies on a step or a pole, or may have overflowed.
    Unknown,
}

use Number::{Float, Int, Unknown};

impl Number {
    /// A float with no error.
    pub fn exact(value: f64) -> Self {
        Float(value, 0.0)
    }

    /// Whether a right implementation may give `got`, which has no error of its own.
    pub fn admits(self, got: Self) -> bool {
        match (self, got) {
            (Unknown, _) => true,
            (Float(value, error), Float(got, _)) => same(value, got) || error > 0.0 && (value - got).abs() <= error,
            _ => self == got,
        }
    }

    /// Whether checking it is worth something: it is finite, and its error is small beside it or beside 1.
    pub fn is_sharp(self) -> bool {
        self.is_finite() && self.error() <= 0.1 * self.value().abs().max(1.0)
    }

    /// Its likeliest value; NaN if it is unknown.
    pub fn value(self) -> f64 {
        match self {
            Int(int) => int as f64,
            Float(value, _) => value,
            Unknown => f64::NAN,
        }
    }

    pub(crate) fn error(self) -> f64 {
        if let Float(_, error) = self { error } else { 0.0 }
    }

    pub(crate) fn is_finite(self) -> bool {
        self.value().is_finite()
    }

    pub(crate) fn may_be_zero(self) -> bool {
        self == Unknown || self.value().abs() <= self.error()
    }

    /// A small whole number in a type.
    pub(crate) fn of(ty: Type, value: i64) -> Self {
        if ty.is_float() { Self::exact(value as f64) } else { Int(value) }
    }

    /// The range of `f` over the operands' errors. `f` must be near enough monotonic over them.
    pub(crate) fn spread<const N: usize>(operands: [Self; N], f: impl Fn([f64; N]) -> f64) -> Self {
        if operands.contains(&Unknown) {
            return Unknown;
        }
        let center = f(operands.map(Self::value));
        let mut error = 0.0_f64;
        for corner in 0..if operands.iter().any(|operand| operand.error() > 0.0) { 1 << N } else { 0 } {
            let there = f(std::array::from_fn(|i| match operands[i] {
                Float(value, error) if error > 0.0 => value + if corner >> i & 1 == 1 { error } else { -error },
                operand => operand.value(),
            }));
            if !same(there, center) {
                if !(there - center).is_finite() {
                    return Unknown;
                }
                error = error.max((there - center).abs()).max(f64::MIN_POSITIVE);
            }
        }
        Float(center, error)
    }

    /// Allows for being rounded to `ty`, or not: a fused kernel keeps more bits than a stored value has.
    pub(crate) fn rounded(self, ty: Type) -> Self {
        match self {
            // An f64 that f32 also holds is taken to have come from an exact operation.
            Float(value, 0.0) if ty.round(value) == value && Type::F32.round(value) == value => self,
            Float(value, error) if value.is_finite() && value.abs() + error >= ty.greatest() => Unknown,
            _ => self.loosened(ty.epsilon(), if ty == Type::F16 { ty.least() * ty.epsilon() } else { ty.least() }),
        }
    }

    /// Adds a relative and an absolute error.
    pub(crate) fn loosened(self, relative: f64, absolute: f64) -> Self {
        match self {
            Float(value, error) if value.is_finite() => {
                Float(value, error + relative * (value.abs() + error) + absolute)
            }
            _ => self,
        }
    }

    /// Lets a zero have either sign.
    pub(crate) fn signless(self) -> Self {
        if self == Self::exact(0.0) { Float(self.value(), f64::MIN_POSITIVE) } else { self }
    }

    /// The result of a step function as an integer, if no step lies within its error.
    pub(crate) fn decided(self) -> Self {
        match self {
            Float(value, error) if error < 0.5 => Int(value as i64),
            _ => Unknown,
        }
    }

    /// Whether it is not zero, as a boolean.
    pub(crate) fn truth(self) -> Self {
        match self {
            Float(..) if self.error() > 0.0 && self.may_be_zero() => Unknown,
            Unknown => Unknown,
            _ => Int((self.value() != 0.0).into()),
        }
    }

    /// A cast that the user asked for, which always rounds. Floats saturate to integers, and NaN gives 0.
    pub(crate) fn cast(self, to: Type) -> Self {
        match self {
            Unknown => Unknown,
            _ if to == Type::Bool => self.truth(),
            Int(int) if to == Type::F64 => Self::exact(int as f64),
            Int(int) if to.is_float() => Self::exact(to.round((int as f32).into())),
            Int(int) => Int(to.wrap(int.into())),
            _ if to.is_float() => Self::spread([self], |[x]| to.round(x)),
            _ => Self::spread([self], |[x]| x.trunc().clamp(to.range().0 as f64, to.range().1 as f64)).decided(),
        }
    }

    /// The conversion that promotion implies, which may be fused away.
    pub(crate) fn promoted(self, from: Type, to: Type) -> Self {
        match self {
            _ if from == to => self,
            Int(int) if to.is_float() => Self::exact(int as f64).rounded(to),
            Float(..) if to == Type::F64 || to == from.wide() => self,
            Float(..) if to.is_float() => self.rounded(to),
            _ => self.cast(to),
        }
    }

    /// A correctly rounded operation, or its wrapping form on integers.
    fn basic(self, other: Self, ty: Type, ints: fn(i128, i128) -> i128, floats: impl Fn(f64, f64) -> f64) -> Self {
        match (self, other) {
            (Int(a), Int(b)) => Int(ty.wrap(ints(a.into(), b.into()))),
            _ => Self::spread([self, other], |[a, b]| floats(a, b)).rounded(ty),
        }
    }

    pub(crate) fn plus(self, other: Self, ty: Type) -> Self {
        self.basic(other, ty, |a, b| a + b, |a, b| a + b)
    }

    pub(crate) fn minus(self, other: Self, ty: Type) -> Self {
        self.basic(other, ty, |a, b| a - b, |a, b| a - b)
    }

    pub(crate) fn times(self, other: Self, ty: Type) -> Self {
        self.basic(other, ty, |a, b| a * b, |a, b| a * b)
    }

    /// True division, of floats.
    pub(crate) fn over(self, other: Self, ty: Type) -> Self {
        if other.error() > 0.0 && other.may_be_zero() {
            return Unknown;
        }
        Self::spread([self, other], |[a, b]| a / b).rounded(ty)
    }

    /// A function that is only approximated, to a relative error.
    pub(crate) fn through(self, ty: Type, f: impl Fn(f64) -> f64) -> Self {
        Self::spread([self], |[x]| f(x)).loosened(ty.slack(), 0.0).signless().rounded(ty)
    }

    /// Division by a count, which may be done as a multiplication.
    pub(crate) fn averaged(self, count: f64, ty: Type) -> Self {
        self.over(Self::exact(count), ty).loosened(ty.epsilon(), 0.0).signless()
    }

    /// The greater or the lesser of two; NaN if either is.
    pub(crate) fn extreme(self, other: Self, greatest: bool) -> Self {
        match (self, other) {
            (Int(a), Int(b)) => Int(if greatest { a.max(b) } else { a.min(b) }),
            (Float(a, 0.0), Float(b, 0.0)) if a == b && !same(a, b) => self.signless(),
            _ => Self::spread(
                [self, other],
                |[a, b]| if a.is_nan() || (a > b) == greatest && !b.is_nan() { a } else { b },
            ),
        }
    }

    /// `self < other`, or with `or_equal` `self <= other`, as a boolean.
    pub(crate) fn below(self, other: Self, or_equal: bool) -> Self {
        match (self, other) {
            (Int(a), Int(b)) => Int((a < b || or_equal && a == b).into()),
            _ => Self::spread([self, other], |[a, b]| f64::from(a < b || or_equal && a == b)).decided(),
        }
    }

    /// `self == other`, as a boolean.
    pub(crate) fn equals(self, other: Self) -> Self {
        match (self.below(other, true), other.below(self, true)) {
            (Int(0), _) | (_, Int(0)) => Int(0),
            (Int(_), Int(_)) => Int(1),
            _ => Unknown,
        }
    }

    /// The opposite of a boolean.
    pub(crate) fn negated(self) -> Self {
        self.choose(Int(0), Int(1))
    }

    /// `yes` if this boolean is true, else `no`.
    pub(crate) fn choose(self, yes: Self, no: Self) -> Self {
        match self {
            Int(0) => no,
            Int(_) => yes,
            _ => Unknown,
        }
    }

    /// The sum in any order, accumulated in `ty`.
    pub(crate) fn sum(terms: impl IntoIterator<Item = Self>, ty: Type) -> Self {
        let mut sum = Sum::new(ty);
        terms.into_iter().for_each(|term| sum.add(term));
        sum.total()
    }
}

/// A running sum, whose bound holds for any order of its terms.
pub(crate) struct Sum {
    ty: Type,
    int: Number,
    value: f64,
    error: f64,
    size: f64,
    count: f64,
    /// Whether every term is an exact multiple of 1/256.
    coarse: bool,
}

impl Sum {
    pub fn new(ty: Type) -> Self {
        Self { ty, int: Int(0), value: -0.0, error: 0.0, size: 0.0, count: 0.0, coarse: true }
    }

    pub fn add(&mut self, term: Number) {
        let Float(value, error) = term else {
            self.int = self.int.plus(term, self.ty);
            return;
        };
        self.value += value;
        self.error += error;
        self.size += if value.is_finite() { value.abs() + error } else { 0.0 };
        self.count += 1.0;
        self.coarse &= error == 0.0 && (value * 256.0).fract() == 0.0;
    }

    pub fn total(&self) -> Number {
        if !self.ty.is_float() || self.int == Unknown {
            self.int
        } else if self.size >= self.ty.greatest() {
            Unknown
        } else if !self.value.is_finite() {
            Number::exact(self.value)
        } else if self.count == 0.0 {
            Number::exact(0.0)
        } else if self.coarse && self.size < 65536.0 {
            if same(self.value, -0.0) { Number::exact(0.0).signless() } else { Number::exact(self.value) }
        } else {
            let growth = self.count.min(8.0 * self.count.sqrt());
            Float(self.value, self.error + growth * self.ty.epsilon() * self.size + self.ty.least())
        }
    }
}

fn same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}
