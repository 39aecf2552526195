//! Operations that move elements and compute nothing.

use super::{Args, ensure};
use crate::array::{broadcast, with};
use crate::{Arg, Array, Number, Type};

pub(super) fn apply(args: &Args) -> Option<Array> {
    view(args).or_else(|| copy(args)).or_else(|| join(args)).or_else(|| create(args))
}

fn narrow(x: &Array, axis: usize, start: usize, length: usize) -> Option<Array> {
    (start + length <= *x.shape.get(axis)?).then(|| x.along(axis, length, |i, line| line(start + i)))
}

fn select(x: &Array, axis: usize, index: usize) -> Option<Array> {
    narrow(x, axis, index, 1)?.reshaped(&[&x.shape[..axis], &x.shape[axis + 1..]].concat())
}

fn unsqueeze(x: &Array, axis: i64) -> Option<(Array, usize)> {
    let rank = x.rank() as i64 + 1;
    let axis = (-rank..rank).contains(&axis).then(|| axis.rem_euclid(rank) as usize)?;
    Some((x.reshaped(&[&x.shape[..axis], &[1], &x.shape[axis..]].concat())?, axis))
}

/// `sizes`, in which -1 stands for what is left of `total`.
fn inferred(sizes: &[i64], total: usize) -> Option<Vec<usize>> {
    let known: i64 = sizes.iter().filter(|&&size| size != -1).product();
    let size = |&size: &i64| if size == -1 { (total as i64).checked_div(known) } else { Some(size) };
    sizes.iter().map(|each| size(each)?.try_into().ok()).collect()
}

fn view(args: &Args) -> Option<Array> {
    let x = args.tensor(0)?;
    let axis = |place: usize| x.axis(args.int(place)?);
    let from_end = |place: usize, axis: usize| {
        let (index, size) = (args.int(place)?, *x.shape.get(axis)? as i64);
        usize::try_from(if index < 0 { index + size } else { index }).ok()
    };
    let mut order: Vec<_> = (0..x.rank()).collect();
    match args.op.as_str() {
        "t" | "transpose" if x.rank() == 0 => Some(x.clone()),
        "t" if x.rank() <= 2 => Some(x.permuted(&[1, 0][2 - x.rank()..])),
        "transpose" => {
            order.swap(axis(1)?, axis(2)?);
            Some(x.permuted(&order))
        }
        "movedim" if x.rank() > 0 => {
            let moved = order.remove(axis(1)?);
            order.insert(axis(2)?, moved);
            Some(x.permuted(&order))
        }
        "permute" => {
            let given = args.ints(1)?.into_iter().map(|axis| x.axis(axis)).collect::<Option<Vec<_>>>()?;
            (given.len() == x.rank() && order.iter().all(|axis| given.contains(axis))).then(|| x.permuted(&given))
        }
        "reshape" => x.reshaped(&inferred(&args.ints(1)?, x.data.len())?),
        "flatten" => {
            let x = x.at_least_1d();
            let (first, last) = (x.axis(args.int(1).unwrap_or(0))?, x.axis(args.int(2).unwrap_or(-1))?);
            ensure(first <= last)?;
            x.reshaped(&[&x.shape[..first], &[x.shape[first..=last].iter().product()], &x.shape[last + 1..]].concat())
        }
        "unflatten" if x.rank() > 0 => {
            let (axis, sizes) = (axis(1)?, inferred(&args.ints(2)?, x.shape[axis(1)?])?);
            ensure(sizes.iter().product::<usize>() == x.shape[axis])?;
            x.reshaped(&[&x.shape[..axis], &sizes, &x.shape[axis + 1..]].concat())
        }
        "squeeze" => {
            let axes = args.ints(1)?.into_iter().map(|axis| x.axis(axis)).collect::<Option<Vec<_>>>()?;
            order.retain(|axis| x.shape[*axis] != 1 || *args.arg(1) != Arg::None && !axes.contains(axis));
            x.reshaped(&order.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>())
        }
        "unsqueeze" => Some(unsqueeze(x, args.int(1)?)?.0),
        "expand" => {
            let sizes = args.ints(1)?;
            let new = sizes.len().checked_sub(x.rank())?;
            let size = |(axis, &size): (usize, &i64)| match size {
                -1 => Some(x.shape[axis.checked_sub(new)?]),
                _ => size.try_into().ok(),
            };
            let shape = sizes.iter().enumerate().map(size).collect::<Option<Vec<_>>>()?;
            (broadcast(&x.shape, &shape)? == shape).then(|| Array::from_fn(x.ty, &shape, |index| x.at(index)))
        }
        "narrow" => narrow(x, axis(1)?, from_end(2, axis(1)?)?, args.size(3)?),
        "select" => select(x, axis(1)?, from_end(2, axis(1)?)?),
        "slice" if x.rank() > 0 => {
            let (axis, step) = (axis(1)?, args.size(4).filter(|&step| step > 0)?);
            let [start, end] = [2, 3].map(|place| from_end(place, axis).unwrap_or(0).min(x.shape[axis]));
            Some(x.along(axis, end.saturating_sub(start).div_ceil(step), |i, line| line(start + i * step)))
        }
        "unfold" if x.rank() > 0 => {
            let (axis, width, step) = (axis(1)?, args.size(2)?, args.size(3).filter(|&step| step > 0)?);
            let shape = [with(&x.shape, axis, x.shape[axis].checked_sub(width)? / step + 1), vec![width]].concat();
            Some(Array::from_fn(x.ty, &shape, |index| {
                x.at(&with(&index[..x.rank()], axis, index[axis] * step + index[x.rank()]))
            }))
        }
        _ => None,
    }
}

