//! Binding tensors and scalars to a plan by UID.

use smallvec::SmallVec;

use super::scratch::{Scratch, Session};
use super::uid::Slot;
use super::{Argument, Plan, Uid};
use crate::backend::RawStream;
use crate::compile::ALIGNMENT;
use crate::device::Stream;
use crate::dtype::{DType, Element};
use crate::error::{Error, Result, err};
use crate::graph::{Role, Symbol};
use crate::layout::Layout;
use crate::tensor::{IntoTensorRef, Tensor, TensorRef, lock_all};

/// The arguments of an execution, as they are gathered. It keeps the first mistake, and the method
/// that ends it returns that. An execution that is refused writes nothing.
#[must_use = "a binding does nothing until it is executed"]
pub struct Binding<'a> {
    pub(super) bound: Bound<'a>,
    error: Option<Error>,
}

/// A plan with its arguments, which executes any number of times with no allocation.
pub struct Bound<'a> {
    pub(super) plan: &'a Plan,
    /// The inputs, the outputs, and the caller's workspace.
    pub(super) tensors: Vec<Option<TensorRef<'a>>>,
    /// By symbol.
    pub(super) scalars: SmallVec<[Option<i64>; 2]>,
    stream: Option<RawStream>,
    /// Missing only while it is in use, or before the first use.
    session: Option<Box<Session>>,
    scratch: Option<Scratch>,
}

impl Plan {
    /// Starts to gather the arguments of an execution.
    pub fn bind(&self) -> Binding<'_> {
        let signature = self.signature();
        let bound = Bound {
            plan: self,
            tensors: (0..=signature.inputs.len() + signature.outputs.len()).map(|_| None).collect(),
            scalars: SmallVec::from_elem(None, self.0.checks.scalars.last().map_or(0, |last| last + 1)),
            stream: None,
            session: None,
            scratch: None,
        };
        Binding { bound, error: None }
    }

    /// A tensor for an output, with any contents. Where its sizes are dynamic, ask [`Binding::empty`].
    pub fn empty(&self, uid: Uid) -> Result<Tensor> {
        self.allocate(uid, &self.0.checks.outputs)
    }

    fn allocate(&self, uid: Uid, layouts: &[Option<Layout>]) -> Result<Tensor> {
        match if let Slot::Output(at) = uid.slot() { layouts.get(at) } else { None } {
            Some(Some(layout)) => Tensor::allocate(layout.clone(), self.device(), self.device().backend().stream()),
            Some(None) => {
                Err(self.refuse(uid, format_args!("has dynamic sizes: bind the inputs, and ask the binding")))
            }
            None => Err(self.refuse(uid, format_args!("is not one of its outputs"))),
        }
    }
}

impl<'a> Binding<'a> {
    /// Binds an input: `&tensor`, or `&mut tensor` for one that the plan updates.
    pub fn input(self, uid: Uid, tensor: impl IntoTensorRef<'a>) -> Self {
        self.step(|bound| bound.set_tensor(uid, tensor.into_tensor_ref(), false, true))
    }

    /// Binds an output, or an input that the plan updates: `&mut tensor`.
    pub fn output(self, uid: Uid, tensor: impl IntoTensorRef<'a>) -> Self {
        self.step(|bound| bound.set_tensor(uid, tensor.into_tensor_ref(), true, true))
    }

    /// Binds a run-time scalar.
    pub fn scalar(self, uid: Uid, value: impl Into<Argument<'a>>) -> Self {
        self.step(|bound| match bound.replace_scalar(uid, &value.into())? {
            Some(_) => Err(bound.plan.refuse(uid, format_args!("is bound twice"))),
            None => Ok(()),
        })
    }

    /// Executes on this stream, after the work that is on the device's stream and before what comes to that later.
    pub fn stream(mut self, stream: Stream) -> Self {
        self.bound.stream = Some(stream.0);
        self
    }

    /// Uses the caller's scratch memory: a contiguous `&mut tensor` of any type but bool, aligned to 256 bytes.
    pub fn workspace(self, tensor: impl IntoTensorRef<'a>) -> Self {
        self.step(|Bound { plan, tensors, .. }| {
            let tensor = tensor.into_tensor_ref().map_err(|error| plan.blame(error.context("the workspace")))?;
            let usable = tensor.writable && tensor.layout.is_contiguous() && tensor.address.is_multiple_of(ALIGNMENT);
            if !usable || tensor.layout.dtype == DType::Bool || !plan.is_here(&tensor) {
                let needs =
                    format!("a contiguous `&mut` tensor of numbers on {}, aligned to {ALIGNMENT} bytes", plan.device());
                return Err(plan.blame(err!(Argument, "the workspace must be {needs}, but is {}", tensor.layout)));
            }
            tensors.pop();
            tensors.push(Some(tensor));
            Ok(())
        })
    }

