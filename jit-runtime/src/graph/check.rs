//! What each operation needs of its operands and results.

use super::limits;
use super::{Attend, Builder, Custom, Fill, Op, Symbol, Type, Window};
use crate::dtype::{DType, Scalar};
use crate::error::{Result, err};
use crate::expr::Expr;

/// `ensure!(condition, "format", ..)` returns an error of kind `Graph` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($format:tt)*) => {
        if !$condition {
            return Err($crate::error::err!(Graph, $($format)*));
        }
    };
}
pub(crate) use ensure;

impl Type {
    pub fn new(dtype: DType, shape: impl Into<Vec<Expr>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn size(&self, axis: usize) -> Result<&Expr> {
        self.shape.get(axis).ok_or_else(|| err!(Graph, "{self} has no axis {axis}"))
    }

    pub fn sizes<const N: usize>(&self) -> Result<&[Expr; N]> {
        self.shape.as_slice().try_into().map_err(|_| err!(Graph, "{self} must have {N} axes"))
    }

    /// This type with another size along `axis`.
    pub fn resized(&self, axis: usize, size: impl Into<Expr>) -> Result<Self> {
        self.size(axis)?;
        let mut resized = self.clone();
        resized.shape[axis] = size.into();
        Ok(resized)
    }

    pub fn cast(&self, dtype: DType) -> Self {
        Self::new(dtype, self.shape.clone())
    }

    fn takes(&self, accepted: bool) -> Result<()> {
        ensure!(accepted, "the operation does not take {}", self.dtype);
        Ok(())
    }
}

impl Window {
    /// The elements of the input that one window spans along `axis`, and those that there are with the padding.
    fn extents(&self, axis: usize, size: &Expr, kernel: &Expr) -> (Expr, Expr) {
        ((kernel - 1) * self.dilation[axis] + 1, size + self.padding[axis][0] + self.padding[axis][1])
    }

    /// The result's size along `axis`.
    pub fn count(&self, axis: usize, size: &Expr, kernel: &Expr) -> Expr {
        let (span, padded) = self.extents(axis, size, kernel);
        (padded - span + self.stride[axis]).div_floor(self.stride[axis])
    }
}

/// The type of a product of `operands`, which is `wanted` if it may be.
fn accumulated(operands: DType, wanted: &Type) -> DType {
    if wanted.dtype == operands.compute() { wanted.dtype } else { operands }
}

fn counts(what: &str, least: usize, numbers: &[usize]) -> Result<()> {
    for &number in numbers {
        ensure!(number >= least, "{what} of {number} is out of range");
        limits::count(what, number as u64)?;
    }
    Ok(())
}

impl Builder {
    pub(super) fn same(&mut self, a: &Type, b: &Type) -> Result<()> {
        if a == b {
            return Ok(());
        }
        ensure!(a.dtype == b.dtype && a.rank() == b.rank(), "expected {a}, found {b}");
        let message = format!("expected {a}, found {b}: the sizes {{left}} and {{right}} differ");
        a.shape.iter().zip(&b.shape).try_for_each(|(a, b)| self.equal(a, b, &message))
    }

    /// Checks `op` against its operands and results, and brings its numbers to their types.
    pub(super) fn check(&mut self, op: &mut Op, operands: &[Type], results: &[Type]) -> Result<()> {
        let expected = match (&mut *op, operands, results) {
            (Op::Custom(custom), _, [_, ..]) => return self.custom(custom, operands, results),
            (Op::TopK { axis, .. }, [x], [values, indices]) => {
                self.at_most(values.size(*axis)?, x.size(*axis)?, "k is {left}, but the axis has {right} elements")?;
                self.same(&values.cast(DType::I64), indices)?;
                x.resized(*axis, values.size(*axis)?)?
            }
            (op, [], [out]) => self.source(op, out)?,
            (op, [x], [out]) if op.is_view() || matches!(op, Op::Pad { .. }) => self.view(op, x, out)?,
            (op, _, [out]) => self.computation(op, operands, out)?,
            _ => return Err(miscounted(op, results.len(), "results")),
        };
        self.same(&expected, &results[0])
    }

