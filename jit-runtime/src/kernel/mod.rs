//! One fused kernel: parallel axes, reduced axes and an SSA body. Views are load indices.

mod ir;

pub(crate) use ir::*;