pub(super) fn split(args: &Args) -> Option<Vec<Array>> {
    let x = args.tensor(0)?;
    let axis = x.axis(args.int(if args.op == "unbind" { 1 } else { 2 }).unwrap_or(0))?;
    let size = *x.shape.get(axis).filter(|&&size| size > 0)?;
    let lengths = match args.arg(1) {
        _ if args.op == "unbind" => return (0..size).map(|index| select(x, axis, index)).collect(),
        Arg::List(_) => args.sizes(1).filter(|lengths| lengths.iter().sum::<usize>() == size)?,
        _ => {
            let given = args.size(1).filter(|&given| given > 0)?;
            let each = if args.op == "chunk" { size.div_ceil(given) } else { given };
            (0..size).step_by(each).map(|start| each.min(size - start)).collect()
        }
    };
    (0..lengths.len()).map(|part| narrow(x, axis, lengths[..part].iter().sum(), lengths[part])).collect()
}

fn copy(args: &Args) -> Option<Array> {
    let x = args.tensor(0)?;
    match args.op.as_str() {
        "flip" => args.ints(1)?.into_iter().try_fold(x.clone(), |x, axis| {
            let axis = x.axis(axis)?;
            let Some(&size) = x.shape.get(axis) else { return Some(x) };
            Some(x.along(axis, size, |i, line| line(size - 1 - i)))
        }),
        "repeat" => {
            let counts = args.sizes(1)?;
            let x = x.reshaped(&[&vec![1; counts.len().checked_sub(x.rank())?], &x.shape[..]].concat())?;
            Some(
                counts.iter().enumerate().fold(x, |x, (axis, count)| {
                    x.along(axis, x.shape[axis] * count, |i, line| line(i % x.shape[axis]))
                }),
            )
        }
        "roll" | "repeat_interleave" if x.rank() > 0 => {
            let (count, axis) = (args.int(1)?, x.axis(args.int(2)?)?);
            let size = x.shape[axis];
            Some(match args.op.as_str() {
                "roll" => x.along(axis, size, |i, line| line((i as i64 - count).rem_euclid(size as i64) as usize)),
                _ => x.along(axis, size * args.size(1)?, |i, line| line(i / count as usize)),
            })
        }
        "tril" | "triu" if x.rank() >= 2 => Some(Array::from_fn(x.ty, &x.shape, |index| {
            let above = index[x.rank() - 1] as i64 - index[x.rank() - 2] as i64 - args.int(1).unwrap_or(0);
            if above == 0 || (above > 0) == (args.op == "triu") { x.at(index) } else { Number::of(x.ty, 0) }
        })),
        "pad" => {
            let fill = args.operand(3).map_or(Number::of(x.ty, 0), |fill| fill.promoted(x.ty).data[0]);
            let widths = args.ints(1).filter(|widths| widths.len() % 2 == 0)?;
            widths.chunks(2).enumerate().try_fold(x.clone(), |x, (back, widths)| {
                pad(&x, x.rank().checked_sub(back + 1)?, widths[0], widths[1], args.arg(2).text(), fill)
            })
        }
        _ => None,
    }
}

