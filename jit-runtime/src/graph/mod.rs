//! The graph IR: an arena of typed values over a closed set of operations.

mod builder;
mod check;
pub(crate) mod file;
mod ir;
pub(crate) mod limits;
mod op;
mod pointwise;
mod print;
mod svg;

pub(crate) use builder::*;
pub(crate) use check::*;
pub(crate) use ir::*;
pub(crate) use op::*;
pub(crate) use pointwise::*;
pub(crate) use print::*;
