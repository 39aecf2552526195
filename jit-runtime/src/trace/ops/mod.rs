//! The operations, by family. Each is composed of the IR's nodes, with every cast and broadcast spelled out.

mod operand;
mod pointwise;
mod reduce;
mod view;

pub use operand::Operand;
