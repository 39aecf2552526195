//! The names by which a plan's arguments are bound.

use std::fmt;

use super::{Module, Plan};
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::expr::Expr;
use crate::graph::{Port, Role, Symbol};

/// Names an input, an output or a run-time scalar of a plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Uid(u32);

/// A [`Uid`], unpacked from its low two bits and the rest. The limits of a graph keep indices small.
pub(super) enum Slot {
    Input(usize),
    Output(usize),
    /// By the index of its symbol.
    Scalar(usize),
}

impl Uid {
    pub(crate) fn input(index: usize) -> Self {
        Self((index as u32) << 2)
    }

    pub(crate) fn output(index: usize) -> Self {
        Self((index as u32) << 2 | 1)
    }

    /// `symbol` is the scalar's place among all the signature's symbols.
    pub(crate) fn scalar(symbol: usize) -> Self {
        Self((symbol as u32) << 2 | 2)
    }

    #[inline]
    pub(super) fn slot(self) -> Slot {
        match (self.0 & 3, (self.0 >> 2) as usize) {
            (0, index) => Slot::Input(index),
            (1, index) => Slot::Output(index),
            (_, symbol) => Slot::Scalar(symbol),
        }
    }
}

impl fmt::Debug for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slot() {
            Slot::Input(index) => write!(f, "input {index}"),
            Slot::Output(index) => write!(f, "output {index}"),
            Slot::Scalar(index) => write!(f, "scalar {index}"),
        }
    }
}

/// An input, an output or a run-time scalar of a plan.
#[derive(Clone, Debug)]
pub struct Parameter {
    uid: Uid,
    name: String,
    dtype: DType,
    shape: Vec<Expr>,
    strides: Vec<Expr>,
    state: bool,
}

/// Sizes or strides that hold no symbol.
pub(super) fn fixed(exprs: &[Expr]) -> Option<Vec<usize>> {
    exprs.iter().map(|each| each.as_const()?.try_into().ok()).collect()
}

impl Parameter {
    fn tensor(uid: Uid, port: &Port, state: bool) -> Self {
        Self {
            uid,
            name: port.name.clone(),
            dtype: port.dtype,
            shape: port.shape.clone(),
            strides: port.strides.clone(),
            state,
        }
    }

    /// What binds it.
    pub fn uid(&self) -> Uid {
        self.uid
    }

    /// Its name in the graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its sizes; `None` if one is dynamic.
    pub fn shape(&self) -> Option<Vec<usize>> {
        fixed(&self.shape)
    }

    /// Its strides, in elements; `None` if one is dynamic.
    pub fn strides(&self) -> Option<Vec<usize>> {
        fixed(&self.strides)
    }

    /// Whether it is an input that the plan updates in place.
    pub fn is_state(&self) -> bool {
        self.state
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{}", self.name, if self.state { "mut " } else { "" }, self.dtype)?;
        if matches!(self.uid.slot(), Slot::Scalar(_)) { Ok(()) } else { write!(f, "{:?}", self.shape) }
    }
}

impl Module {
    /// The inputs that a caller binds, in order. Constants that the graph captured are not among them.
    pub fn inputs(&self) -> Vec<Parameter> {
        let free = self.ir.signature.inputs.iter().enumerate().filter(|&(at, _)| self.captured[at].is_none());
        free.map(|(at, input)| Parameter::tensor(Uid::input(at), &input.port, input.role == Role::State)).collect()
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> Vec<Parameter> {
        let outputs = self.ir.signature.outputs.iter().enumerate();
        outputs.map(|(at, output)| Parameter::tensor(Uid::output(at), &output.port, false)).collect()
    }

    /// The run-time scalars, in order.
    pub fn scalars(&self) -> Vec<Parameter> {
        let scalar = |(at, symbol): (usize, &Symbol)| {
            let Symbol::Scalar { name, dtype } = symbol else { return None };
            Some(Parameter {
                uid: Uid::scalar(at),
                name: name.clone(),
                dtype: *dtype,
                shape: Vec::new(),
                strides: Vec::new(),
                state: false,
            })
        };
        self.ir.signature.symbols.iter().enumerate().filter_map(scalar).collect()
    }
}

impl Plan {
    /// The inputs that a caller binds, in order. Constants that the graph captured are not among them.
    pub fn inputs(&self) -> Vec<Parameter> {
        self.module().inputs()
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> Vec<Parameter> {
        self.module().outputs()
    }

    /// The run-time scalars, in order.
    pub fn scalars(&self) -> Vec<Parameter> {
        self.module().scalars()
    }

    /// The one input, output or scalar of this name.
    pub fn uid(&self, name: &str) -> Result<Uid> {
        let all = [self.inputs(), self.scalars(), self.outputs()].concat();
        match all.iter().filter(|each| each.name == name).collect::<Vec<_>>()[..] {
            [only] => Ok(only.uid),
            [] => Err(self.blame(err!(Argument, "nothing is named `{name}`"))),
            _ => Err(self.blame(err!(Argument, "several parameters are named `{name}`"))),
        }
    }

    /// For messages: ``input `x` ``.
    pub(super) fn title(&self, uid: Uid) -> String {
        let signature = self.signature();
        let named = match uid.slot() {
            Slot::Input(at) => signature.inputs.get(at).map(|input| ("input", &input.port.name)),
            Slot::Output(at) => signature.outputs.get(at).map(|output| ("output", &output.port.name)),
            Slot::Scalar(at) => match signature.symbols.get(at) {
                Some(Symbol::Scalar { name, .. }) => Some(("scalar", name)),
                _ => None,
            },
        };
        named.map_or_else(|| format!("{uid:?} (a UID of another plan)"), |(kind, name)| format!("{kind} `{name}`"))
    }

    /// The tensors are numbered as their buffers are: the inputs, then the outputs.
    pub(super) fn tensor_uid(&self, buffer: usize) -> Uid {
        buffer.checked_sub(self.signature().inputs.len()).map_or(Uid::input(buffer), Uid::output)
    }
}
