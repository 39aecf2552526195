//! Products, norms and attention.

use super::reduce::{mean, shifted, softmax};
use super::{Args, ensure};
use crate::Number::{self, Int, Unknown};
use crate::array::{broadcast, each_index};
use crate::number::Sum;
use crate::{Arg, Array, Type};

pub(super) fn apply(args: &Args) -> Option<Array> {
    if args.op == "einsum" {
        return einsum(args.arg(0).text(), &(1..args.args.len()).map(|i| args.tensor(i)).collect::<Option<Vec<_>>>()?);
    }
    let x = args.tensor(0)?;
    let wide = x.ty.wide();
    let trailing = || {
        let shape = args.sizes(1).filter(|shape| !shape.is_empty() && x.shape.ends_with(shape))?;
        Some((x.rank() - shape.len()..x.rank()).collect::<Vec<_>>())
    };
    match args.op.as_str() {
        "matmul" => matmul(x, args.tensor(1)?),
        "linear" => {
            let weight = args.tensor(1).filter(|weight| weight.rank() <= 2)?;
            affine(matmul(x, &weight.permuted(&[1, 0][2 - weight.rank()..]))?, None, args.tensor(2))
        }
        "dequantize" => dequantize(x, args.tensor(1)?, args.int(2)?),
        _ if !x.ty.is_float() => None,
        "layer_norm" => affine(norm(x, &trailing()?, true, args.float(4, 1e-5, wide)), args.tensor(2), args.tensor(3)),
        "rms_norm" => affine(norm(x, &trailing()?, false, args.float(3, wide.epsilon(), wide)), args.tensor(2), None),
        "group_norm" => {
            let (channels, groups) = (*x.shape.get(1)?, args.size(1).filter(|&groups| groups > 0)?);
            ensure(channels % groups == 0)?;
            let grouped =
                x.reshaped(&[x.shape[0], groups, channels / groups * x.shape[2..].iter().product::<usize>()])?;
            let normed = norm(&grouped, &[2], true, args.float(4, 1e-5, wide)).reshaped(&x.shape)?;
            affine(normed, by_channel(args, 2, x)?.as_ref(), by_channel(args, 3, x)?.as_ref())
        }
        "batch_norm" => {
            let (mean, variance, eps) = (by_channel(args, 1, x)??, by_channel(args, 2, x)??, args.float(7, 1e-5, wide));
            // It may be computed as `x * scale + shift`, where the two terms can cancel.
            let weight = by_channel(args, 3, x)?;
            let mut normed = Array::zip(x.ty, [x, &mean, &variance], |[value, mean, variance]| {
                let scale = rsqrt(variance.plus(eps, wide), wide);
                value.times(scale, x.ty).minus(mean.times(scale, x.ty), x.ty)
            })?;
            // The weight is then part of both terms, so that an infinite one may give NaN, as in PyTorch.
            if let Some(weight) = &weight {
                let known = |[value, weight]: [Number; 2]| if weight.is_finite() { value } else { Unknown };
                normed = Array::zip(x.ty, [&normed, weight], known)?;
            }
            let result = affine(normed, weight.as_ref(), by_channel(args, 4, x)?.as_ref())?;
            Some(result.map(result.ty, Number::signless))
        }
        "scaled_dot_product_attention" => attention(args),
        _ => None,
    }
}

/// An optional vector, shaped to broadcast along axis 1 of `x`.
pub(super) fn by_channel(args: &Args, place: usize, x: &Array) -> Option<Option<Array>> {
    let Some(vector) = args.tensor(place) else { return Some(None) };
    vector.reshaped(&[vec![*x.shape.get(1)?], vec![1; x.rank() - 2]].concat()).map(Some)
}

/// `x * weight + bias`, for those that are given.
pub(super) fn affine(mut x: Array, weight: Option<&Array>, bias: Option<&Array>) -> Option<Array> {
    let (ty, shape) = (x.ty, x.shape.clone());
    if let Some(weight) = weight {
        x = Array::zip(ty, [&x, weight], |[x, weight]| x.times(weight, ty)).filter(|_| weight.ty == ty)?;
    }
    if let Some(bias) = bias {
        x = Array::zip(ty, [&x, bias], |[x, bias]| x.plus(bias, ty)).filter(|_| bias.ty == ty)?;
    }
    (x.shape == shape).then_some(x)
}

