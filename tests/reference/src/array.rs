//! A row-major array, and the few ways in which operations walk one.

use crate::{Number, Type};

/// A tensor's type, shape and elements.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Array {
    pub ty: Type,
    pub shape: Vec<usize>,
    pub data: Vec<Number>,
}

/// Calls `visit` with every index of `shape`, in row-major order.
pub(crate) fn each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product::<usize>() {
        visit(&index);
        for (place, &size) in index.iter_mut().zip(shape).rev() {
            *place += 1;
            if *place < size {
                break;
            }
            *place = 0;
        }
    }
}

/// The shape that two broadcast to.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let size = |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |axis| shape[axis]);
    (1..=a.len().max(b.len()))
        .rev()
        .map(|back| match (size(a, back), size(b, back)) {
            (1, size) | (size, 1) => Some(size),
            (left, right) => (left == right).then_some(left),
        })
        .collect()
}

/// `items` with one of them replaced.
pub(crate) fn with<T: Clone>(items: &[T], place: usize, item: T) -> Vec<T> {
    let mut items = items.to_vec();
    items[place] = item;
    items
}

impl Array {
    pub(crate) fn from_fn(ty: Type, shape: &[usize], mut element: impl FnMut(&[usize]) -> Number) -> Self {
        let mut data = Vec::new();
        each_index(shape, |index| data.push(element(index)));
        Self { ty, shape: shape.to_vec(), data }
    }

    pub(crate) fn scalar(ty: Type, number: Number) -> Self {
        Self { ty, shape: Vec::new(), data: vec![number] }
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The place in `data` of an index of this shape, or of one that this shape broadcasts to.
    pub(crate) fn place(&self, index: &[usize]) -> usize {
        let own = &index[index.len() - self.rank()..];
        own.iter().zip(&self.shape).fold(0, |place, (&i, &size)| place * size + if size == 1 { 0 } else { i })
    }

    pub(crate) fn at(&self, index: &[usize]) -> Number {
        self.data[self.place(index)]
    }

    /// Counts a negative axis from the end. A scalar has the axis 0.
    pub(crate) fn axis(&self, axis: i64) -> Option<usize> {
        let rank = self.rank().max(1) as i64;
        (-rank..rank).contains(&axis).then(|| axis.rem_euclid(rank) as usize)
    }

    pub(crate) fn map(&self, ty: Type, f: impl Fn(Number) -> Number) -> Self {
        Self { ty, shape: self.shape.clone(), data: self.data.iter().map(|&number| f(number)).collect() }
    }

    /// Combines broadcast arrays.
    pub(crate) fn zip<const N: usize>(ty: Type, arrays: [&Self; N], f: impl Fn([Number; N]) -> Number) -> Option<Self> {
        let shape = arrays.iter().try_fold(Vec::new(), |shape, array| broadcast(&shape, &array.shape))?;
        Some(Self::from_fn(ty, &shape, |index| f(arrays.map(|array| array.at(index)))))
    }

    pub(crate) fn promoted(&self, ty: Type) -> Self {
        self.map(ty, |number| number.promoted(self.ty, ty))
    }

    /// The elements after a cast that always rounds.
    pub fn cast(&self, ty: Type) -> Self {
        self.map(ty, |number| number.cast(ty))
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let fits = shape.iter().product::<usize>() == self.data.len();
        fits.then(|| Self { ty: self.ty, shape: shape.to_vec(), data: self.data.clone() })
    }

    /// A scalar as a vector; anything else as it is.
    pub(crate) fn at_least_1d(&self) -> Self {
        Self { shape: if self.rank() == 0 { vec![1] } else { self.shape.clone() }, ..self.clone() }
    }

    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let shape: Vec<_> = order.iter().map(|&axis| self.shape[axis]).collect();
        let mut own = vec![0; order.len()];
        Self::from_fn(self.ty, &shape, |index| {
            order.iter().zip(index).for_each(|(&axis, &i)| own[axis] = i);
            self.at(&own)
        })
    }

    /// An array whose element `i` along `axis` is `element(i, line)`, where `line` reads this one along that axis.
    pub(crate) fn along(
        &self,
        axis: usize,
        size: usize,
        element: impl Fn(usize, &dyn Fn(usize) -> Number) -> Number,
    ) -> Self {
        let inner: usize = self.shape[axis + 1..].iter().product();
        let shape = with(&self.shape, axis, size);
        let data = (0..shape.iter().product::<usize>()).map(|place| {
            let first = place / (inner * size) * inner * self.shape[axis] + place % inner;
            element(place / inner % size, &|i| self.data[first + i * inner])
        });
        Self { ty: self.ty, data: data.collect(), shape }
    }

    /// Replaces the elements that differ only in the sorted `axes`, of which `f` gives `sizes` new ones.
    pub(crate) fn rows(&self, axes: &[usize], sizes: &[usize], ty: Type, f: impl Fn(&[Number]) -> Vec<Number>) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|axis| !axes.contains(axis)).collect();
        let mut shape: Vec<_> = order.iter().map(|&axis| self.shape[axis]).collect();
        order.extend(axes);
        let moved = self.permuted(&order);
        let length: usize = moved.shape[shape.len()..].iter().product();
        let data = (0..shape.iter().product()).flat_map(|row| f(&moved.data[row * length..][..length])).collect();
        shape.extend(sizes);
        let mut back: Vec<_> = (0..order.len()).collect();
        back.sort_by_key(|&place| order[place]);
        Self { ty, shape, data }.permuted(&back)
    }

    /// Gives one element for each row over `axes`, which stay with size 1.
    pub(crate) fn reduce(&self, axes: &[usize], ty: Type, f: impl Fn(&[Number]) -> Number) -> Self {
        self.rows(axes, &vec![1; axes.len()], ty, |row| vec![f(row)])
    }

    /// Replaces each row over `axes` by one of the same length.
    pub(crate) fn transform(&self, axes: &[usize], ty: Type, f: impl Fn(&[Number]) -> Vec<Number>) -> Self {
        self.rows(axes, &axes.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>(), ty, f)
    }

    /// Describes the first way in which `got` is not a right result for this one.
    pub fn mismatch(&self, got: &Self) -> Option<String> {
        if (self.ty, &self.shape) != (got.ty, &got.shape) {
            return Some(format!("expected {:?} {:?}, got {:?} {:?}", self.ty, self.shape, got.ty, got.shape));
        }
        let mut wrong = (0..self.data.len()).filter(|&place| !self.data[place].admits(got.data[place]));
        let place = wrong.next()?;
        let (count, total) = (1 + wrong.count(), self.data.len());
        let (expected, got) = (self.data[place], got.data[place]);
        Some(format!("{count} of {total} elements are wrong; at {place} expected {expected:?}, got {got:?}"))
    }
}
