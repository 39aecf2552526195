//! Joins kernels that work on the same rows, so that what one stores the other takes from a register.
//!
//! Two kernels are put over common axes, and are joined only if every element that the second reads
//! of the first is then at the very index that the same point writes. So a join is right whatever
//! the operations were.

use std::collections::BTreeSet;

use super::align::align;
use super::program::{Buffer, Home, Program, Step, Traits, Work};
use crate::kernel::{Access, BufferId, Builder, Code, Kernel};

const MAX_INSTRUCTIONS: usize = 512;
const MAX_BUFFERS: usize = 64;
const MAX_AXES: usize = 40;
/// The most earlier steps that one step tries to join.
const MAX_TRIES: usize = 8;
/// A row of this length is worth splitting among a device's processors.
const LONG_ROW: i64 = 1 << 17;

struct Merger<'a> {
    buffers: &'a [Buffer],
    traits: Traits,
    /// `None` where a step has joined another.
    steps: Vec<Option<Step>>,
    /// The steps that read and that write each buffer.
    readers: Vec<BTreeSet<usize>>,
    writers: Vec<BTreeSet<usize>>,
}

pub(super) fn merge(program: &mut Program, traits: Traits) {
    let users = vec![BTreeSet::new(); program.buffers.len()];
    let steps = vec![None; program.steps.len()];
    let mut merger = Merger { buffers: &program.buffers, traits, steps, readers: users.clone(), writers: users };
    program.steps.drain(..).enumerate().for_each(|(place, step)| merger.put(place, step));
    for mut place in 0..merger.steps.len() {
        while let Some(joined) = merger.join_with_earlier(place) {
            place = joined;
        }
    }
    program.steps = merger.steps.into_iter().flatten().collect();
}

