//! The arena that holds a graph, and the signature that a caller must meet.

use std::borrow::Cow;
use std::panic::Location;

use serde::{Deserialize, Serialize};

use super::Op;
use crate::dtype::DType;
use crate::expr::Expr;

/// One result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ValueId(pub u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Vec<Expr>,
}

impl Type {
    pub fn elements(&self) -> Expr {
        Expr::product(&self.shape)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub operands: Vec<ValueId>,
    /// The first result. Any others follow it.
    pub result: ValueId,
    pub result_count: usize,
    /// The user's line, for messages alone: it is in no file and no key.
    pub location: Option<&'static Location<'static>>,
}

impl Node {
    pub fn results(&self) -> impl Iterator<Item = ValueId> + use<> {
        (self.result.0..).take(self.result_count).map(ValueId)
    }
}

/// A tensor that is bound at each call. Its address is that of its first element, and is aligned
/// only to that element.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Port {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Expr>,
    /// In elements, never negative. That of an axis of size 1 means nothing.
    pub strides: Vec<Expr>,
}

impl Port {
    /// The number of elements from the first to the last.
    pub fn span(&self) -> Expr {
        if self.strides == Expr::contiguous(&self.shape) || self.shape.iter().any(|size| size.is(0)) {
            return Expr::product(&self.shape);
        }
        let last: Vec<_> = self.shape.iter().map(|size| size - 1).collect();
        (Expr::dot(&last, &self.strides) + 1).maximum(0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    #[default]
    Read,
    /// Rarely changes, so what is computed from such inputs alone may be kept between calls.
    Constant,
    /// An `Op::Update` writes it.
    State,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    #[serde(flatten)]
    pub port: Port,
    pub role: Role,
}

/// Every output has memory of its own, even where two hold one value, or one holds an input.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Output {
    /// No two elements share an address.
    #[serde(flatten)]
    pub port: Port,
    pub value: ValueId,
}

/// Where a call finds the value of an `Atom::Sym`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Symbol {
    Size {
        input: u32,
        axis: usize,
    },
    Stride {
        input: u32,
        axis: usize,
    },
    /// A run-time scalar: an i64, or an f64 as its bits. One that an `Expr` uses has a guard that it is not negative.
    Scalar {
        name: String,
        dtype: DType,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Relation {
    Equal,
    AtMost,
}

/// What the graph assumes of its symbols. A call that breaks one is refused before anything runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Guard {
    pub left: Expr,
    pub relation: Relation,
    pub right: Expr,
    /// The error, in which `{left}` and `{right}` stand for the two values.
    pub message: String,
}

/// All that a caller binds, and all that is checked then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    pub symbols: Vec<Symbol>,
    pub guards: Vec<Guard>,
}

/// A graph. Nodes are in program order: each follows its operands, and effects happen in that order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ir {
    pub name: String,
    pub signature: Signature,
    nodes: Vec<Node>,
    /// The node and the type of each value.
    values: Vec<(usize, Type)>,
}

impl Ir {
    /// A graph with no nodes yet.
    pub fn new(name: String, signature: Signature) -> Self {
        Self { name, signature, ..Self::default() }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The place in [`Self::nodes`] of the node that gives `value`.
    pub fn position(&self, value: ValueId) -> usize {
        self.values[value.index()].0
    }

    pub fn node(&self, value: ValueId) -> &Node {
        &self.nodes[self.position(value)]
    }

    pub fn ty(&self, value: ValueId) -> &Type {
        &self.values[value.index()].1
    }

    /// The graph to compile, with the same values: each custom kernel that has a decomposition is now the kernel
    /// alone if it is for `cuda`, and else the decomposition alone.
    pub fn specialized(&self, cuda: bool) -> Cow<'_, Self> {
        let has_both = |node: &Node| matches!(&node.op, Op::Custom(custom) if custom.decomposed);
        if !self.nodes.iter().any(has_both) {
            return Cow::Borrowed(self);
        }
        let mut ir = Self::new(self.name.clone(), self.signature.clone());
        for node in &self.nodes {
            let types = node.results().map(|value| self.ty(value).clone());
            let spare = if has_both(node) { node.result_count } else { 0 };
            let (own, stand_ins) = node.operands.split_at(node.operands.len() - spare);
            if cuda || stand_ins.is_empty() {
                ir.push(node.op.clone(), own.into(), types.collect(), node.location);
                continue;
            }
            for (stand_in, ty) in stand_ins.iter().zip(types) {
                ir.push(Op::Cast, vec![*stand_in], vec![ty], node.location);
            }
        }
        Cow::Owned(ir)
    }

    /// Appends a node with no check, and gives its first result.
    pub fn push(
        &mut self,
        op: Op,
        operands: Vec<ValueId>,
        results: Vec<Type>,
        location: Option<&'static Location<'static>>,
    ) -> ValueId {
        let (position, result) = (self.nodes.len(), ValueId(self.values.len() as u32));
        self.nodes.push(Node { op, operands, result, result_count: results.len(), location });
        self.values.extend(results.into_iter().map(|ty| (position, ty)));
        result
    }
}
