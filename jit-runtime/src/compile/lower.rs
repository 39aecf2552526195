//! Gives each value that is in memory a buffer, and the step that computes it.

use super::fuse::{self, MAX_FUSED_PIECES};
use super::inline::{Inliner, replaced};
use super::place;
use super::program::{Attention, Buffer, Convolution, Home, Lines, Program, Step, Strided, Traits, Work};
use super::simplify::{Simplified, live_nodes};
use crate::expr::{Domain, Expr};
use crate::graph::{Ir, Node, Op, Port, Reduction, Role, Type, ValueId, Window};
use crate::kernel::{Access, BufferId, Code, Kernel};

struct Lowering<'a> {
    ir: &'a Ir,
    origins: &'a [ValueId],
    /// Where each value that is already in memory lies.
    places: Vec<Option<Strided>>,
    program: Program,
}

pub(super) fn lower(graph: &Simplified, traits: Traits, fusion: bool) -> Program {
    let (ir, live) = (&graph.ir, live_nodes(&graph.ir));
    let mut lowering =
        Lowering { ir, origins: &graph.origins, places: vec![None; ir.value_count()], program: Program::default() };
    let inputs = (0..).zip(&ir.signature.inputs);
    let inputs: Vec<_> =
        inputs.map(|(i, input)| lowering.port(&input.port, Home::Input(i), input.role == Role::Constant)).collect();

    // An output is its value's own memory where it can be, and else a copy.
    let (mut claimed, mut copies) = (vec![None; ir.value_count()], vec![Vec::new(); ir.value_count()]);
    let mut results = Vec::new();
    for (index, output) in (0..).zip(&ir.signature.outputs) {
        let whole = lowering.port(&output.port, Home::Output(index), false);
        match place::written_in_place(ir, output).filter(|(value, _)| claimed[value.index()].is_none()) {
            Some((value, strides)) => {
                claimed[value.index()] = Some(Strided { shape: ir.ty(value).shape.clone(), strides, ..whole });
                results.push(value);
            }
            None => {
                copies[output.value.index()].push(whole);
                results.push(output.value);
            }
        }
    }
    let stored = fuse::in_memory(ir, &live, &results, fusion);
    let orders = place::axis_orders(ir, &live, traits);

    for (_, node) in ir.nodes().iter().enumerate().filter(|&(position, _)| live[position] && stored[position]) {
        let first_step = lowering.program.steps.len();
        let mut place = |value: ValueId| match node.op {
            Op::Input(input) | Op::Update { input } => inputs[input as usize].clone(),
            ref op => {
                // A view that is an output is computed straight into it.
                let own = claimed[value.index()].take().or_else(|| copies[value.index()].pop_if(|_| op.is_view()));
                own.unwrap_or_else(|| lowering.temporary(ir.ty(value), orders[value.index()].as_deref()))
            }
        };
        let places: Vec<_> = node.results().map(&mut place).collect();
        lowering.node(node, &places);
        lowering.keep_if_constant(first_step);
        for (value, place) in node.results().zip(places) {
            lowering.places[value.index()] = Some(place);
            copies[value.index()].iter().for_each(|to| lowering.copy(value, to));
        }
    }
    lowering.program
}