/// Weights from i8, or from blocks of 16 bytes that hold 32 weights plus 8, low halves first.
fn dequantize(packed: &Array, scales: &Array, bits: i64) -> Option<Array> {
    let (&[rows, bytes], &[scaled, groups]) = (&packed.shape[..], &scales.shape[..]) else { return None };
    let (ty, width) = (scales.ty, bytes * 8 / bits as usize);
    ensure(packed.ty == if bits == 8 { Type::I8 } else { Type::U8 } && (bits == 8 || bytes % 16 == 0))?;
    ensure(ty.is_float() && scaled == rows && groups > 0 && width % groups == 0)?;
    Some(Array::from_fn(ty, &[rows, width], |index| {
        let (row, k) = (index[0], index[1]);
        let weight = match packed.at(&[row, if bits == 8 { k } else { k / 32 * 16 + k % 16 }]) {
            Int(byte) if bits == 4 => Int((if k % 32 < 16 { byte % 16 } else { byte / 16 }) - 8),
            whole => whole,
        };
        weight.cast(ty).times(scales.at(&[row, k / (width / groups)]), ty)
    }))
}

fn rsqrt(x: Number, ty: Type) -> Number {
    x.through(ty, |x| 1.0 / x.sqrt())
}

fn norm(x: &Array, axes: &[usize], center: bool, eps: Number) -> Array {
    let wide = x.ty.wide();
    x.transform(axes, x.ty, |row| {
        let row = if center { shifted(row, mean(row, wide), wide) } else { row.to_vec() };
        let squares: Vec<_> = row.iter().map(|x| x.times(*x, wide)).collect();
        let scale = rsqrt(mean(&squares, wide).plus(eps, wide), wide);
        row.iter().map(|number| number.times(scale, x.ty)).collect()
    })
}

/// The sum of products, accumulated in the wide type and stored in `ty`.
pub(super) fn dot(pairs: impl Iterator<Item = (Number, Number)>, ty: Type) -> Number {
    Number::sum(pairs.map(|(a, b)| a.times(b, ty.wide())), ty.wide()).rounded(ty)
}

fn matmul(a: &Array, b: &Array) -> Option<Array> {
    ensure(a.ty == b.ty && a.ty != Type::Bool && a.rank() > 0 && b.rank() > 0)?;
    let left = if a.rank() == 1 { a.reshaped(&[1, a.shape[0]])? } else { a.clone() };
    let right = if b.rank() == 1 { b.reshaped(&[b.shape[0], 1])? } else { b.clone() };
    let ((left_batch, &[m, k]), (right_batch, &[inner, n])) =
        (left.shape.split_last_chunk()?, right.shape.split_last_chunk()?);
    let mut shape = broadcast(left_batch, right_batch).filter(|_| k == inner)?;
    let mut data = Vec::new();
    each_index(&shape, |batch| {
        let corner = [batch, &[0, 0]].concat();
        let (left, right) = (&left.data[left.place(&corner)..], &right.data[right.place(&corner)..]);
        data.extend((0..m * n).map(|at| dot((0..k).map(|i| (left[at / n * k + i], right[i * n + at % n])), a.ty)));
    });
    shape.extend((a.rank() > 1).then_some(m).into_iter().chain((b.rank() > 1).then_some(n)));
    Some(Array { ty: a.ty, shape, data })
}

fn einsum(equation: &str, operands: &[&Array]) -> Option<Array> {
    let equation = equation.replace(' ', "");
    let (inputs, output) = equation.split_once("->").map_or((&equation[..], None), |(inputs, to)| (inputs, Some(to)));
    // The axes under an ellipsis get digits for names, counted from its end.
    let spelled = |term: &str, hidden: usize| term.replace("...", &"9876543210"[10 - hidden..]).into_bytes();
    let hidden = |(term, operand): (&str, &&Array)| operand.rank().checked_sub(term.replace("...", "").len());
    let hidden = inputs.split(',').zip(operands).map(hidden).collect::<Option<Vec<_>>>()?;
    let terms: Vec<_> = inputs.split(',').zip(&hidden).map(|(term, &hidden)| spelled(term, hidden)).collect();
    let (ty, labels) = (operands.first()?.ty, terms.concat());
    ensure(ty != Type::Bool && terms.len() == operands.len())?;
    let mut sizes = [1; 128];
    for (term, operand) in terms.iter().zip(operands) {
        ensure(term.len() == operand.rank() && operand.ty == ty)?;
        for (&label, &size) in term.iter().zip(&operand.shape) {
            sizes[usize::from(label)] = broadcast(&[sizes[usize::from(label)]], &[size])?[0];
        }
    }
    let count = |label: u8| labels.iter().filter(|&&other| other == label).count();
    let once: String = (b'A'..=b'z').filter(|&label| count(label) == 1).map(char::from).collect();
    let kept = spelled(output.unwrap_or(&format!("...{once}")), *hidden.iter().max()?);
    let summed: Vec<_> = (0..128).filter(|&label| count(label) > 0 && !kept.contains(&label)).collect();
    let shape = |labels: &[u8]| labels.iter().map(|&label| sizes[usize::from(label)]).collect::<Vec<_>>();

    // A label of one operand alone is summed as by `sum`. Partial results may be stored, or summed first.
    let lone = |label: &u8| terms.iter().filter(|term| term.contains(label)).count() == 1;
    let ty = if summed.iter().any(lone) { ty.summed() } else { ty };
    // An empty operand may be summed first, and its 0 then meets the others' infinities.
    let is_wild = |operand: &&Array| operand.data.iter().any(|number| !number.is_finite());
    if shape(&summed).contains(&0) && operands.iter().any(is_wild) {
        return Some(Array::from_fn(ty, &shape(&kept), |_| Unknown));
    }
    let mut at = [0; 128];
    Some(Array::from_fn(ty, &shape(&kept), |outer| {
        let mut sum = Sum::new(ty.wide());
        each_index(&shape(&summed), |inner| {
            kept.iter().zip(outer).chain(summed.iter().zip(inner)).for_each(|(&label, &i)| at[usize::from(label)] = i);
            let factors = terms.iter().zip(operands).map(|(term, operand)| {
                operand.at(&term.iter().map(|&label| at[usize::from(label)]).collect::<Vec<_>>())
            });
            let product = factors.reduce(|a, b| a.times(b, ty.wide())).unwrap_or(Unknown);
            sum.add(if product.is_finite() { product.loosened(2.0 * ty.epsilon(), 0.0) } else { Unknown });
        });
        sum.total().signless().rounded(ty)
    }))
}

