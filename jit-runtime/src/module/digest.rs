//! SHA-256 of values and of files.

use std::hash::{Hash, Hasher};

use sha2::{Digest as _, Sha256};

pub(crate) type Digest = [u8; 32];

/// Gathers all that is hashed. `Hash` writes lengths and variants, so unequal values give unequal bytes.
#[derive(Default)]
pub(crate) struct Digester(Vec<u8>);

impl Digester {
    pub fn add(&mut self, value: impl Hash) -> &mut Self {
        value.hash(self);
        self
    }

    pub fn digest(&self) -> Digest {
        sha256(&self.0)
    }
}

impl Hasher for Digester {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(self.digest().as_chunks().0[0])
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> Digest {
    Sha256::digest(bytes).into()
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
