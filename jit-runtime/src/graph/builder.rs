//! The only way from a user or a file to a graph. Later layers trust what it lets through.

use std::panic::Location;

use rustc_hash::{FxHashMap, FxHashSet};

use super::limits::{self, MAX_ELEMENTS, MAX_NODES, MAX_PORTS, MAX_RANK};
use super::{Guard, Input, Ir, List, Op, Output, Port, Relation, Role, Symbol, Type, ValueId};
use crate::error::{Result, err};
use crate::expr::{Atom, Domain, Expr};

/// How far a chain of equal symbols is followed, so that a long one costs no more than a short one.
const MAX_CHAIN: usize = 64;

/// The input whose memory a value is a view of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alias {
    pub input: u32,
    /// The `Input` or `Update` under the views.
    pub version: ValueId,
    /// Whether no element of the input is seen twice.
    pub writable: bool,
}

/// A graph in the making, of which every part is checked as it is added.
#[derive(Clone, Debug, Default)]
pub(crate) struct Builder {
    pub ir: Ir,
    guarded: FxHashSet<(Expr, Relation, Expr)>,
    aliases: Vec<Option<Alias>>,
    /// The newest version of each input that has a node.
    latest: Vec<Option<ValueId>>,
    /// The earlier symbol, or the number, that a guard makes a symbol equal to.
    equals: FxHashMap<u32, Expr>,
}

impl Builder {
    /// `expr` with one spelling for all the symbols that guards make equal.
    pub fn resolve(&self, expr: &Expr) -> Expr {
        let known = |atom: &Atom| if let Atom::Sym(index) = atom { self.equals.get(index) } else { None };
        if self.equals.is_empty() || !expr.any(|atom| known(atom).is_some()) {
            return expr.clone();
        }
        expr.substitute(&|atom| {
            std::iter::successors(known(atom), |equal| known(equal.as_atom()?)).take(MAX_CHAIN).last().cloned()
        })
    }

    pub fn ty(&self, value: ValueId) -> Type {
        let Type { dtype, shape } = self.ir.ty(value);
        Type { dtype: *dtype, shape: shape.iter().map(|size| self.resolve(size)).collect() }
    }

    /// Notes a guard that equates a symbol with another, or with a number.
    fn learn(&mut self, left: &Expr, right: &Expr) {
        for (unknown, known) in [(left, right), (right, left)] {
            if let Some(&Atom::Sym(index)) = unknown.as_atom()
                && (known.as_const().is_some() || matches!(known.as_atom(), Some(Atom::Sym(other)) if *other < index))
            {
                self.equals.insert(index, known.clone());
            }
        }
    }

    pub fn alias(&self, value: ValueId) -> Option<Alias> {
        self.aliases[value.index()]
    }

    /// The input's newest version, if `value` is a view of an older one.
    pub fn outdated(&self, value: ValueId) -> Option<ValueId> {
        let alias = self.alias(value)?;
        self.latest[alias.input as usize].filter(|latest| *latest != alias.version)
    }

    pub fn symbol(&mut self, symbol: Symbol) -> u32 {
        self.ir.signature.symbols.push(symbol);
        self.ir.signature.symbols.len() as u32 - 1
    }

    /// Records a guard, unless an equal one is there.
    fn guard(&mut self, guard: Guard) {
        if self.guarded.insert((guard.left.clone(), guard.relation, guard.right.clone())) {
            if guard.relation == Relation::Equal {
                self.learn(&guard.left, &guard.right);
            }
            self.ir.signature.guards.push(guard);
        }
    }

    /// Checks and records a guard that a file states. If checking it has just implied it, its own message stays.
    pub fn stated(&mut self, guard: Guard) -> Result<()> {
        self.expr(&guard.left).and(self.expr(&guard.right))?;
        match self.ir.signature.guards.last_mut() {
            Some(last) if (&last.left, last.relation, &last.right) == (&guard.left, guard.relation, &guard.right) => {
                *last = guard
            }
            _ => self.guard(guard),
        }
        Ok(())
    }

