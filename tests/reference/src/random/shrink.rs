//! Makes a failing program smaller.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::input::{Fill, Layout};
use super::{Input, Program, RUNS, Role, Size, Statement, fixed, least};
use crate::{Arg, Array};

impl Program {
    /// A program of which `fails` still holds, and of no simpler one that was tried.
    pub fn shrink(mut self, mut fails: impl FnMut(&Self) -> bool) -> Self {
        // Carrying on from the last success, not from the start, saves repeating what did not work.
        let mut next = 0;
        loop {
            let simpler = self.simpler();
            let mut turns = (0..simpler.len()).map(|turn| (next + turn) % simpler.len());
            let Some(found) = turns.find(|&place| simpler[place].is_valid() && fails(&simpler[place])) else {
                return self;
            };
            (self, next) = (simpler[found].clone(), found);
        }
    }

    fn is_valid(&self) -> bool {
        self.inputs().all(|(_, input)| input.is_steady()) && (0..RUNS).all(|run| self.evaluate(run).is_some())
    }

    /// Programs that are simpler in one way, the boldest first. They may be invalid.
    fn simpler(&self) -> Vec<Self> {
        let values: Vec<_> = (0..RUNS).filter_map(|run| self.evaluate(run)).collect();
        let mut all = Vec::new();
        let mut edit = |change: &dyn Fn(&mut Self)| {
            let mut program = self.clone();
            change(&mut program);
            program.prune();
            if program != *self && !program.statements.is_empty() && !all.contains(&program) {
                all.push(program);
            }
        };
        let (half, tensors) =
            (self.outputs.len() / 2, (0..self.statements.len()).filter(|&value| self.is_tensor(value)));
        edit(&|program| program.outputs.truncate(half));
        edit(&|program| drop(program.outputs.drain(..half)));
        (0..self.outputs.len()).for_each(|output| edit(&|program| _ = program.outputs.remove(output)));
        for (place, statement) in self.statements.iter().enumerate() {
            if matches!(statement, Statement::Update { .. }) {
                edit(&|program| program.statements[place] = stand_in(&values, place));
            }
        }
        for value in tensors.filter(|&value| matches!(self.statements[value], Statement::Call(..))) {
            edit(&|program| program.statements[value] = stand_in(&values, value));
            for operand in self.statements[value].operands().into_iter().filter(|&operand| self.is_tensor(operand)) {
                edit(&|program| program.rename(|old| if old == value { operand } else { old }));
            }
        }
        for (value, input) in self.inputs().filter(|(_, input)| input.role != Role::Scalar) {
            let fill = if matches!(input.fill, Fill::Index(..)) { input.fill } else { Fill::Coarse };
            let plain = Input { role: Role::Plain, ..input.clone() };
            for input in [plain, Input { layout: Layout::default(), ..input.clone() }, Input { fill, ..input.clone() }]
            {
                edit(&|program| program.statements[value] = Statement::Input(input.clone()));
            }
        }
        for size in self.inputs().flat_map(|(_, input)| input.shape.clone()).collect::<BTreeSet<_>>() {
            let fixed = [1, 2, least(size)].map(|smaller| [smaller.min(least(size)); RUNS]);
            for smaller in fixed.into_iter().chain([size.map(|size| size.div_ceil(2))]) {
                edit(&|program| program.resize(size, smaller));
            }
        }
        all
    }

    fn rename(&mut self, new: impl Fn(usize) -> usize) {
        self.statements.iter_mut().for_each(|statement| statement.visit(|value| *value = new(*value)));
        self.outputs.iter_mut().for_each(|value| *value = new(*value));
    }

    /// Drops the statements that no output or update needs.
    fn prune(&mut self) {
        let mut live = vec![false; self.statements.len()];
        for (value, statement) in self.statements.iter().enumerate().rev() {
            live[value] |= self.outputs.contains(&value) || matches!(statement, Statement::Update { .. });
            if live[value] {
                statement.operands().into_iter().for_each(|operand| live[operand] = true);
            }
        }
        self.rename(|old| live[..old].iter().filter(|&&live| live).count());
        let mut live = live.into_iter();
        self.statements.retain(|_| live.next() == Some(true));
    }

    /// Changes a size in every input, and in arguments where it is too large to be an axis.
    fn resize(&mut self, from: Size, to: Size) {
        for statement in &mut self.statements {
            match statement {
                Statement::Input(input) => {
                    input.shape.iter_mut().filter(|size| **size == from).for_each(|size| *size = to)
                }
                Statement::Call(call, _) if fixed(from) > Some(4) => call.args.iter_mut().for_each(|arg| {
                    arg.visit(&mut |arg| *arg = if *arg == from[0].into() { Arg::from(to[0]) } else { arg.clone() });
                }),
                _ => {}
            }
        }
    }
}

/// An input with a value's type and shape.
fn stand_in(values: &[Vec<Rc<Array>>], value: usize) -> Statement {
    let (ty, rank) = (values[0][value].ty, values[0][value].rank());
    let shape = (0..rank).map(|axis| std::array::from_fn(|run| values[run][value].shape[axis])).collect();
    Statement::Input(Input {
        ty,
        role: Role::Plain,
        shape,
        fill: Fill::Real,
        layout: Layout::default(),
        seed: value as u32,
    })
}