    /// The bytes of scratch memory that the inputs and scalars, which are all bound, call for.
    pub fn workspace_size(&mut self) -> Result<usize> {
        self.resolved(|_, session| Ok(session.workspace_bytes))
    }

    /// A tensor for an output, at the sizes that the inputs and scalars, which are all bound, call for.
    pub fn empty(&mut self, uid: Uid) -> Result<Tensor> {
        self.resolved(|plan, session| plan.allocate(uid, &session.outputs))
    }

    /// Checks everything and executes. On a GPU it returns once the work is enqueued.
    pub fn execute(mut self) -> Result<()> {
        self.error.take().map_or_else(|| self.bound.execute(), Err)
    }

    /// Executes with no outputs bound, and gives new ones in order.
    pub fn run(mut self) -> Result<Vec<Tensor>> {
        let uids = (0..self.bound.plan.signature().outputs.len()).map(Uid::output);
        let mut outputs: Vec<_> =
            self.resolved(|plan, session| uids.clone().map(|uid| plan.allocate(uid, &session.outputs)).collect())?;
        let shortened: Binding<'_> = self;
        uids.zip(&mut outputs).fold(shortened, |binding, (uid, tensor)| binding.output(uid, tensor)).execute()?;
        Ok(outputs)
    }

    /// Checks everything, and makes the allocations and packed constants that executions will need.
    pub fn prepare(self) -> Result<Bound<'a>> {
        let Self { mut bound, error } = self;
        error.map_or_else(|| bound.when_ready(|_, _, _, _| Ok(())), Err)?;
        Ok(bound)
    }

    #[inline]
    fn step(mut self, step: impl FnOnce(&mut Bound<'a>) -> Result<()>) -> Self {
        if self.error.is_none() {
            self.error = step(&mut self.bound).err();
        }
        self
    }

    fn resolved<T>(&mut self, look: impl FnOnce(&Plan, &Session) -> Result<T>) -> Result<T> {
        self.error.clone().map_or(Ok(()), Err)?;
        let (session, _) = self.bound.resolve()?;
        look(self.bound.plan, self.bound.session.insert(session))
    }
}

impl<'a> Bound<'a> {
    /// Executes. On a GPU it returns once the work is enqueued.
    pub fn execute(&mut self) -> Result<()> {
        // SAFETY: the session is ready, and its tensors are borrowed by `self`.
        self.when_ready(|plan, session, scratch, stream| unsafe { plan.launch_all(session, scratch, stream) })
    }

    /// Changes a run-time scalar.
    pub fn set_scalar(&mut self, uid: Uid, value: impl Into<Argument<'a>>) -> Result<()> {
        self.replace_scalar(uid, &value.into()).map(drop)
    }

    /// Binds another tensor to an input. The next execution checks it.
    pub fn set_input(&mut self, uid: Uid, tensor: impl IntoTensorRef<'a>) -> Result<()> {
        self.set_tensor(uid, tensor.into_tensor_ref(), false, false)
    }

    /// The elements of a bound tensor, once the work on the stream is done.
    pub fn to_vec<T: Element>(&self, uid: Uid) -> Result<Vec<T>> {
        let backend = self.plan.device().backend();
        let tensor = self.place(uid).and_then(|at| self.tensors[at].as_ref()).filter(|each| self.plan.is_here(each));
        let tensor = tensor.ok_or_else(|| self.plan.refuse(uid, format_args!("is not a tensor that is bound here")))?;
        let _lock = lock_all([tensor])?;
        backend.synchronize(self.stream()?)?;
        tensor.to_vec(backend)
    }

    pub(super) fn stream(&self) -> Result<RawStream> {
        let tensors = if self.plan.device().is_cuda() { &self.tensors[..self.tensors.len() - 1] } else { &[] };
        self.plan.stream(self.stream, tensors.iter().map(|tensor| tensor.as_ref()?.stream))
    }

    fn place(&self, uid: Uid) -> Option<usize> {
        let signature = self.plan.signature();
        match uid.slot() {
            Slot::Input(at) if self.plan.captured().get(at)?.is_none() => Some(at),
            Slot::Output(at) if at < signature.outputs.len() => Some(signature.inputs.len() + at),
            _ => None,
        }
    }

