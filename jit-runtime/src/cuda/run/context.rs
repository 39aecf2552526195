//! One context of one GPU: the order of work between streams, and the release of what that work uses.
//!
//! The context has a stream of its own. Work on any other stream follows all earlier work on that
//! one, and precedes all later work on it, through events. So memory can be freed on it at any time.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
use cudarc::driver::sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE;
use once_cell::sync::OnceCell;

use super::memory::Allocation;
use crate::cuda::api::driver::{Driver, call, fetch};
use crate::error::{Error, ErrorKind, Result};

/// The most streams, and names of plans, that are remembered.
const MAX_LANES: usize = 64;
const MAX_NAMES: usize = 8;

pub(in crate::cuda) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(in crate::cuda) struct Context {
    pub driver: &'static Driver,
    handle: usize,
    pub stream: usize,
    /// Whether `stream` is the caller's, who may capture it.
    borrowed: bool,
    /// Counts the work on `stream` that other streams must follow.
    progress: AtomicU64,
    lanes: Mutex<Vec<Lane>>,
    /// Whether any lane is `ahead`.
    behind: AtomicBool,
    /// What the device may still be using, and no event covers yet.
    retired: Mutex<Vec<Retired>>,
    /// What can be dropped once its event has passed, oldest first.
    draining: Mutex<Vec<(Event, Vec<Retired>)>>,
    pub allocations: Mutex<BTreeMap<usize, Weak<Allocation>>>,
    /// The number of synchronisations begun, and the plans that ran since the last one that ended well.
    epoch: AtomicU64,
    suspects: Mutex<Vec<(u64, Arc<str>)>>,
    /// A stream that only ever captures.
    pub recorder: Mutex<usize>,
    pub cublaslt: OnceCell<usize>,
    pub cudnn: OnceCell<Mutex<super::cudnn::Planner>>,
}

/// Another stream that has been given work.
struct Lane {
    id: u64,
    /// The end of that work. It outlives the stream.
    event: Event,
    /// The `progress` that it has waited for.
    followed: u64,
    /// Whether the context's stream has yet to wait for it.
    ahead: bool,
}

