//! Fusion definitions, as in nvFuser: graphs whose tensors have a rank but no sizes, recorded at run time.
//!
//! ```
//! use gpu_jit::fusion::Fusion;
//! use gpu_jit::prelude::*;
//!
//! let fusion = Fusion::define(|fd| {
//!     let x = fd.define_tensor(2, DType::F32);
//!     let scaled = fd.mul(x, fd.define_constant(3.0));
//!     fd.add_output(fd.sum(scaled, &[-1], false));
//! })?;
//!
//! let x = Tensor::from_slice(&[1f32, 2.0, 3.0, 4.0], [2, 2], &Device::best())?;
//! assert_eq!(fusion.execute(&[&x])?[0].to_vec::<f32>()?, [9.0, 21.0]);
//! assert_eq!(Fusion::from_id(fusion.id()), Some(fusion));
//! # Ok::<(), gpu_jit::Error>(())
//! ```

mod definition;
mod ops;

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use once_cell::sync::Lazy;
use rustc_hash::FxHashMap;

pub use self::definition::{Definition, Var};
use self::definition::{Recording, Replay};
use crate::error::{Result, err};
use crate::graph::limits;
use crate::sync::lock;
use crate::{CacheKey, Graph, KeyWriter, Runtime, Tensor, Value, gpu_jit};

/// A definition keeps its id for the life of the process, so their number is bounded.
const MAX_DEFINITIONS: usize = 1 << 16;

/// A finished definition. Equal definitions are one `Fusion`, with one id and one set of plans, whoever made them.
///
/// It prints as the Rust that defines it.
#[derive(Clone)]
pub struct Fusion(Arc<Entry>);

struct Entry {
    id: usize,
    recording: Arc<Recording>,
    builds: AtomicUsize,
}

#[derive(Default)]
struct Registry {
    ids: FxHashMap<Arc<Recording>, usize>,
    fusions: Vec<Fusion>,
}

static REGISTRY: Lazy<Mutex<Registry>> = Lazy::new(Mutex::default);

impl Fusion {
    /// Records what `define` does. Shapes and types are checked when it is executed.
    pub fn define(define: impl FnOnce(&Definition)) -> Result<Self> {
        let definition = Definition::new();
        define(&definition);
        let recording = Arc::new(definition.finish()?);
        let Registry { ids, fusions } = &mut *lock(&REGISTRY);
        let id = ids.get(&recording).copied().unwrap_or(fusions.len());
        if id == fusions.len() {
            limits::at_most(id + 1, MAX_DEFINITIONS, "fusion definitions")?;
            ids.insert(recording.clone(), id);
            fusions.push(Self(Arc::new(Entry { id, recording, builds: AtomicUsize::new(0) })));
        }
        Ok(fusions[id].clone())
    }

    /// The definition that has this id.
    pub fn from_id(id: usize) -> Option<Self> {
        lock(&REGISTRY).fusions.get(id).cloned()
    }

    /// The number that stands for it in this process.
    pub fn id(&self) -> usize {
        self.0.id
    }

    /// How many plans have been traced for it: one for each device and each class of sizes and strides.
    pub fn builds(&self) -> usize {
        self.0.builds.load(Ordering::Relaxed)
    }

    /// Runs it on one tensor for each `define_tensor`, and gives a tensor for each `add_output`.
    pub fn execute(&self, tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.execute_with(tensors, &[])
    }

    /// As [`execute`](Self::execute), with a number for each `define_scalar`.
    ///
    /// ```
    /// use gpu_jit::fusion::Fusion;
    /// use gpu_jit::prelude::*;
    ///
    /// let scale = Fusion::define(|fd| fd.add_output(fd.mul(fd.define_tensor(1, DType::F32), fd.define_scalar())))?;
    /// let x = Tensor::from_slice(&[1f32, 2.0], [2], &Device::cpu())?;
    /// assert_eq!(scale.execute_with(&[&x], &[0.5])?[0].to_vec::<f32>()?, [0.5, 1.0]);
    /// # Ok::<(), gpu_jit::Error>(())
    /// ```
    pub fn execute_with(&self, tensors: &[&Tensor], scalars: &[f64]) -> Result<Vec<Tensor>> {
        let scalars: Vec<_> = scalars.iter().map(|scalar| Runtime(*scalar)).collect();
        fusion(self, tensors, &scalars).map_err(|error| error.context(format_args!("fusion {}", self.id())))
    }
}

#[gpu_jit(run, dynamic, capacity = 4096, crate = crate)]
fn fusion(g: &Graph, fusion: &Fusion, tensors: &[&Tensor], scalars: &[Runtime<f64>]) -> Result<Vec<Value>> {
    let recording = &fusion.0.recording;
    for (what, given, defined) in
        [("tensors", tensors.len(), recording.tensors), ("scalars", scalars.len(), recording.scalars)]
    {
        if given != defined {
            return Err(err!(Argument, "it takes {defined} {what}, but was given {given}"));
        }
    }
    fusion.0.builds.fetch_add(1, Ordering::Relaxed);
    let tensors = tensors.iter().map(|tensor| g.input(*tensor)).collect();
    recording.replay(Replay { graph: g, tensors, scalars: scalars.iter().map(|scalar| g.scalar(scalar)).collect() })
}

impl CacheKey for Fusion {
    fn key<'a>(&'a self, key: &mut KeyWriter<'a>) {
        key.field("id", &self.0.id);
    }
}

impl PartialEq for Fusion {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Fusion {}

impl fmt::Display for Fusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.recording.fmt(f)
    }
}

impl fmt::Debug for Fusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fusion({})", self.id())
    }
}
