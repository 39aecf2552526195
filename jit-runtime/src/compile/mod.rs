//! Pure passes from a graph to a program: steps, and the buffers between them.

mod program;

pub(crate) use program::*;
