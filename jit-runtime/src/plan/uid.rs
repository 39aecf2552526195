//! The names by which a plan's arguments are bound.

use std::fmt;

/// Names an input, an output or a run-time scalar of a plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Uid(pub(crate) Slot);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Input(usize),
    Output(usize),
    /// By the index of its symbol.
    Scalar(usize),
}

impl Uid {
    pub(crate) fn input(index: usize) -> Self {
        Self(Slot::Input(index))
    }

    pub(crate) fn output(index: usize) -> Self {
        Self(Slot::Output(index))
    }

    /// `symbol` is the scalar's place among all the signature's symbols.
    pub(crate) fn scalar(symbol: usize) -> Self {
        Self(Slot::Scalar(symbol))
    }
}

impl fmt::Debug for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Slot::Input(index) => write!(f, "input {index}"),
            Slot::Output(index) => write!(f, "output {index}"),
            Slot::Scalar(index) => write!(f, "scalar {index}"),
        }
    }
}