/// `is_causal` may be a number: how many keys past its own place a query sees.
fn attention(args: &Args) -> Option<Array> {
    let (q, k, v, mask) = (args.tensor(0)?, args.tensor(1)?, args.tensor(2)?, args.tensor(3));
    let (ty, wide) = (q.ty, q.ty.wide());
    // Queries of a lower rank are broadcast over the keys' leading axes.
    let shape = [&k.shape[..k.rank().saturating_sub(q.rank())], &q.shape].concat();
    let q = &Array::from_fn(ty, &shape, |index| q.at(index));
    let ((batch, &[m, d]), (shared, &[n, e])) = (q.shape.split_last_chunk()?, v.shape.split_last_chunk()?);
    ensure(k.ty == ty && v.ty == ty && k.shape == [shared, &[n, d]].concat() && batch.len() == shared.len())?;
    let (heads, groups) = (batch.last().copied().unwrap_or(1), shared.last().copied().unwrap_or(1));
    ensure(groups > 0 && heads % groups == 0 && batch.iter().rev().skip(1).eq(shared.iter().rev().skip(1)))?;
    let scores_shape = [batch, &[m, n]].concat();
    ensure(mask.is_none_or(|mask| broadcast(&mask.shape, &scores_shape).is_some_and(|both| both == scores_shape)))?;
    let scale = args.float(6, 1.0 / (d as f64).sqrt(), wide);
    let reach = if let Arg::Bool(causal) = *args.arg(5) { causal.then_some(0) } else { args.int(5) };

    let (mut data, mut query) = (Vec::new(), 0);
    each_index(&[batch, &[m]].concat(), |index| {
        let (i, group) = (query % m, query / m / (heads / groups));
        let (keys, values) = (&k.data[group * n * d..][..n * d], &v.data[group * n * e..][..n * e]);
        let row = &q.data[query * d..][..d];
        query += 1;
        let hidden = Number::exact(f64::NEG_INFINITY);
        let score = |j: usize| {
            let terms = (0..d).map(|c| (row[c].times(scale, wide).loosened(wide.epsilon(), 0.0), keys[j * d + c]));
            let score = dot(terms, wide);
            match mask.map(|mask| (mask.ty, mask.at(&[index, &[j]].concat()))) {
                _ if reach.is_some_and(|reach| j as i64 > i as i64 + reach) => hidden,
                Some((Type::Bool, seen)) => seen.choose(score, hidden),
                Some((_, bias)) => score.plus(bias, wide),
                None => score,
            }
        };
        let scores: Vec<_> = (0..n).map(score).collect();
        // Engines differ in whether they read what is hidden, which shows only if that is not finite.
        let finite = Int([row, keys, values].iter().all(|all| all.iter().all(|x| x.is_finite())).into());
        let blind = scores.iter().all(|&score| score == hidden);
        let weights = if blind { vec![Number::exact(0.0); n] } else { softmax(&scores, wide) };
        data.extend((0..e).map(|c| {
            let mixed = dot((0..n).map(|j| (weights[j].rounded(ty), values[j * e + c])), ty);
            finite.choose(mixed.signless(), Unknown)
        }));
    });
    Some(Array { ty, shape: [batch, &[m, e]].concat(), data })
}