    /// Proves the relation, refutes it with `message`, or leaves it to a guard.
    pub fn require(&mut self, left: &Expr, relation: Relation, right: &Expr, message: &str) -> Result<()> {
        let (left, right) = (&self.resolve(left), &self.resolve(right));
        if left == right {
            return Ok(());
        }
        limits::bounded(left).and(limits::bounded(right))?;
        if relation == Relation::AtMost && Domain::NONE.non_negative(&(right - left)) {
            return Ok(());
        }
        refute(left, relation, right, message)?;
        self.guard(Guard { left: left.clone(), relation, right: right.clone(), message: message.into() });
        Ok(())
    }

    /// Refuses a graph that no call could run, because a later guard fixes a size against an earlier one.
    pub fn check_guards(&self) -> Result<()> {
        self.ir.signature.guards.iter().try_for_each(|Guard { left, relation, right, message }| {
            refute(&self.resolve(left), *relation, &self.resolve(right), message)
        })
    }

    pub fn equal(&mut self, left: &Expr, right: &Expr, message: &str) -> Result<()> {
        self.require(left, Relation::Equal, right, message)
    }

    pub fn at_most(&mut self, left: &Expr, right: &Expr, message: &str) -> Result<()> {
        self.require(left, Relation::AtMost, right, message)
    }

    /// Checks that `expr` is made of this graph's integer symbols, and guards what expressions assume.
    pub fn expr(&mut self, expr: &Expr) -> Result<()> {
        limits::bounded(expr)?;
        let mut atoms = Vec::new();
        expr.visit(&mut |atom| atoms.push(atom.clone()));
        // From the inside out, so that each guard rests only on earlier ones.
        for atom in atoms.into_iter().rev() {
            match atom {
                Atom::Sym(index) => match self.ir.signature.symbols.get(index as usize) {
                    Some(Symbol::Scalar { name, dtype }) if !dtype.is_float() => {
                        let message = format!("`{name}` is {{right}}, but a position or a length is not negative");
                        self.guard(Guard { left: Expr::ZERO, relation: Relation::AtMost, right: atom.into(), message });
                    }
                    Some(Symbol::Size { .. } | Symbol::Stride { .. }) => {}
                    _ => return Err(err!(Graph, "{atom} is not one of the graph's integer symbols")),
                },
                Atom::Div(_, by) | Atom::Mod(_, by) => {
                    self.at_most(&Expr::ZERO, &by, "a size is divided by {right}")?
                }
                Atom::Min(..) | Atom::Max(..) => {}
                Atom::Axis(_) | Atom::Val(_) => return Err(err!(Graph, "{atom} has no meaning in a graph")),
            }
        }
        Ok(())
    }

    fn shape(&mut self, shape: &[Expr]) -> Result<()> {
        limits::at_most(shape.len(), MAX_RANK, "axes")?;
        for size in shape {
            self.expr(size)?;
            self.at_most(&Expr::ZERO, size, "a size of {right} is negative")?;
        }
        let elements = limits::product(shape.iter().filter(|size| !size.is(0)))?;
        self.at_most(&elements, &Expr::int(MAX_ELEMENTS), "{left} elements are past the limit of {right}")
    }

    fn port(&mut self, port: &Port) -> Result<()> {
        if port.strides.len() != port.shape.len() {
            return Err(err!(
                Graph,
                "the shape {} does not match the strides {}",
                List(&port.shape),
                List(&port.strides)
            ));
        }
        self.shape(&port.shape)?;
        for stride in &port.strides {
            self.expr(stride)?;
            self.at_most(&Expr::ZERO, stride, "a stride of {right} is negative")?;
        }
        limits::bounded(&port.span())
    }

    /// Requires that no two elements of `port` share an address.
    fn disjoint(&mut self, port: &Port) -> Result<()> {
        if port.strides == Expr::contiguous(&port.shape) || port.shape.iter().any(|size| size.is(0)) {
            return Ok(());
        }
        let mut axes: Vec<_> = port.shape.iter().zip(&port.strides).filter(|(size, _)| !size.is(1)).collect();
        axes.sort_by_key(|(_, stride)| stride.estimate());
        let message = format!("the strides {} make elements of `{}` overlap", List(&port.strides), port.name);
        let mut span = Expr::ONE;
        while !axes.is_empty() {
            // Any order proves it. An estimate can mislead, so an axis that starts just where the others end goes first.
            let (size, stride) = axes.remove(axes.iter().position(|(_, stride)| **stride == span).unwrap_or(0));
            self.at_most(&span, stride, &message)?;
            span = span + (size - 1) * stride;
        }
        Ok(())
    }