pub(in crate::cuda) enum Retired {
    /// Memory from the device's pool, which is freed in stream order.
    Pooled(usize),
    Other(#[expect(dead_code, reason = "it is held to be dropped")] Box<dyn Send>),
}

pub(super) struct Event(&'static Driver, pub usize);

impl Event {
    pub fn new(driver: &'static Driver, timed: bool) -> Result<Self> {
        let flags = if timed { 0 } else { CU_EVENT_DISABLE_TIMING as u32 };
        // SAFETY: the pointer is to a local.
        Ok(Self(driver, unsafe { fetch!(driver, cuEventCreate(flags)) }?))
    }

    pub fn record(&self, stream: usize) -> Result<()> {
        // SAFETY: the event is live, and so is every stream that reaches this back end.
        unsafe { call!(self.0, cuEventRecord(self.1, stream)) }
    }

    fn hold_back(&self, stream: usize) -> Result<()> {
        // SAFETY: as in `record`. The wait is for what the event holds now, whatever it records later.
        unsafe { call!(self.0, cuStreamWaitEvent(stream, self.1, 0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: an event may be destroyed before it has passed.
        unsafe { (self.0.cuEventDestroy_v2)(self.1) };
    }
}

/// Makes a context current, and puts back any other that was.
pub(in crate::cuda) struct Entered(&'static Driver, Option<usize>);

impl Entered {
    #[inline]
    pub(super) fn new(driver: &'static Driver, context: usize) -> Result<Self> {
        // SAFETY: contexts are never destroyed.
        unsafe {
            let before = fetch!(driver, cuCtxGetCurrent())?;
            if before != context {
                call!(driver, cuCtxSetCurrent(context))?;
            }
            Ok(Self(driver, Some(before).filter(|&before| before != context && before != 0)))
        }
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(before) = self.1 {
            // SAFETY: it was current on this thread a moment ago.
            unsafe { (self.0.cuCtxSetCurrent)(before) };
        }
    }
}

/// While it lives, this thread's calls that enqueue nothing do not spoil a capture that is under way.
pub(in crate::cuda) struct Uncaptured(&'static Driver, u32);

impl Drop for Uncaptured {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        unsafe { (self.0.cuThreadExchangeStreamCaptureMode)(&mut self.1) };
    }
}

impl Context {
    /// `handle` is current, and is never destroyed. Nor is `borrowed`, a stream of it.
    pub(super) fn new(driver: &'static Driver, handle: usize, borrowed: Option<usize>) -> Result<&'static Self> {
        // SAFETY: the pointer is to a local.
        let stream = || unsafe { fetch!(driver, cuStreamCreate(CU_STREAM_NON_BLOCKING as u32)) };
        Ok(Box::leak(Box::new(Self {
            driver,
            handle,
            stream: borrowed.map_or_else(stream, Ok)?,
            borrowed: borrowed.is_some(),
            progress: AtomicU64::new(0),
            lanes: Mutex::default(),
            behind: AtomicBool::new(false),
            retired: Mutex::default(),
            draining: Mutex::default(),
            allocations: Mutex::default(),
            epoch: AtomicU64::new(1),
            suspects: Mutex::default(),
            recorder: Mutex::new(stream()?),
            cublaslt: OnceCell::new(),
            cudnn: OnceCell::new(),
        })))
    }

    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        Entered::new(self.driver, self.handle)
    }

    pub fn relax(&self) -> Uncaptured {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the pointer is to a local.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        Uncaptured(self.driver, mode)
    }

    #[inline]
    pub fn is_capturing(&self, stream: usize) -> Result<bool> {
        let mut status = 0;
        if stream != self.stream || self.borrowed {
            // SAFETY: the stream is live.
            unsafe { call!(self.driver, cuStreamIsCapturing(stream, &mut status)) }?;
        }
        Ok(status != 0)
    }

    /// Runs `work`, which enqueues on `stream`, in order with the context's own stream. It is told
    /// whether the caller is capturing `stream`: then nothing runs now, and nothing is ordered.
    #[inline]
    pub fn enqueue<T>(&self, stream: usize, work: impl FnOnce(bool) -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        if self.is_capturing(stream)? {
            return work(true);
        }
        if stream == self.stream {
            self.join()?;
            let result = work(false);
            self.progress.fetch_add(1, Release);
            return result;
        }
        let mut id = 0;
        // SAFETY: the stream is live. Its id, unlike its handle, is never used again and tells threads' streams apart.
        unsafe { call!(self.driver, cuStreamGetId(stream, &mut id)) }?;
        self.lane(id, |lane| {
            let progress = self.progress.load(Acquire);
            if lane.followed != progress && !self.is_capturing(self.stream)? {
                let event = Event::new(self.driver, false)?;
                event.record(self.stream)?;
                event.hold_back(stream)?;
                lane.followed = progress;
            }
            Ok(())
        })?;
        let result = work(false);
        self.lane(id, |lane| {
            lane.ahead = true;
            self.behind.store(true, Release);
            lane.event.record(stream)
        })?;
        result
    }

    fn lane(&self, id: u64, with: impl FnOnce(&mut Lane) -> Result<()>) -> Result<()> {
        let mut lanes = lock(&self.lanes);
        if let Some(lane) = lanes.iter_mut().find(|lane| lane.id == id) {
            return with(lane);
        }
        if lanes.len() >= MAX_LANES && !self.is_capturing(self.stream)? {
            lanes[0].event.hold_back(self.stream)?;
            lanes.remove(0);
        }
        with(lanes.push_mut(Lane { id, event: Event::new(self.driver, false)?, followed: 0, ahead: false }))
    }

    /// Makes the context's stream wait for the work on every other.
    #[inline]
    fn join(&self) -> Result<()> {
        if self.behind.load(Acquire) {
            let mut lanes = lock(&self.lanes);
            for lane in lanes.iter_mut().filter(|lane| lane.ahead) {
                lane.event.hold_back(self.stream)?;
                lane.ahead = false;
            }
            self.behind.store(false, Release);
        }
        Ok(())
    }

    /// Releases something once the work that is enqueued now has finished.
    pub fn retire(&self, resource: Retired) {
        lock(&self.retired).push(resource);
        self.collect();
    }

    /// Releases what can be released, and never waits. After a fault, or at exit, it leaks.
    pub fn collect(&self) {
        let Ok(_entered) = self.enter() else { return };
        let _relaxed = self.relax();
        let released = std::mem::take(&mut *lock(&RELEASED));
        drop(released);
        if self.is_capturing(self.stream).unwrap_or(true) {
            return;
        }
        let mut retired = std::mem::take(&mut *lock(&self.retired));
        if !retired.is_empty() && self.join().is_ok() {
            retired.retain(|resource| match *resource {
                // SAFETY: nothing else holds the memory, and the stream now follows all work that used it.
                Retired::Pooled(address) => unsafe { (self.driver.cuMemFreeAsync)(address, self.stream) != 0 },
                Retired::Other(_) => true,
            });
            if !retired.is_empty()
                && let Ok(event) = Event::new(self.driver, false)
                && event.record(self.stream).is_ok()
            {
                lock(&self.draining).push((event, std::mem::take(&mut retired)));
            }
        }
        if !retired.is_empty() {
            std::mem::forget(retired);
        }
        let mut draining = lock(&self.draining);
        // SAFETY: the events are live.
        let passed = draining.iter().take_while(|(event, _)| unsafe { (self.driver.cuEventQuery)(event.1) } == 0);
        let count = passed.count();
        let done: Vec<_> = draining.drain(..count).collect();
        drop(draining);
        drop(done);
    }

    /// The graph that `stream` is being captured into, and the last node if there is just one.
    pub(super) fn capture_info(&self, stream: usize) -> Result<(usize, Option<usize>)> {
        let (mut status, mut id, mut graph, mut nodes, mut count) = (0, 0, 0, std::ptr::null(), 0);
        // SAFETY: the pointers are to locals, and the driver's array is valid until the next call.
        unsafe {
            let driver = self.driver;
            call!(driver, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut count))?;
            Ok((graph, (count == 1).then(|| *nodes)))
        }
    }

    /// Keeps `held` for as long as the graph that the caller is capturing on `stream`, and its instances.
    pub fn pin(&self, stream: usize, held: Box<dyn Send>) -> Result<()> {
        unsafe extern "C" fn release(held: *mut c_void) {
            // SAFETY: it is the box that `pin` made, and the driver gives it back once.
            lock(&RELEASED).push(*unsafe { Box::from_raw(held.cast::<Box<dyn Send>>()) });
        }
        let (graph, _) = self.capture_info(stream)?;
        let held = Box::into_raw(Box::new(held)).cast();
        // SAFETY: the object's one reference moves to the graph, which is live while it is captured.
        unsafe {
            let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
            let object = fetch!(self.driver, cuUserObjectCreate(held, release, 1, flags))?;
            call!(self.driver, cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE as u32))
        }
    }

    /// Notes that a plan ran. `noted` is the plan's own, and spares the lock on most launches.
    #[inline]
    pub(super) fn note(&self, name: &Arc<str>, noted: &AtomicU64) {
        let epoch = self.epoch.load(Relaxed);
        if noted.load(Relaxed) != epoch {
            noted.store(epoch, Relaxed);
            let mut suspects = lock(&self.suspects);
            suspects.retain(|(_, other)| other != name);
            if suspects.len() == MAX_NAMES {
                suspects.remove(0);
            }
            suspects.push((epoch, name.clone()));
        }
    }

    /// A fault shows at whatever call comes after it, so any error of the device names the plans that ran.
    #[cold]
    pub fn blame(&self, error: Error) -> Error {
        let names: Vec<_> = lock(&self.suspects).iter().map(|(_, name)| format!("`{name}`")).collect();
        if names.is_empty() || error.kind() != ErrorKind::Device {
            return error;
        }
        error.context(format_args!("the GPU failed while or after it ran {}", names.join(", ")))
    }

    pub fn synchronize(&self, stream: usize) -> Result<()> {
        let _entered = self.enter()?;
        if self.is_capturing(stream)? {
            return Err(Error::new(ErrorKind::Argument, "a stream that is being captured cannot be waited for"));
        }
        let epoch = self.epoch.fetch_add(1, Relaxed);
        let joined = if stream == self.stream { self.join() } else { Ok(()) };
        let _relaxed = self.relax();
        // SAFETY: the stream is live.
        let waited = unsafe { call!(self.driver, cuStreamSynchronize(stream)) };
        joined.and(waited).map_err(|error| self.blame(error))?;
        if stream == self.stream {
            lock(&self.suspects).retain(|(noted, _)| *noted > epoch);
        }
        self.collect();
        Ok(())
    }
}

/// What callers' graphs have let go of. The driver's callback may call no function of CUDA, so cannot drop it.
static RELEASED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