impl Merger<'_> {
    fn put(&mut self, place: usize, step: Step) {
        step.work.reads().iter().for_each(|buffer| _ = self.readers[buffer.index()].insert(place));
        step.work.writes().iter().for_each(|buffer| _ = self.writers[buffer.index()].insert(place));
        self.steps[place] = Some(step);
    }

    fn take(&mut self, place: usize) -> Option<Step> {
        let step = self.steps[place].take()?;
        step.work.reads().iter().for_each(|buffer| _ = self.readers[buffer.index()].remove(&place));
        step.work.writes().iter().for_each(|buffer| _ = self.writers[buffer.index()].remove(&place));
        Some(step)
    }

    fn kernel(&self, place: usize) -> Option<&Kernel> {
        self.steps[place].as_ref()?.work.kernel()
    }

    /// Joins a step with one that writes what it reads, or else reads the same. Gives the joined step's place.
    fn join_with_earlier(&mut self, second: usize) -> Option<usize> {
        let reads: Vec<_> = self.kernel(second)?.loads().map(|from| from.buffer.index()).collect();
        let latest = |users: &[BTreeSet<usize>]| -> BTreeSet<usize> {
            reads.iter().flat_map(|&buffer| users[buffer].range(..second).rev().take(2)).copied().collect()
        };
        let (producers, siblings) = (latest(&self.writers), latest(&self.readers));
        let tries = producers.iter().rev().take(MAX_TRIES).chain(siblings.iter().rev().take(MAX_TRIES));
        let (first, place, kernel) = tries.into_iter().find_map(|&first| {
            let place = if self.can_move(second, first..second) { first } else { second };
            (place == first || self.can_move(first, first..second)).then_some(())?;
            Some((first, place, self.joined(first, second)?))
        })?;

        let (first, second) = (self.take(first)?, self.take(second)?);
        let work = match (first.work, second.work) {
            (Work::Conv(_, operands), _) | (_, Work::Conv(_, operands)) => Work::Conv(kernel, operands),
            _ => Work::Fused(kernel),
        };
        self.put(place, Step { name: first.name, work, values: [first.values, second.values].concat() });
        Some(place)
    }

    /// Whether a kernel can pass all the steps strictly between the ends of `span`.
    fn can_move(&self, place: usize, span: std::ops::Range<usize>) -> bool {
        let unused = |users: &[BTreeSet<usize>], access: &Access| {
            users[access.buffer.index()].range(span.start + 1..span.end).next().is_none()
        };
        self.kernel(place).is_some_and(|kernel| {
            kernel.accesses().all(|access| unused(&self.writers, access))
                && kernel.stores.iter().all(|store| unused(&self.readers, &store.to))
        })
    }

    fn joined(&self, first: usize, second: usize) -> Option<Kernel> {
        let (a, b) = (self.kernel(first)?, self.kernel(second)?);
        let home = |buffer: BufferId| self.buffers[buffer.index()].home;
        let is_derived = |kernel: &Kernel| kernel.stores.iter().any(|store| home(store.to.buffer) == Home::Derived);
        let updates = |kernel: &Kernel, buffer| {
            matches!(home(buffer), Home::Input(_)) && kernel.stores.iter().any(|store| store.to.buffer == buffer)
        };
        let is_dot = |kernel: &Kernel| kernel.body.iter().any(|instr| matches!(instr.code, Code::Dot(..)));
        let has_dot = is_dot(a) || is_dot(b);
        if is_derived(a) != is_derived(b)
            || a.body.len() + b.body.len() > MAX_INSTRUCTIONS
            || a.accesses().any(|access| updates(b, access.buffer))
            || b.stores.iter().any(|store| updates(a, store.to.buffer))
            || (has_dot && a.has_reduction() && b.has_reduction())
        {
            return None;
        }

        let shared =
            |access: &Access| Some((access.index.clone(), b.loads().find(|from| from.buffer == access.buffer)?));
        let produced = a.stores.iter().filter_map(|store| shared(&store.to));
        let read = a.loads().filter(|_| !has_dot).filter_map(shared);
        let width = |(index, from): &(crate::expr::Expr, &Access)| {
            (self.buffers[from.buffer.index()].elements.estimate(), index.size())
        };
        let (ours, theirs) = produced.max_by_key(width).or_else(|| read.max_by_key(width))?;
        let a_leads = a.has_reduction() || !b.has_reduction();
        let common = if a_leads { align(a, b, [&ours, &theirs.index]) } else { align(b, a, [&theirs.index, &ours]) }?;
        let (a_axes, b_axes) = if a_leads { (&common.lead, &common.other) } else { (&common.other, &common.lead) };
        let keeps_axes = |place: usize| match self.steps[place].as_ref().map(|step| &step.work) {
            Some(Work::Conv(kernel, _)) => kernel.extents == common.extents,
            _ => common.extents.len() <= MAX_AXES,
        };
        if !keeps_axes(first) || !keeps_axes(second) {
            return None;
        }

        let mut builder = Builder::new(common.extents.clone(), common.parallel);
        let imported = builder.import(a, a_axes, |_, _, _| None);
        builder.import_stores(&imported, &a.stores);
        let (written, mut at_own_points) = (builder.kernel().stores.clone(), true);
        let imported = builder.import(b, b_axes, |_, _, code| {
            let Code::Load(from, mask) = code else { return None };
            written.iter().find(|store| store.to.buffer == from.buffer)?;
            let same = written.iter().find(|store| store.to == *from && mask.is_none());
            at_own_points &= same.is_some();
            same.map(|store| store.value)
        });
        builder.import_stores(&imported, &b.stores);
        let mut kernel = builder.finish();
        let is_read =
            |buffer: BufferId| self.readers[buffer.index()].iter().any(|reader| ![first, second].contains(reader));
        kernel.stores.retain(|store| {
            !matches!(home(store.to.buffer), Home::Workspace | Home::Derived) || is_read(store.to.buffer)
        });
        let kernel = kernel.pruned();
        (at_own_points && self.suits_engines(&kernel, [a, b])).then_some(kernel)
    }

    fn suits_engines(&self, kernel: &Kernel, parts: [&Kernel; 2]) -> bool {
        let buffers: BTreeSet<_> = kernel.accesses().map(|access| access.buffer).collect();
        let in_place = kernel.loads().any(|from| kernel.stores.iter().any(|store| store.to.buffer == from.buffer));
        let can_split = || kernel.passes().loops.len() <= 1;
        // What a library is told of a product's operands must stay true.
        let operands = |kernel: &Kernel| {
            let product = kernel.contraction()?;
            Some(kernel.needed([product.lhs, product.rhs], |_| false).len())
        };
        buffers.len() <= MAX_BUFFERS
            && !(in_place && kernel.has_reduction())
            && operands(kernel) == parts.into_iter().find_map(operands)
            && (operands(kernel).is_none() || kernel.passes().loops.iter().all(|pass| pass.stores.is_empty()))
            && (kernel.rows().estimate() >= self.traits.busy_rows
                || kernel.row_length().estimate() <= LONG_ROW
                || can_split())
    }
}
