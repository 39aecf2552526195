//! The attributes and the derive of `gpu-jit`. Use them through that crate.