fn pad(x: &Array, axis: usize, before: i64, after: i64, mode: &str, fill: Number) -> Option<Array> {
    let size = x.shape[axis] as i64;
    let edged = matches!(mode, "reflect" | "replicate");
    ensure(if edged { size > 0 && size + before + after > 0 } else { size + before.min(0) + after.min(0) >= 0 })?;
    if mode == "circular" && before.min(after) < 0 {
        return pad(
            &pad(x, axis, before.min(0), after.min(0), "", fill)?,
            axis,
            before.max(0),
            after.max(0),
            mode,
            fill,
        );
    }
    ensure(mode != "circular" || before.max(after) <= size)?;
    ensure(mode != "reflect" || before.max(after) < size)?;
    Some(x.along(axis, (size + before + after) as usize, |i, line| match (mode, i as i64 - before) {
        (_, i) if (0..size).contains(&i) => line(i as usize),
        ("reflect", i) => line((if i < 0 { -i } else { 2 * (size - 1) - i }) as usize),
        ("replicate", i) => line(i.clamp(0, size - 1) as usize),
        ("circular", i) => line(i.rem_euclid(size) as usize),
        _ => fill,
    }))
}

fn join(args: &Args) -> Option<Array> {
    let mut axis = args.int(1).unwrap_or(0);
    let parts = args.tensors(0)?;
    let ty = parts.iter().map(|part| part.ty).reduce(Type::promote)?;
    let mut parts: Vec<_> = match args.op.as_str() {
        "cat" => parts.iter().map(|part| part.promoted(ty)).collect(),
        "stack" => {
            ensure(parts.iter().all(|part| part.shape == parts[0].shape))?;
            axis = unsqueeze(parts[0], axis)?.1 as i64;
            parts.iter().map(|part| Some(unsqueeze(&part.promoted(ty), axis)?.0)).collect::<Option<_>>()?
        }
        _ => return None,
    };
    // An empty vector joins anything.
    if parts.iter().any(|part| part.shape != [0]) {
        parts.retain(|part| part.shape != [0]);
    }
    let (first, axis) = (&parts[0].shape, parts[0].axis(axis)?);
    let size = *first.get(axis)?;
    ensure(parts.iter().all(|part| part.rank() == first.len() && with(&part.shape, axis, size) == *first))?;
    let sources: Vec<_> = parts.iter().flat_map(|part| (0..part.shape[axis]).map(move |i| (part, i))).collect();
    Some(Array::from_fn(ty, &with(first, axis, sources.len()), |index| {
        let (part, i) = sources[index[axis]];
        part.at(&with(index, axis, i))
    }))
}

/// Where PyTorch takes a type by name, it is the last argument. Of `rand` only the range is known.
fn create(args: &Args) -> Option<Array> {
    match (args.op.as_str(), args.args.last()?) {
        ("arange", _) => {
            let (start, end) = if args.args.len() == 1 { (0, args.int(0)?) } else { (args.int(0)?, args.int(1)?) };
            let step = Some(args.int(2).unwrap_or(1)).filter(|&step| step != 0)?;
            let data: Vec<_> =
                (0..).map(|i| start + i * step).take_while(|x| (end - x) * step > 0).map(Number::Int).collect();
            ((end - start) * step >= 0).then(|| Array { ty: Type::I64, shape: vec![data.len()], data })
        }
        ("linspace", _) => {
            let (start, end, count) = (args.arg(0).float()?, args.arg(1).float()?, args.size(2)?);
            let point = |i: usize| start + (end - start) * i as f64 / (count.max(2) - 1) as f64;
            let error = Type::F32.slack() * start.abs().max(end.abs());
            Some(Array::from_fn(Type::F32, &[count], |index| Number::Float(point(index[0]), error)))
        }
        ("eye", &Arg::Type(ty)) => {
            Some(Array::from_fn(ty, &[args.size(0)?; 2], |index| Number::of(ty, (index[0] == index[1]).into())))
        }
        ("rand", _) => Some(Array::from_fn(Type::F32, &args.sizes(0)?, |_| Number::Float(0.5, 0.5))),
        ("full", &Arg::Type(ty)) => {
            let fill = args.operand(1)?.promoted(ty).data[0];
            Some(Array::from_fn(ty, &args.sizes(0)?, |_| fill))
        }
        _ => None,
    }
}
