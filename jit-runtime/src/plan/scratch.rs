//! What one execution has to itself: a table of addresses, and a workspace. Both are pooled.

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use super::{Plan, lock};
use crate::backend::{Frame, Memory, RawStream};
use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::layout::Layout;

/// The most idle sessions of a plan, and the most idle workspaces of the process.
const POOL: usize = 16;
/// The largest workspace that an idle session keeps.
const KEPT_BYTES: usize = 32 << 10;

/// The state of one execution. The next finds it as it was left, and redoes only what has changed.
#[derive(Default)]
pub(super) struct Session {
    /// By buffer.
    pub addresses: Vec<usize>,
    pub symbols: Vec<i64>,
    /// The layout that each input was last admitted with.
    pub layouts: Vec<Option<Layout>>,
    /// Whether the symbols, the outputs' layouts and the workspace's size follow from the above, and pass.
    pub resolved: bool,
    pub outputs: Vec<Option<Layout>>,
    pub workspace_bytes: usize,
    /// Where each region of the workspace starts.
    pub starts: Vec<usize>,
    /// The workspace that the addresses point into.
    pub located: Option<usize>,
    /// The storage id, version and address of each source that the derived addresses are for.
    pub stamps: Option<Vec<(u64, u64, usize)>>,
    /// The derived memory. Its sources own it, so that it goes when they do.
    pub derived: Vec<Weak<dyn Memory>>,
    /// Derived memory that no source owns: one is foreign, or it was only recorded in a capture.
    pub volatile: Vec<Arc<dyn Memory>>,
    /// A small workspace on the host, which the back end would not pool.
    pub scratch: Option<Scratch>,
    /// Room for the check of overlaps.
    pub spans: Vec<((usize, usize), usize)>,
}

impl Session {
    #[inline]
    pub fn set_symbol(&mut self, symbol: usize, value: i64) {
        self.resolved &= self.symbols[symbol] == value;
        self.symbols[symbol] = value;
    }

    #[inline]
    pub fn frame(&self, stream: RawStream) -> Frame<'_> {
        Frame { addresses: &self.addresses, symbols: &self.symbols, stream }
    }
}

impl Plan {
    #[inline]
    pub(super) fn take_session(&self) -> Box<Session> {
        let idle = lock(&self.0.sessions).pop();
        idle.unwrap_or_else(|| {
            Box::new(Session {
                addresses: vec![0; self.0.module.build.buffers.len()],
                symbols: vec![0; self.signature().symbols.len()],
                layouts: vec![None; self.signature().inputs.len()],
                outputs: self.0.checks.outputs.clone(),
                ..Session::default()
            })
        })
    }

    #[inline]
    pub(super) fn give_session(&self, mut session: Box<Session>) {
        session.volatile.clear();
        let mut sessions = lock(&self.0.sessions);
        if sessions.len() < POOL {
            sessions.push(session);
        }
    }
}

/// Which queue a workspace's last user is in. Only work that goes to the same one may use it next.
#[derive(PartialEq)]
struct Queue {
    device: Device,
    stream: RawStream,
    /// The handle of CUDA's per-thread stream names another stream in each thread.
    thread: Option<ThreadId>,
}

impl Queue {
    fn new(device: &Device, stream: RawStream) -> Self {
        const PER_THREAD: RawStream = RawStream(2);
        Self { device: device.clone(), stream, thread: (stream == PER_THREAD).then(|| thread::current().id()) }
    }
}

/// A workspace. On a GPU the plans of one stream take turns with one, whose address changes only when
/// it grows, so that CUDA graphs replay. On the host the back end's own pool serves.
pub(super) struct Scratch {
    pub memory: Box<dyn Memory>,
    bytes: usize,
    queue: Queue,
}

static IDLE: Mutex<Vec<Scratch>> = Mutex::new(Vec::new());

impl Scratch {
    /// Makes `held` a workspace of at least `bytes` for this stream, and gives its address.
    #[inline]
    pub fn reserve(held: &mut Option<Self>, device: &Device, stream: RawStream, bytes: usize) -> Result<usize> {
        if bytes == 0 {
            return Ok(0);
        }
        let queue = Queue::new(device, stream);
        if held.is_none() && device.is_cuda() {
            let mut idle = lock(&IDLE);
            *held = idle.iter().rposition(|each| each.queue == queue).map(|at| idle.remove(at));
        }
        if let Some(fit) = held.as_ref().filter(|held| held.bytes >= bytes && held.queue == queue) {
            return Ok(fit.memory.address());
        }
        *held = None;
        let memory = device.backend().allocate(bytes, stream).or_else(|error| {
            let freed = std::mem::take(&mut *lock(&IDLE)).len();
            let retry = freed > 0 && error.kind() == ErrorKind::OutOfMemory;
            if retry { device.backend().allocate(bytes, stream) } else { Err(error) }
        })?;
        Ok(held.insert(Self { memory, bytes, queue }).memory.address())
    }

    /// To call once its work is enqueued. It comes back if the session should keep it.
    #[inline]
    pub fn release(self) -> Option<Self> {
        if !self.queue.device.is_cuda() {
            return (self.bytes <= KEPT_BYTES).then_some(self);
        }
        let mut idle = lock(&IDLE);
        let oldest = (idle.len() >= POOL).then(|| idle.remove(0));
        idle.push(self);
        drop((idle, oldest));
        None
    }
}
