//! Where a value in memory lies: straight in an output where it can, else in the order that its readers like.

use super::program::Traits;
use crate::expr::Expr;
use crate::graph::{Ir, Op, Output, ValueId};

/// The value that can be computed straight into `output`, and its strides there. It is the output's
/// own value, or one that the output only reorders.
pub(super) fn written_in_place(ir: &Ir, output: &Output) -> Option<(ValueId, Vec<Expr>)> {
    let (mut value, mut strides) = (output.value, output.port.strides.clone());
    loop {
        let (node, shape) = (ir.node(value), &ir.ty(value).shape);
        let contiguous = is_contiguous(shape, &strides);
        strides = match &node.op {
            Op::Reshape if contiguous => Expr::contiguous(&ir.ty(node.operands[0]).shape),
            Op::Permute(order) => {
                let mut inner = strides.clone();
                order.iter().zip(strides).for_each(|(&axis, stride)| inner[axis] = stride);
                inner
            }
            Op::Input(_) | Op::Update { .. } => return None,
            Op::Custom(_) if !contiguous => return None,
            Op::Attention(_) if !strides[3].is(1) => return None,
            op => return (!op.is_view()).then_some((value, strides)),
        };
        value = node.operands[0];
    }
}

pub(super) fn is_contiguous(shape: &[Expr], strides: &[Expr]) -> bool {
    shape.iter().zip(strides).zip(Expr::contiguous(shape)).all(|((size, stride), dense)| size.is(1) || *stride == dense)
}

/// The order of each value's axes in the workspace, outermost first, where that is not row-major.
pub(super) fn axis_orders(ir: &Ir, live: &[bool], traits: Traits) -> Vec<Option<Vec<usize>>> {
    let mut channels_last = vec![false; ir.value_count()];
    let mut orders = vec![None; ir.value_count()];
    let mut readers = vec![0_usize; ir.value_count()];
    let nodes =
        || ir.nodes().iter().zip(live).filter(|(node, live)| **live && node.result_count > 0).map(|(node, _)| node);
    nodes().flat_map(|node| &node.operands).for_each(|operand| readers[operand.index()] += 1);
    for node in nodes() {
        let shape = &ir.ty(node.result).shape;
        let same_channels =
            |operand: &ValueId| channels_last[operand.index()] && ir.ty(*operand).shape[..2] == shape[..2];
        channels_last[node.result.index()] = match &node.op {
            _ if shape.len() < 3 => false,
            Op::Input(input) => {
                shape.len() == 4
                    && ir.signature.inputs[*input as usize].port.strides[1].is(1)
                    && !shape[1].is(1)
                    && !shape[3].is(1)
            }
            Op::Conv(_) => {
                // Where images are copied anyway, they are copied with their channels last.
                channels_last[node.operands[0].index()] |= traits.pads_convolutions;
                channels_last[node.operands[0].index()]
            }
            Op::Permute(order) => {
                let operand = node.operands[0].index();
                if readers[operand] == 1 && order.last() == Some(&(order.len() - 1)) {
                    orders[operand] = Some(order.clone());
                }
                false
            }
            Op::Attention(_) | Op::Matmul | Op::Custom(_) => false,
            _ => node.operands.iter().any(same_channels),
        };
    }
    for node in nodes() {
        let (value, rank) = (node.result.index(), ir.ty(node.result).shape.len());
        match node.op {
            Op::Custom(_) => node.results().for_each(|value| orders[value.index()] = None),
            Op::Attention(_) => {}
            _ if channels_last[value] => orders[value] = Some([0].into_iter().chain(2..rank).chain([1]).collect()),
            _ => {}
        }
    }
    orders
}

/// The strides of a dense tensor whose axes lie in this order.
pub(super) fn dense_strides(shape: &[Expr], order: Option<&[usize]>) -> Vec<Expr> {
    let Some(order) = order else { return Expr::contiguous(shape) };
    let mut strides = vec![Expr::ZERO; shape.len()];
    let ordered: Vec<_> = order.iter().map(|&axis| shape[axis].clone()).collect();
    order.iter().zip(Expr::contiguous(&ordered)).for_each(|(&axis, stride)| strides[axis] = stride);
    strides
}