impl Lowering<'_> {
    fn buffer(&mut self, buffer: Buffer, shape: &[Expr], strides: Vec<Expr>) -> Strided {
        let (id, dtype) = (BufferId(self.program.buffers.len() as u32), buffer.dtype);
        self.program.buffers.push(buffer);
        Strided { buffer: id, dtype, offset: Expr::ZERO, shape: shape.to_vec(), strides }
    }

    fn port(&mut self, port: &Port, home: Home, constant: bool) -> Strided {
        let constant = constant && port.span().as_const().is_some();
        self.buffer(
            Buffer { dtype: port.dtype, elements: port.span(), home, constant },
            &port.shape,
            port.strides.clone(),
        )
    }

    fn temporary(&mut self, ty: &Type, order: Option<&[usize]>) -> Strided {
        let buffer = Buffer { dtype: ty.dtype, elements: ty.elements(), home: Home::Workspace, constant: false };
        self.buffer(buffer, &ty.shape, place::dense_strides(&ty.shape, order))
    }

    /// If the steps from `first` on compute from constants alone, their results are kept between calls.
    fn keep_if_constant(&mut self, first: usize) {
        let Program { buffers, steps } = &mut self.program;
        let is_fixed = |tensor: &Strided| {
            tensor.shape.iter().chain(&tensor.strides).chain([&tensor.offset]).all(|each| each.as_const().is_some())
        };
        let is_constant = |Step { work, .. }: &Step| {
            let (reads, (sources, results)) = (work.reads(), work.tensors());
            !reads.is_empty()
                && reads.iter().all(|from| buffers[from.index()].constant)
                && work.writes().iter().all(|to| buffers[to.index()].home == Home::Workspace)
                && match work {
                    Work::Lines(_) => sources.into_iter().chain(results).all(is_fixed),
                    _ => work.kernel().is_some_and(|kernel| kernel.localize().symbols.is_empty()),
                }
        };
        if steps[first..].iter().all(is_constant) {
            for written in steps[first..].iter().flat_map(|step| step.work.writes()) {
                (buffers[written.index()].home, buffers[written.index()].constant) = (Home::Derived, true);
            }
        }
    }

    fn inliner(&self, extents: Vec<Expr>, parallel: usize) -> Inliner<'_> {
        Inliner::new(self.ir, &self.places, extents, parallel)
    }

    /// Adds a step that computes these nodes.
    fn step(&mut self, work: Work, nodes: impl IntoIterator<Item = usize>) {
        if work.kernel().is_some_and(|kernel| kernel.rows().is(0)) {
            return;
        }
        let work = if let Work::Fused(kernel) = work { Work::Fused(kernel.refined()) } else { work };
        let values = nodes.into_iter().map(|position| self.origins[position]).collect();
        self.program.steps.push(Step { name: String::new(), work, values });
    }

    /// A kernel that writes each value, all of one shape, to its place.
    fn pointwise(&self, pieces: &[(ValueId, Strided)]) -> (Kernel, Vec<usize>) {
        let shape = &pieces[0].1.shape;
        let mut inliner = self.inliner(shape.clone(), shape.len());
        let index = inliner.builder.axes();
        for (value, to) in pieces.iter().filter(|_| !Expr::product(shape).is(0)) {
            let val = inliner.value(*value, &index, None);
            inliner.builder.store(to.access(inliner.builder.domain(), &index), val);
        }
        (inliner.builder.finish(), inliner.nodes)
    }

    fn copy(&mut self, value: ValueId, to: &Strided) {
        let (kernel, nodes) = self.pointwise(&[(value, to.clone())]);
        self.step(Work::Fused(kernel), nodes);
    }

    /// The value as a tensor that `usable` accepts: where it lies if it can be, else a contiguous copy.
    fn tensor(&mut self, value: ValueId, usable: impl Fn(&Strided) -> bool) -> Strided {
        let ty = self.ir.ty(value);
        let inliner = self.inliner(ty.shape.clone(), ty.shape.len());
        let axes = inliner.builder.axes();
        let lying = inliner.locate(value, axes.clone()).and_then(|Access { buffer, dtype, index }| {
            let forward = |axis| index.stride(axis).filter(|stride| Domain::NONE.non_negative(stride));
            let strides = (0..axes.len()).map(forward).collect::<Option<Vec<_>>>()?;
            Some(Strided {
                buffer,
                dtype,
                offset: &index - Expr::dot(&axes, &strides),
                shape: ty.shape.clone(),
                strides,
            })
        });
        lying.filter(usable).unwrap_or_else(|| {
            let (copy, first_step) = (self.temporary(ty, None), self.program.steps.len());
            self.copy(value, &copy);
            self.keep_if_constant(first_step);
            copy
        })
    }

    fn node(&mut self, node: &Node, results: &[Strided]) {
        if results.iter().all(|result| Expr::product(&result.shape).is(0)) {
            return;
        }
        let (operands, out, position) = (&node.operands, &results[0], self.ir.position(node.result));
        let mut operand = |place: usize| self.tensor(operands[place], |_| true);
        let lines = |lines| Work::Lines(Box::new(lines));
        let work = match node.op {
            Op::Input(_) => return,
            Op::Update { .. } => return self.update(operands[0], operands[1], position),
            Op::Reduce { op, ref axes } => return self.reduce(op, axes, operands[0], out, position),
            Op::Matmul => return self.matmul(operands[0], operands[1], out, position),
            Op::Cat { axis } => return self.cat(node, axis, out),
            Op::Conv(ref window) => {
                let (x, w) = (operand(0), operand(1));
                let kernel = self.convolution(&x, &w, window, out);
                // Where every window lies in the padding, the image is not read, and no library may be given it.
                if [&x, &w].iter().all(|tensor| kernel.loads().any(|from| from.buffer == tensor.buffer)) {
                    Work::Conv(kernel, Box::new(Convolution { x, w, window: window.clone(), result: out.dtype }))
                } else {
                    Work::Fused(kernel)
                }
            }
            Op::Attention(ref options) => {
                let (q, k, v, mask) = (operand(0), operand(1), operand(2), (operands.len() > 3).then(|| operand(3)));
                Work::Attention(Box::new(Attention { q, k, v, mask, out: out.clone(), options: options.clone() }))
            }
            Op::Cumsum { axis } => lines(Lines::Cumsum { x: along(&operand(0), axis), out: along(out, axis) }),
            Op::TopK { axis, largest } => {
                let (x, values, indices) = (along(&operand(0), axis), along(out, axis), along(&results[1], axis));
                lines(Lines::TopK { x, values, indices, largest })
            }
            Op::Scatter { axis, add } => {
                let (indices, source) = (along(&operand(1), axis), along(&operand(2), axis));
                self.copy(operands[0], out);
                lines(Lines::Scatter { indices, source, out: along(out, axis), add })
            }
            Op::Custom(ref custom) => {
                let whole =
                    |tensor: &Strided| tensor.offset.is(0) && place::is_contiguous(&tensor.shape, &tensor.strides);
                let operands = operands.iter().map(|&operand| self.tensor(operand, whole)).collect();
                Work::Custom { custom: custom.clone(), operands, results: results.to_vec() }
            }
            _ => return self.copy(node.result, out),
        };
        self.step(work, [position]);
    }

    fn reduce(&mut self, op: Reduction, axes: &[usize], x: ValueId, out: &Strided, position: usize) {
        let shape = &self.ir.ty(x).shape;
        let order: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
        let mut inliner =
            self.inliner(order.iter().map(|&axis| shape[axis].clone()).collect(), shape.len() - axes.len());
        let mut index = vec![Expr::ZERO; shape.len()];
        order.iter().zip(inliner.builder.axes()).for_each(|(&axis, at)| index[axis] = at);
        let element = inliner.value(x, &index, None);
        let total = inliner.builder.push(Code::Reduce(op, element), out.dtype);
        axes.iter().for_each(|&axis| index[axis] = Expr::ZERO);
        inliner.builder.store(out.access(inliner.builder.domain(), &index), total);
        let Inliner { builder, nodes, .. } = inliner;
        self.step(Work::Fused(builder.finish()), nodes.into_iter().chain([position]));
    }

    fn matmul(&mut self, a: ValueId, b: ValueId, out: &Strided, position: usize) {
        let (rank, ty) = (out.shape.len(), self.ir.ty(a));
        let mut inliner = self.inliner([&out.shape[..], &ty.shape[rank - 1..]].concat(), rank);
        let axes = inliner.builder.axes();
        let (index, k) = (&axes[..rank], &axes[rank]);
        let lhs = inliner.value(a, &replaced(index, rank - 1, k.clone()), None);
        let rhs = inliner.value(b, &replaced(index, rank - 2, k.clone()), None);
        let product = inliner.builder.push(Code::Dot(lhs, rhs, ty.dtype), out.dtype);
        inliner.builder.store(out.access(inliner.builder.domain(), index), product);
        let Inliner { builder, nodes, .. } = inliner;
        self.step(Work::Fused(builder.finish()), nodes.into_iter().chain([position]));
    }

    fn convolution(&self, x: &Strided, w: &Strided, window: &Window, out: &Strided) -> Kernel {
        let (filters, channels) = (w.shape[0].div_floor(window.groups), &w.shape[1]);
        let extents = [
            &out.shape[0],
            &window.groups.into(),
            &filters,
            &out.shape[2],
            &out.shape[3],
            &w.shape[2],
            &w.shape[3],
            channels,
        ];
        let mut inliner = self.inliner(extents.map(Expr::clone).into(), 5);
        let axes = inliner.builder.axes();
        let [n, group, filter, oh, ow, r, s, c] = std::array::from_fn(|axis| axes[axis].clone());
        let mut mask = None;
        let [h, v] = [(0, &oh, &r), (1, &ow, &s)].map(|(side, place, tap)| {
            let at = place * window.stride[side] + tap * window.dilation[side] - window.padding[side][0];
            if window.padding[side] != [0, 0] {
                let inside = inliner.inside(&at, &x.shape[2 + side]);
                mask = inliner.builder.both(mask, Some(inside));
            }
            at
        });
        let (mut builder, filter) = (inliner.builder, &group * filters + filter);
        let pixel = builder.load(x.access(Domain::NONE, &[n.clone(), group * channels + &c, h, v]), mask);
        let weight = builder.load(w.access(Domain::NONE, &[filter.clone(), c, r, s]), None);
        let product = builder.push(Code::Dot(pixel, weight, x.dtype), out.dtype);
        builder.store(out.access(Domain::NONE, &[n, filter, oh, ow]), product);
        builder.finish()
    }

    /// Pieces of one shape share a kernel with a store each, and many pieces have a kernel each. Others are selected by index.
    fn cat(&mut self, node: &Node, axis: usize, out: &Strided) {
        let mut offset = out.offset.clone();
        let piece = |&value: &ValueId| {
            let to = Strided { offset: offset.clone(), shape: self.ir.ty(value).shape.clone(), ..out.clone() };
            offset = &offset + &to.shape[axis] * &out.strides[axis];
            (value, to)
        };
        let pieces: Vec<_> = node.operands.iter().map(piece).collect();
        let alike = pieces.iter().all(|(_, to)| to.shape == pieces[0].1.shape);
        if !alike && pieces.len() <= MAX_FUSED_PIECES {
            return self.copy(node.result, out);
        }
        for group in pieces.chunks(if alike { MAX_FUSED_PIECES } else { 1 }) {
            let (kernel, nodes) = self.pointwise(group);
            self.step(Work::Fused(kernel), nodes.into_iter().chain([self.ir.position(node.result)]));
        }
    }

    fn update(&mut self, region: ValueId, value: ValueId, position: usize) {
        let ty = self.ir.ty(region);
        // The region's own views are followed even where one of them is in memory too, as a copy.
        let mut copies = Vec::new();
        for view in std::iter::successors(Some(region), |&view| {
            self.ir.node(view).op.is_view().then(|| self.ir.node(view).operands[0])
        }) {
            copies.extend(self.ir.node(view).op.is_view().then(|| (view, self.places[view.index()].take())));
        }
        let inliner = self.inliner(ty.shape.clone(), ty.shape.len());
        let (index, target) = (inliner.builder.axes(), inliner.locate(region, inliner.builder.axes()));
        copies.into_iter().for_each(|(view, place)| self.places[view.index()] = place);
        let Some(target) = target.filter(|_| !ty.elements().is(0)) else { return };

        let mut inliner = self.inliner(ty.shape.clone(), ty.shape.len());
        let new = inliner.value(value, &index, None);
        inliner.builder.store(target.clone(), new);
        let (mut kernel, nodes) = (inliner.builder.finish(), inliner.nodes);
        if kernel.loads().any(|from| from.buffer == target.buffer && *from != target) {
            // One point reads what another writes, so all is computed before any is written.
            let staged = self.temporary(ty, None);
            self.copy(value, &staged);
            let mut builder = self.inliner(ty.shape.clone(), ty.shape.len()).builder;
            let new = builder.load(staged.access(builder.domain(), &index), None);
            builder.store(target, new);
            kernel = builder.finish();
        }
        self.step(Work::Fused(kernel), nodes.into_iter().chain([position]));
    }
}

/// The tensor with `axis` last.
fn along(tensor: &Strided, axis: usize) -> Strided {
    let mut tensor = tensor.clone();
    tensor.shape[axis..].rotate_left(1);
    tensor.strides[axis..].rotate_left(1);
    tensor
}
