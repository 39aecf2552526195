//! Models and helpers that the examples and the benchmark share.