    fn input_type(&self, input: u32) -> Result<Type> {
        let found = self.ir.signature.inputs.get(input as usize);
        found.map(|input| input.port.ty()).ok_or_else(|| err!(Graph, "there is no input {input}"))
    }

    fn source(&mut self, op: &mut Op, out: &Type) -> Result<Type> {
        Ok(match op {
            Op::Input(input) => self.input_type(*input)?,
            Op::Const(value) => {
                *value = value.cast(out.dtype.compute());
                out.clone()
            }
            Op::Size(size) => self.expr(size).map(|()| Type::new(DType::I64, []))?,
            Op::Runtime(symbol) => match self.ir.signature.symbols.get(*symbol as usize) {
                Some(Symbol::Scalar { dtype, .. }) => {
                    Type::new(if dtype.is_float() { DType::F64 } else { DType::I64 }, [])
                }
                _ => return Err(err!(Graph, "symbol {symbol} is not a run-time scalar")),
            },
            Op::Iota => Type::new(DType::I64, out.sizes::<1>()?.clone()),
            _ => return Err(miscounted(op, 0, "operands")),
        })
    }

    fn view(&mut self, op: &mut Op, x: &Type, out: &Type) -> Result<Type> {
        match *op {
            Op::Permute(ref order) => {
                let complete = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
                ensure!(complete, "{order:?} is not an order of {} axes", x.rank());
                Ok(Type::new(x.dtype, order.iter().map(|axis| x.shape[*axis].clone()).collect::<Vec<_>>()))
            }
            Op::Expand => {
                let sizes = x.shape.iter().enumerate();
                let sizes =
                    sizes.map(|(axis, size)| if size.is(1) { out.size(axis).cloned() } else { Ok(size.clone()) });
                Ok(Type::new(x.dtype, sizes.collect::<Result<Vec<_>>>()?))
            }
            Op::Slice { axis, ref start, step } => {
                self.expr(start)?;
                counts("a step", 1, &[step.unsigned_abs() as usize])?;
                let last = start + (out.size(axis)? - 1) * step;
                let (low, high) = if step > 0 { (start, &last) } else { (&last, start) };
                self.at_most(&Expr::ZERO, low, "the slice starts at {right}, before the axis does")?;
                self.at_most(
                    &(high + 1),
                    x.size(axis)?,
                    "the slice ends at {left}, but the axis has {right} elements",
                )?;
                x.resized(axis, out.size(axis)?)
            }
            Op::Unfold { axis, step, dilation } => {
                counts("a step or dilation", 1, &[step, dilation])?;
                let (count, width) = (out.size(axis)?, out.size(x.rank())?);
                let end = (count - 1) * step + (width - 1) * dilation + 1;
                self.at_most(&end, x.size(axis)?, "the windows end at {left}, but the axis has {right} elements")?;
                let mut expected = x.resized(axis, count)?;
                expected.shape.push(width.clone());
                Ok(expected)
            }
            Op::Pad { axis, before, ref mut fill } => {
                counts("padding", 0, &[before])?;
                let (size, padded) = (x.size(axis)?, out.size(axis)?);
                self.at_most(&(size + before), padded, "{left} elements do not fit in {right}")?;
                match fill {
                    Fill::Value(value) => *value = value.cast(x.dtype),
                    Fill::Replicate => self.at_most(&Expr::ONE, size, "an empty axis has no edge to repeat")?,
                    Fill::Reflect => {
                        for side in [before.into(), padded - size - before] {
                            self.at_most(
                                &side,
                                &(size - 1),
                                "{left} elements are reflected, but at most {right} can be",
                            )?;
                        }
                    }
                }
                x.resized(axis, padded)
            }
            _ => {
                self.equal(&x.elements(), &out.elements(), "{left} elements cannot take a shape that holds {right}")?;
                Ok(out.cast(x.dtype))
            }
        }
    }

