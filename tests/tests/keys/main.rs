//! The attributes, keys and caches, through the public API.

mod samples;