    fn set_tensor(&mut self, uid: Uid, tensor: Result<TensorRef<'a>>, as_output: bool, once: bool) -> Result<()> {
        let (plan, inputs) = (self.plan, &self.plan.signature().inputs);
        let suits = |&at: &usize| inputs.get(at).map_or(as_output, |input| !as_output || input.role == Role::State);
        let Some(at) = self.place(uid).filter(suits) else {
            let kind = if as_output { "outputs" } else { "inputs" };
            return Err(plan.refuse(uid, format_args!("is not one of its {kind}")));
        };
        if once && self.tensors[at].is_some() {
            return Err(plan.refuse(uid, format_args!("is bound twice")));
        }
        self.tensors[at] = Some(tensor.map_err(|error| plan.blame(error.context(plan.title(uid))))?);
        Ok(())
    }

    fn replace_scalar(&mut self, uid: Uid, value: &Argument<'_>) -> Result<Option<i64>> {
        let plan = self.plan;
        if let Slot::Scalar(at) = uid.slot()
            && let Some(Symbol::Scalar { dtype, .. }) = plan.signature().symbols.get(at)
        {
            let value = value.symbol(*dtype).map_err(|error| plan.blame(error.context(plan.title(uid))))?;
            return Ok(self.scalars[at].replace(value));
        }
        Err(plan.refuse(uid, format_args!("is not one of its scalars")))
    }

    /// Takes the session and resolves it. Also gives whether an input is foreign.
    fn resolve(&mut self) -> Result<(Box<Session>, bool)> {
        let (plan, tensors) = (self.plan, &self.tensors);
        let unbound = |uid| plan.refuse(uid, format_args!("is not bound"));
        if let Some(at) = plan.captured().iter().zip(tensors).position(|pair| matches!(pair, (None, None))) {
            return Err(unbound(Uid::input(at)));
        }
        let mut session = self.session.take().unwrap_or_else(|| plan.take_session());
        for &at in &plan.0.checks.scalars {
            session.set_symbol(at, self.scalars[at].ok_or_else(|| unbound(Uid::scalar(at)))?);
        }
        let foreign = plan.admit_inputs(&mut session, &|at| bound(tensors, at))?;
        Ok((session, foreign))
    }

    /// Checks everything, and calls `work` with a session that is ready to launch.
    pub(super) fn when_ready<T>(
        &mut self,
        work: impl FnOnce(&Plan, &Session, &mut Option<Scratch>, RawStream) -> Result<T>,
    ) -> Result<T> {
        let ((session, foreign), stream) = (self.resolve()?, self.stream()?);
        let (plan, tensors, session) = (self.plan, &self.tensors, self.session.insert(session));
        let (inputs, last) = (plan.captured().len(), tensors.len() - 1);
        for (output, tensor) in tensors[inputs..last].iter().enumerate() {
            let tensor =
                tensor.as_ref().ok_or_else(|| plan.refuse(Uid::output(output), format_args!("is not bound")))?;
            plan.check_output(session, output, tensor)?;
            session.addresses[inputs + output] = tensor.address;
        }
        let (workspace, needed) = (tensors[last].as_ref(), session.workspace_bytes);
        if let Some(given) = workspace.map(|tensor| tensor.layout.bytes()).filter(|&given| given < needed) {
            return Err(plan.blame(err!(Argument, "the workspace must have {needed} bytes, but has {given}")));
        }
        let foreign = foreign || tensors[inputs..].iter().flatten().any(|tensor| tensor.storage.is_none());
        let _locks = if foreign { Some(lock_all(tensors.iter().flatten())?) } else { None };
        if foreign {
            let range = |at: usize| match (&tensors[at], plan.captured().get(at)) {
                (Some(tensor), _) => (tensor.address, tensor.layout.bytes()),
                (None, Some(Some(constant))) => (constant.address(), constant.layout().bytes()),
                _ => (0, 0),
            };
            plan.check_overlap(session, tensors.len(), range)?;
        }
        let workspace = workspace.map(|tensor| tensor.address);
        plan.ready(session, &|at| bound(tensors, at), &mut self.scratch, workspace, stream)?;
        work(plan, session, &mut self.scratch, stream)
    }
}

fn bound<'t, 'a>(tensors: &'t [Option<TensorRef<'a>>], input: usize) -> &'t TensorRef<'a> {
    tensors[input].as_ref().expect("every input is bound")
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        if let Some(scratch) = self.scratch.take() {
            scratch.release();
        }
        if let Some(session) = self.session.take() {
            self.plan.give_session(session);
        }
    }
}
