//! The one path by which a plan executes, and the short way to it that `run` takes.

use std::borrow::Borrow;
use std::sync::Weak;

use smallvec::SmallVec;

use super::scratch::{Scratch, Session};
use super::{Plan, Uid};
use crate::backend::RawStream;
use crate::error::Result;
use crate::layout::Layout;
use crate::tensor::{Tensor, TensorRef, watch};

type Outputs = SmallVec<[Tensor; 4]>;

impl Plan {
    /// Executes, and gives new outputs in order.
    ///
    /// `input` gives the tensor of each index that is not captured, writable if it is state, and may be
    /// asked more than once. `scalar` gives the value of each symbol that is a run-time scalar.
    #[inline]
    pub(crate) fn run<'a, R: Borrow<TensorRef<'a>>>(
        &self,
        input: impl Fn(usize) -> R,
        scalar: impl Fn(usize) -> i64,
        stream: Option<RawStream>,
    ) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        let allocate = |layout: &Layout, stream| {
            let tensor = Tensor::allocate(layout.clone(), self.device(), stream)?;
            let address = tensor.address();
            outputs.push(tensor);
            Ok(address)
        };
        // SAFETY: each output is new, has its layout, and is held until after the launch.
        unsafe { self.run_into(input, scalar, stream, allocate)? };
        Ok(outputs)
    }

    /// As [`Self::run`], but `allocate` gives the address of each output in order, once the inputs have passed.
    ///
    /// # Safety
    /// Each address is that of new memory of the plan's device, aligned to an element, with room for
    /// the layout, and it stays alive until the work on the stream is done.
    #[inline]
    pub(crate) unsafe fn run_into<'a, R: Borrow<TensorRef<'a>>>(
        &self,
        input: impl Fn(usize) -> R,
        scalar: impl Fn(usize) -> i64,
        stream: Option<RawStream>,
        mut allocate: impl FnMut(&Layout, RawStream) -> Result<usize>,
    ) -> Result<()> {
        let mut session = self.take_session();
        let (mut scratch, inputs) = (session.scratch.take(), self.captured().len());
        for &symbol in &self.0.checks.scalars {
            session.set_symbol(symbol, scalar(symbol));
        }
        let foreign = self.admit_inputs(&mut session, &input)?;
        let loans = (0..if foreign { inputs } else { 0 }).map(|at| self.with_input(&input, at, |tensor| tensor.stream));
        let stream = self.stream(stream, loans)?;
        if foreign && !self.0.checks.state.is_empty() {
            let range = |at| self.with_input(&input, at, |tensor| (tensor.address, tensor.layout.bytes()));
            self.check_overlap(&mut session, inputs, range)?;
        }
        let Session { outputs, addresses, .. } = &mut *session;
        for (layout, address) in outputs.iter().flatten().zip(&mut addresses[inputs..]) {
            *address = allocate(layout, stream)?;
        }
        self.ready(&mut session, &input, &mut scratch, None, stream)?;
        // SAFETY: the session is ready, and the outputs overlap nothing.
        let launched = unsafe { self.launch_all(&session, &mut scratch, stream) };
        session.scratch = scratch.and_then(Scratch::release);
        self.give_session(session);
        launched
    }

    #[inline(always)]
    pub(super) fn with_input<'a, R: Borrow<TensorRef<'a>>, T>(
        &self,
        input: &impl Fn(usize) -> R,
        at: usize,
        look: impl FnOnce(&TensorRef<'_>) -> T,
    ) -> T {
        match &self.0.module.captured[at] {
            Some(constant) => look(&constant.lend()),
            None => look(input(at).borrow()),
        }
    }

    /// Checks the inputs and resolves the session, whose scalars are set. Gives whether one is foreign.
    #[inline]
    pub(super) fn admit_inputs<'a, R: Borrow<TensorRef<'a>>>(
        &self,
        session: &mut Session,
        input: &impl Fn(usize) -> R,
    ) -> Result<bool> {
        if watch::is_tracing() {
            self.check_reads(input)?;
        }
        let mut foreign = false;
        for at in 0..self.0.module.captured.len() {
            self.with_input(input, at, |tensor| {
                foreign |= tensor.storage.is_none();
                self.admit(session, at, tensor)
            })?;
        }
        for &at in &self.0.checks.state {
            self.with_input(input, at, |tensor| self.check_writable(Uid::input(at), tensor))?;
        }
        self.resolve(session)?;
        Ok(foreign)
    }

    /// The stream that the caller named, or else that of the foreign tensors, or else the device's.
    #[inline]
    pub(super) fn stream(
        &self,
        named: Option<RawStream>,
        loans: impl Iterator<Item = Option<RawStream>>,
    ) -> Result<RawStream> {
        let mut loans = loans.enumerate().filter_map(|(at, stream)| Some((at, stream?)));
        match (named, loans.next()) {
            (Some(named), _) => Ok(named),
            (None, None) => Ok(self.device().backend().stream()),
            (None, Some((first, stream))) => loans.find(|other| other.1 != stream).map_or(Ok(stream), |(at, _)| {
                let first = self.title(self.tensor_uid(first));
                Err(self.refuse(self.tensor_uid(at), format_args!("is on another stream than {first}")))
            }),
        }
    }

    /// Gives a resolved session its derived buffers and its workspace: the caller's, or else `scratch`.
    #[inline]
    pub(super) fn ready<'a, R: Borrow<TensorRef<'a>>>(
        &self,
        session: &mut Session,
        input: &impl Fn(usize) -> R,
        scratch: &mut Option<Scratch>,
        workspace: Option<usize>,
        stream: RawStream,
    ) -> Result<()> {
        self.derive(session, input, stream).map_err(|error| self.blame(error))?;
        let reserve = || Scratch::reserve(scratch, self.device(), stream, session.workspace_bytes);
        let base = workspace.map_or_else(reserve, Ok).map_err(|error| self.blame(error))?;
        if session.located.replace(base) != Some(base) {
            self.0.workspace.locate(base, &session.starts, &mut session.addresses);
        }
        Ok(())
    }

    /// Whether the caller is capturing this stream into a CUDA graph.
    #[inline]
    pub(super) fn is_capturing(&self, stream: RawStream) -> bool {
        self.device().is_cuda() && self.device().backend().is_capturing(stream)
    }

    /// # Safety
    /// The session is ready, with its inputs still borrowed, and holds outputs that passed their checks.
    #[inline]
    pub(super) unsafe fn launch_all(
        &self,
        session: &Session,
        scratch: &mut Option<Scratch>,
        stream: RawStream,
    ) -> Result<()> {
        let calls = self.0.module.build.setup..self.0.module.build.calls.len();
        // SAFETY: the caller's promise covers the symbols, and the sizes and overlaps of all buffers.
        let launched = unsafe { self.0.loaded.launch(calls, session.frame(stream)) };
        if self.is_capturing(stream) {
            // The caller's graph may replay at any time, so it owns the code and all memory that is not the caller's.
            let derived: Vec<_> = session.derived.iter().filter_map(Weak::upgrade).collect();
            self.device().backend().keep_for_capture(stream, Box::new((self.clone(), derived, scratch.take())))?;
        }
        launched.map_err(|error| self.blame(error))
    }
}
