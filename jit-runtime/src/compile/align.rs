//! Finds axes over which two kernels can run as one.

use crate::expr::Expr;
use crate::kernel::Kernel;

/// Common axes, and each kernel's own axes in terms of them.
pub(super) struct Alignment {
    pub extents: Vec<Expr>,
    pub parallel: usize,
    pub lead: Vec<Expr>,
    pub other: Vec<Expr>,
}

/// A kernel's axis, or what is left of it after inner parts have been matched.
#[derive(Clone)]
struct Part {
    axis: usize,
    /// What a step of this part adds to the axis.
    scale: Expr,
    extent: Expr,
    /// What it adds to the index of the shared buffer.
    stride: Expr,
}

fn parts(kernel: &Kernel, shared: &Expr) -> Vec<Part> {
    let part = |(axis, extent): (usize, &Expr)| Part {
        axis,
        scale: Expr::ONE,
        extent: extent.clone(),
        stride: shared.stride(axis).unwrap_or_default(),
    };
    kernel.extents.iter().enumerate().map(part).collect()
}

/// Takes the inner `extent` of a part, and leaves the rest of it in the list.
fn take(parts: &mut Vec<Part>, place: usize, extent: &Expr) -> Option<Part> {
    let whole = parts[place].clone();
    if whole.extent == *extent {
        return Some(parts.remove(place));
    }
    let rest = whole.extent.exact_div(extent)?;
    parts[place] =
        Part { axis: whole.axis, scale: &whole.scale * extent, extent: rest, stride: &whole.stride * extent };
    Some(Part { extent: extent.clone(), ..whole })
}

/// Matches the axes along which both kernels walk a shared buffer alike, at the indices `shared`, and
/// then the others in order. `lead` has a reduction if either does. The result covers each kernel's
/// points exactly once, or `other` once a row; whether the two may share a point is the caller's to check.
pub(super) fn align(lead: &Kernel, other: &Kernel, shared: [&Expr; 2]) -> Option<Alignment> {
    let (units, mut ours): (Vec<_>, Vec<_>) = parts(lead, shared[0]).into_iter().partition(|part| part.extent.is(1));
    let mut theirs = parts(other, shared[1]);
    theirs.retain(|part| !part.extent.is(1));

    let is_reduced = |part: &Part| part.axis >= lead.parallel;
    let mut common: Vec<(Part, Option<Part>)> = Vec::new();
    while !theirs.is_empty() {
        let alike = |(place, part): (usize, &Part)| {
            Some((place, theirs.iter().position(|their| !part.stride.is(0) && their.stride == part.stride)?))
        };
        let (a, b) = match ours.iter().enumerate().find_map(alike) {
            Some(pair) => pair,
            None => (ours.len().checked_sub(1)?, theirs.len() - 1),
        };
        let smaller = if ours[a].extent.exact_div(&theirs[b].extent).is_some() { &theirs[b] } else { &ours[a] };
        let extent = smaller.extent.clone();
        let (our, their) = (take(&mut ours, a, &extent)?, take(&mut theirs, b, &extent)?);
        if other.has_reduction() && is_reduced(&our) != (their.axis >= other.parallel) {
            return None;
        }
        common.push((our, Some(their)));
    }
    let once_a_row =
        !other.has_reduction() && ours.iter().all(is_reduced) && !common.iter().any(|(our, _)| is_reduced(our));
    if !ours.is_empty() && !once_a_row {
        return None;
    }
    common.extend(ours.into_iter().chain(units).map(|part| (part, None)));
    common.reverse(); // Inner parts were taken first.
    common.sort_by_key(|(our, _)| our.axis);

    let mut alignment = Alignment {
        extents: common.iter().map(|(our, _)| our.extent.clone()).collect(),
        parallel: common.iter().filter(|(our, _)| !is_reduced(our)).count(),
        lead: vec![Expr::ZERO; lead.extents.len()],
        other: vec![Expr::ZERO; other.extents.len()],
    };
    for (axis, (our, their)) in common.iter().enumerate() {
        for (axes, part) in [(&mut alignment.lead, Some(our)), (&mut alignment.other, their.as_ref())] {
            part.into_iter().for_each(|part| axes[part.axis] = &axes[part.axis] + Expr::axis(axis) * &part.scale);
        }
    }
    Some(alignment)
}