    /// Adds an input, which an `Op::Input` then reads.
    pub fn input(&mut self, input: Input) -> Result<u32> {
        limits::at_most(self.latest.len() + 1, MAX_PORTS, "inputs")?;
        self.port(&input.port)?;
        self.ir.signature.inputs.push(input);
        self.latest.push(None);
        Ok(self.latest.len() as u32 - 1)
    }

    pub fn output(&mut self, output: Output) -> Result<u32> {
        let index = self.ir.signature.outputs.len();
        limits::at_most(index + 1, MAX_PORTS, "outputs")?;
        self.port(&output.port)?;
        self.disjoint(&output.port)?;
        self.same(&self.operand(output.value)?, &output.port.ty())?;
        self.ir.signature.outputs.push(output);
        Ok(index as u32)
    }

    fn operand(&self, value: ValueId) -> Result<Type> {
        if value.index() >= self.ir.value_count() {
            return Err(err!(Graph, "value {} is read before any node gives it", value.0));
        }
        if self.outdated(value).is_some() {
            return Err(err!(Graph, "value {} is read after an update has written over it", value.0));
        }
        Ok(self.ty(value))
    }

    /// Checks a node, guards what it needs of dynamic sizes, appends it, and gives its first result.
    pub fn push(
        &mut self,
        mut op: Op,
        operands: Vec<ValueId>,
        results: Vec<Type>,
        location: Option<&'static Location<'static>>,
    ) -> Result<ValueId> {
        limits::at_most(self.ir.nodes().len() + 1, MAX_NODES, "nodes")?;
        limits::at_most(operands.len().max(results.len()), MAX_PORTS, "operands or results")?;
        let types = operands.iter().map(|value| self.operand(*value)).collect::<Result<Vec<_>>>()?;
        for result in &results {
            if types.first().is_none_or(|first| first.shape != result.shape) {
                self.shape(&result.shape)?;
            }
        }
        self.check(&mut op, &types, &results)?;
        let alias = self.alias_of(&op, &operands)?;
        self.aliases.extend(results.iter().map(|_| alias));
        Ok(self.ir.push(op, operands, results, location))
    }

    /// What the next node's result is a view of. An `Input` or an `Update` starts a version.
    fn alias_of(&mut self, op: &Op, operands: &[ValueId]) -> Result<Option<Alias>> {
        let input = match *op {
            Op::Input(input) if self.latest[input as usize].is_some() => {
                return Err(err!(Graph, "input {input} has a node already"));
            }
            Op::Input(input) => input,
            Op::Update { input } => {
                let Input { port, role } = self.ir.signature.inputs[input as usize].clone();
                if !self.alias(operands[0]).is_some_and(|alias| alias.input == input && alias.writable) {
                    return Err(err!(
                        Graph,
                        "only `{}`, or a part of it that repeats nothing, can be written",
                        port.name
                    ));
                }
                if role != Role::State {
                    return Err(err!(Graph, "`{}` is read-only: pass it as `&mut Tensor`", port.name));
                }
                // Strides that come with each call are checked then.
                if port.strides.iter().all(|stride| stride.as_const().is_some()) {
                    self.disjoint(&port)?;
                }
                input
            }
            _ if op.is_view() => {
                let repeats = matches!(op, Op::Expand | Op::Unfold { .. });
                return Ok(self
                    .alias(operands[0])
                    .map(|alias| Alias { writable: alias.writable && !repeats, ..alias }));
            }
            _ => return Ok(None),
        };
        let version = ValueId(self.ir.value_count() as u32);
        self.latest[input as usize] = Some(version);
        Ok(Some(Alias { input, version, writable: true }))
    }
}

/// Fails with `message` if the relation holds for no values of the symbols.
fn refute(left: &Expr, relation: Relation, right: &Expr, message: &str) -> Result<()> {
    let above = |a: &Expr, b: &Expr| Domain::NONE.non_negative(&(a - b - 1));
    if above(left, right) || (relation == Relation::Equal && above(right, left)) {
        let message = message.replace("{left}", &left.to_string()).replace("{right}", &right.to_string());
        return Err(err!(Graph, "{message}"));
    }
    Ok(())
}
