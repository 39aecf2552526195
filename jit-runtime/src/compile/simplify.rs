//! Copies a graph without its dead code, merging equal nodes and folding constants on the way.

use rustc_hash::FxHashMap;

use super::decompose::decompose;
use super::program::Traits;
use crate::dtype::Scalar;
use crate::expr::{Atom, Expr};
use crate::graph::{Binary, Ir, Op, Reduction, Relation, Signature, Type, ValueId};

/// A graph that is ready to fuse.
pub(super) struct Simplified {
    pub ir: Ir,
    /// For each node, the value of the user's graph that it is part of.
    pub origins: Vec<ValueId>,
    known: FxHashMap<(Op, Vec<ValueId>, Vec<Type>), ValueId>,
    origin: ValueId,
}

pub(super) fn simplify(source: &Ir, traits: Traits) -> Simplified {
    let equal = equal_symbols(&source.signature);
    let size = |expr: &Expr| resolve(expr, &equal);
    let sizes = |exprs: &[Expr]| exprs.iter().map(size).collect::<Vec<_>>();
    let mut signature = Signature { guards: Vec::new(), ..source.signature.clone() };
    let inputs = signature.inputs.iter_mut().map(|input| &mut input.port);
    for port in inputs.chain(signature.outputs.iter_mut().map(|output| &mut output.port)) {
        (port.shape, port.strides) = (sizes(&port.shape), sizes(&port.strides));
    }

    let ir = Ir::new(source.name.clone(), signature);
    let mut graph = Simplified { ir, origins: Vec::new(), known: FxHashMap::default(), origin: ValueId(0) };
    let mut copies = vec![ValueId(0); source.value_count()];
    for (node, _) in source.nodes().iter().zip(live_nodes(source)).filter(|(_, live)| *live) {
        let op = match node.op {
            Op::Size(ref expr) => Op::Size(size(expr)),
            Op::Slice { axis, ref start, step } => Op::Slice { axis, start: size(start), step },
            ref op => op.clone(),
        };
        let operands: Vec<_> = node.operands.iter().map(|operand| copies[operand.index()]).collect();
        let types =
            node.results().map(|value| source.ty(value)).map(|ty| Type { dtype: ty.dtype, shape: sizes(&ty.shape) });
        let types: Vec<_> = types.collect();
        graph.origin = node.result;
        let whole = types.first().and_then(|ty| decompose(&mut graph, &op, &operands, ty, traits));
        let first = whole.unwrap_or_else(|| graph.add_all(op, operands, types));
        node.results().zip(first.0..).for_each(|(value, copy)| copies[value.index()] = ValueId(copy));
    }
    graph.ir.signature.outputs.iter_mut().for_each(|output| output.value = copies[output.value.index()]);
    graph
}

/// Whether an output or an update needs each node.
pub(super) fn live_nodes(ir: &Ir) -> Vec<bool> {
    let mut live: Vec<_> = ir.nodes().iter().map(|node| matches!(node.op, Op::Update { .. })).collect();
    ir.signature.outputs.iter().for_each(|output| live[ir.position(output.value)] = true);
    for (position, node) in ir.nodes().iter().enumerate().rev() {
        if live[position] {
            node.operands.iter().for_each(|&operand| live[ir.position(operand)] = true);
        }
    }
    live
}

/// For each symbol, a small expression of earlier ones that the guards make it equal to. Sizes that
/// are equal then look equal, which is what lets their kernels fuse.
fn equal_symbols(signature: &Signature) -> Vec<Option<Expr>> {
    const MAX_SIZE: usize = 8;
    const MAX_CHAIN: usize = 64;
    let mut equal: Vec<Option<Expr>> = vec![None; signature.symbols.len()];
    for guard in signature.guards.iter().filter(|guard| guard.relation == Relation::Equal) {
        let settled = |expr: &Expr| {
            let next = |expr: &Expr| Some(resolve(expr, &equal)).filter(|next| next != expr && next.size() <= MAX_SIZE);
            std::iter::successors(Some(expr.clone()), next).take(MAX_CHAIN).last().unwrap_or_default()
        };
        let (left, right) = (settled(&guard.left), settled(&guard.right));
        for (one, other) in [(&left, &right), (&right, &left)] {
            if let Some(&Atom::Sym(symbol)) = one.as_atom()
                && !other.any(|atom| matches!(*atom, Atom::Sym(used) if used >= symbol))
            {
                equal[symbol as usize].get_or_insert_with(|| other.clone());
            }
        }
    }
    for symbol in 0..equal.len() {
        equal[symbol] = equal[symbol].as_ref().map(|expr| resolve(expr, &equal)).filter(|expr| expr.size() <= MAX_SIZE);
    }
    equal
}

fn resolve(expr: &Expr, equal: &[Option<Expr>]) -> Expr {
    if expr.as_const().is_some() {
        return expr.clone();
    }
    expr.substitute(&|atom| if let Atom::Sym(symbol) = *atom { equal[symbol as usize].clone() } else { None })
}

impl Simplified {
    pub fn add(&mut self, op: Op, operands: &[ValueId], ty: Type) -> ValueId {
        self.add_all(op, operands.to_vec(), vec![ty])
    }

    fn add_all(&mut self, mut op: Op, mut operands: Vec<ValueId>, types: Vec<Type>) -> ValueId {
        if let [ty] = &types[..] {
            if let Some(value) = self.fold(&op, &operands, ty) {
                (op, operands) = (Op::Const(value.cast(ty.dtype.compute())), Vec::new());
            }
            if op == Op::Reshape && self.ir.node(operands[0]).op == Op::Reshape {
                operands = self.ir.node(operands[0]).operands.clone();
            }
            if matches!(op, Op::Reshape | Op::Expand) && self.ir.ty(operands[0]) == ty {
                return operands[0];
            }
        }
        // An update's result is an operand of the next, and draws are numbered, so no two effects are equal.
        *self.known.entry((op, operands, types)).or_insert_with_key(|(op, operands, types)| {
            self.origins.push(self.origin);
            self.ir.push(op.clone(), operands.clone(), types.clone(), None)
        })
    }

    /// The one value of all the node's elements, if that is known.
    fn fold(&self, op: &Op, operands: &[ValueId], ty: &Type) -> Option<Scalar> {
        let known =
            |place: usize| if let Op::Const(value) = self.ir.node(operands[place]).op { Some(value) } else { None };
        let operand = |place: usize| self.ir.ty(operands[place]);
        Some(match *op {
            Op::Input(_) | Op::Update { .. } | Op::Custom(_) => return None,
            _ if ty.elements().is(0) => Scalar::Int(0),
            Op::Matmul | Op::Conv(_) | Op::Attention(_) if operand(1).elements().is(0) => Scalar::Int(0),
            Op::Size(ref size) => Scalar::Int(size.as_const()?),
            _ if op.is_view() => known(0)?,
            Op::Cast => known(0)?.cast(ty.dtype),
            Op::Unary(op) => op.apply(known(0)?, ty.dtype),
            Op::Binary(op) => op.apply(known(0)?, known(1)?, operand(0).dtype),
            Op::Reduce { op, ref axes } => {
                match (op, Expr::product(axes.iter().map(|&axis| &operand(0).shape[axis])).as_const()?) {
                    (_, 0) => op.identity(ty.dtype),
                    (Reduction::Min | Reduction::Max, _) => known(0)?,
                    (Reduction::Sum, count) => Binary::Mul.apply(known(0)?, Scalar::Int(count), ty.dtype.widest()),
                    (Reduction::Prod, _) => return None,
                }
            }
            _ => return None,
        })
    }
}