    fn computation(&mut self, op: &mut Op, operands: &[Type], out: &Type) -> Result<Type> {
        Ok(match (&mut *op, operands) {
            (Op::Unary(op), [x]) => x.takes(op.accepts(x.dtype)).map(|()| x.clone())?,
            (Op::Binary(op), [a, b]) => {
                self.same(a, b).and(a.takes(op.accepts(a.dtype)))?;
                a.cast(if op.is_comparison() { DType::Bool } else { a.dtype })
            }
            (Op::Where, [condition, a, b]) => {
                self.same(a, b).and(self.same(&a.cast(DType::Bool), condition)).map(|()| a.clone())?
            }
            (Op::Cast, [x]) => x.cast(out.dtype),
            (Op::Reduce { op, axes }, [x]) => {
                ensure!(axes.is_sorted_by(|a, b| a < b), "the axes {axes:?} must be sorted, with no repeats");
                x.takes(op.combiner().accepts(x.dtype))?;
                axes.iter().try_fold(x.clone(), |ty, axis| ty.resized(*axis, 1))?
            }
            (Op::Cat { axis }, [first, ..]) => {
                let mut total = Expr::ZERO;
                for part in operands {
                    self.same(&first.resized(*axis, part.size(*axis)?)?, part)?;
                    total = total + part.size(*axis)?;
                    limits::bounded(&total)?;
                }
                first.resized(*axis, total)?
            }
            (Op::Gather { axis }, [x, indices]) => self.indexed(x, indices, *axis)?,
            (Op::Scatter { axis, .. }, [base, indices, source]) => {
                let expected = self.indexed(base, indices, *axis)?;
                self.same(&expected, source).map(|()| base.clone())?
            }
            (Op::Cumsum { axis }, [x]) => x.size(*axis).and(x.takes(x.dtype != DType::Bool)).map(|()| x.clone())?,
            (Op::Softmax { axis, .. }, [x]) => x.size(*axis).and(x.takes(x.dtype.is_float())).map(|()| x.clone())?,
            (Op::Norm { axes, .. }, [x, eps]) => {
                ensure!((1..=x.rank()).contains(axes), "{x} has no last {axes} axes");
                x.takes(x.dtype.is_float())?;
                self.same(&Type::new(x.dtype.compute(), []), eps).map(|()| x.clone())?
            }
            (Op::Matmul, [a, b]) => {
                ensure!(a.rank() >= 2 && a.rank() == b.rank(), "{a} and {b} must have one rank, of at least 2");
                a.takes(a.dtype != DType::Bool)?;
                let (rows, columns) = (a.rank() - 2, a.rank() - 1);
                self.equal(&a.shape[columns], &b.shape[rows], "the inner sizes {left} and {right} differ")?;
                let product = a.resized(columns, &b.shape[columns])?;
                self.same(&product.resized(rows, &b.shape[rows])?, b)?;
                product.cast(accumulated(a.dtype, out))
            }
            (Op::Conv(window), [x, w]) => self.conv(window, x, w)?.cast(accumulated(x.dtype, out)),
            (Op::Attention(options), [q, k, v, mask @ ..]) if mask.len() < 2 => {
                self.attention(options, [q, k, v], mask.first())?.cast(accumulated(q.dtype, out))
            }
            (Op::Random { .. }, [seed]) => {
                self.same(&Type::new(DType::I64, []), seed).map(|()| out.cast(DType::F32))?
            }
            (Op::Update { input }, [region, value]) => self.same(region, value).and(self.input_type(*input))?,
            _ => return Err(miscounted(op, operands.len(), "operands")),
        })
    }

    /// The type of the elements of `x` that `indices` name along `axis`.
    fn indexed(&mut self, x: &Type, indices: &Type, axis: usize) -> Result<Type> {
        let picked = x.resized(axis, indices.size(axis)?)?;
        self.same(&picked.cast(DType::I64), indices).map(|()| picked)
    }

