//! The forms in which operations take axes, shapes and other lists of numbers.

use std::ops::RangeFull;

use super::Dim;
use super::state::GraphId;
use crate::error::Result;
use crate::expr::Expr;
use crate::graph::ensure;
use crate::graph::limits;

/// An axis, as an integer. A negative one counts from the end.
pub trait Axis: Copy + Into<Dim> {
    /// Its place among `rank` axes. As in PyTorch, a value with no axes counts as having one.
    #[doc(hidden)]
    fn within(self, rank: usize) -> Result<usize> {
        let (axis, count) = (self.into().number()?, rank.max(1) as i64);
        ensure!((-count..count).contains(&axis), "axis {axis} is out of the range {}..={}", -count, count - 1);
        Ok(axis.rem_euclid(count) as usize)
    }
}

/// A list of sizes or other integers: an array, slice or `Vec`, a tuple that mixes integers and
/// [`Dim`]s, a lone one of either, or `()` for none.
pub trait Dims {
    /// The entries.
    #[track_caller]
    fn into_dims(self) -> Vec<Dim>;
}

macro_rules! lone {
    ($($integer:ty),*) => {$(
        impl Axis for $integer {}
        impl Dims for $integer {
            fn into_dims(self) -> Vec<Dim> {
                vec![self.into()]
            }
        }
    )*};
}
lone!(i32, u32, i64, isize, usize);

impl Dims for Dim {
    fn into_dims(self) -> Vec<Dim> {
        vec![self]
    }
}

macro_rules! lists {
    ($([$($length:ident)?] $list:ty;)*) => {$(
        impl<T: Into<Dim> + Copy $(, const $length: usize)?> Dims for $list {
            fn into_dims(self) -> Vec<Dim> {
                self.iter().map(|entry| (*entry).into()).collect()
            }
        }
    )*};
}
lists!([N] [T; N]; [N] &[T; N]; [] &[T]; [] Vec<T>; [] &Vec<T>;);

macro_rules! tuples {
    ($(($($entry:ident $place:tt),*))*) => {$(
        impl<$($entry: Into<Dim>),*> Dims for ($($entry,)*) {
            fn into_dims(self) -> Vec<Dim> {
                vec![$(self.$place.into()),*]
            }
        }
    )*};
}
tuples! {
    () (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6) (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

pub(super) fn exprs(dims: &[Dim], graph: GraphId) -> Result<Vec<Expr>> {
    dims.iter().map(|dim| dim.expr(graph)).collect()
}

/// The places of distinct axes, in the order given.
pub(super) fn places(axes: &[Dim], rank: usize) -> Result<Vec<usize>> {
    let mut places = Vec::new();
    for axis in axes {
        let place = axis.number()?.within(rank)?;
        ensure!(!places.contains(&place), "axis {place} is named twice");
        places.push(place);
    }
    Ok(places)
}

/// One entry for each of `count` axes, from that many or from one for all.
pub(super) fn each(what: &str, dims: &[Dim], count: usize) -> Result<Vec<Dim>> {
    ensure!(dims.len() == 1 || dims.len() == count, "{what} has {} entries, for {count} axes", dims.len());
    Ok(dims.iter().copied().cycle().take(count).collect())
}

/// A number for height and one for width, from a list for 1 or 2 spatial `axes`. Where there is none it is
/// `least`, and none may be below that.
pub(super) fn counts(what: &str, dims: &[Dim], axes: usize, least: usize) -> Result<[usize; 2]> {
    let mut counts = [least; 2];
    if !dims.is_empty() {
        for (count, dim) in counts[2 - axes..].iter_mut().zip(each(what, dims, axes)?) {
            ensure!(dim.number()? >= least as i64, "a {what} of {dim} is out of range");
            limits::count(&format!("a {what}"), dim.number()? as u64)?;
            *count = dim.count()?;
        }
    }
    Ok(counts)
}

/// The axes that a reduction runs over: a list such as `[0, -1]`, one axis, or `..` for all. They
/// are dropped from the result, unless wrapped in [`keepdim`].
#[derive(Clone, Debug)]
pub struct Axes {
    /// Absent for all.
    pub(super) list: Option<Vec<Dim>>,
    pub(super) keep: bool,
}

/// Keeps the reduced axes, with size 1: `x - x.mean(keepdim([-1]))`.
pub fn keepdim(axes: impl Into<Axes>) -> Axes {
    Axes { keep: true, ..axes.into() }
}

impl<T: Dims> From<T> for Axes {
    fn from(axes: T) -> Self {
        Self { list: Some(axes.into_dims()), keep: false }
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { list: None, keep: false }
    }
}

impl Axes {
    pub(super) fn is_empty(&self) -> bool {
        self.list.as_ref().is_some_and(Vec::is_empty)
    }

    /// The sorted places. As in PyTorch, an empty list means all.
    pub(super) fn places(&self, rank: usize) -> Result<Vec<usize>> {
        let named = places(self.list.as_deref().unwrap_or_default(), rank)?;
        Ok((0..rank).filter(|axis| named.is_empty() || named.contains(axis)).collect())
    }
}
