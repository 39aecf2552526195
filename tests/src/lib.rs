//! Equipment for the tests, which use only the public API.