    fn conv(&mut self, window: &Window, x: &Type, w: &Type) -> Result<Type> {
        let ([batch, channels, sizes @ ..], [filters, depth, kernel @ ..]) = (x.sizes::<4>()?, w.sizes::<4>()?);
        x.takes(x.dtype.is_float()).and(self.same(&w.cast(x.dtype), w))?;
        counts("a stride", 1, &window.stride).and(counts("a dilation", 1, &window.dilation))?;
        counts("padding", 0, window.padding.as_flattened()).and(counts("a group count", 1, &[window.groups]))?;
        self.equal(channels, &(depth * window.groups), "the input has {left} channels, but the weight takes {right}")?;
        let grouped = filters.div_floor(window.groups) * window.groups;
        self.equal(filters, &grouped, "{left} filters do not divide among the groups")?;
        let mut shape = vec![batch.clone(), filters.clone()];
        for axis in 0..2 {
            let (span, padded) = window.extents(axis, &sizes[axis], &kernel[axis]);
            self.at_most(&Expr::ONE, &kernel[axis], "the kernel is empty")?;
            self.at_most(&span, &padded, "the kernel spans {left} elements, but the padded input has {right}")?;
            shape.push(window.count(axis, &sizes[axis], &kernel[axis]));
        }
        Ok(Type::new(x.dtype, shape))
    }

    fn attention(&mut self, options: &mut Attend, [q, k, v]: [&Type; 3], mask: Option<&Type>) -> Result<Type> {
        let ([_, heads, ..], [_, groups, keys, _], [.., width]) = (q.sizes::<4>()?, k.sizes::<4>()?, v.sizes::<4>()?);
        q.takes(q.dtype.is_float())?;
        self.same(&q.resized(1, groups)?.resized(2, keys)?, k)?;
        self.same(&k.resized(3, width)?, v)?;
        if heads != groups {
            self.at_most(&Expr::ONE, groups, "there are no key heads")?;
            let message = "the query heads do not divide among the key heads: {left} are left over";
            self.equal(&heads.modulo(groups), &Expr::ZERO, message)?;
        }
        if let Some(mask) = mask {
            ensure!(
                mask.dtype == DType::Bool || mask.dtype.is_float(),
                "a mask is bool or a float, not {}",
                mask.dtype
            );
            self.same(&q.resized(3, keys)?.cast(mask.dtype), mask)?;
        }
        options.scale = Scalar::Float(options.scale.as_f64());
        options.causal.iter().try_for_each(|offset| self.expr(offset))?;
        q.resized(3, width)
    }

    fn custom(&mut self, custom: &Custom, operands: &[Type], results: &[Type]) -> Result<()> {
        if custom.decomposed {
            ensure!(operands.len() >= results.len(), "it lacks an operand to stand in for each result");
            results.iter().rev().zip(operands.iter().rev()).try_for_each(|(own, stand_in)| self.same(own, stand_in))?;
        }
        let name = &custom.name;
        let identifier = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(identifier && name.len() <= 128, "{name:?} is not a C identifier of at most 128 letters");
        let threads = custom.block.iter().fold(1_u32, |threads, size| threads.saturating_mul(*size));
        ensure!((1..=1024).contains(&threads), "a block has from 1 to 1024 threads, not {:?}", custom.block);
        custom.grid.iter().chain(&custom.scalars).try_for_each(|expr| self.expr(expr))?;
        for (blocks, most) in custom.grid.iter().zip([i32::MAX, 65535, 65535]) {
            self.at_most(&Expr::ZERO, blocks, "a grid of {right} blocks is negative")?;
            self.at_most(blocks, &most.into(), "a grid of {left} blocks is past CUDA's limit of {right}")?;
        }
        Ok(())
    }
}

fn miscounted(op: &Op, count: usize, what: &str) -> crate::Error {
    err!(Graph, "`{}` cannot have {count} {what}", op.name())
}
