//! A kernel's values for the few points that one thread holds at once.
//!
//! Those points form a small box of rows, steps and lanes. A value is an array over the sides along
//! which it varies, so what is constant along one is computed once. Every loop over them unrolls.

use super::function::{Function, put};
use super::lanes::Laned;
use super::ops::{self, held, literal, stored};
use crate::dtype::DType;
use crate::expr::{Atom, Expr};
use crate::graph::Unary;
use crate::kernel::{Code, Kernel, Store, Val};

/// A set of the sides of a thread's box. Their loop variables are `r`, `u` and `l`.
pub(in crate::cuda) type Dims = u8;
pub(in crate::cuda) const ROW: Dims = 1;
pub(in crate::cuda) const STEP: Dims = 2;
pub(in crate::cuda) const LANE: Dims = 4;

/// A clone stands for an inner block of the source: what it defines is forgotten with it.
#[derive(Clone)]
pub(in crate::cuda) struct Scope<'a> {
    pub laned: &'a Laned,
    /// The numbers of rows, steps and lanes.
    counts: [i64; 3],
    axes: Vec<Dims>,
    /// The sides of each value that is defined.
    values: Vec<Option<Dims>>,
    rough: Vec<bool>,
}

impl<'a> Scope<'a> {
    pub fn new(f: &mut Function, laned: &'a Laned, rows: i64, steps: i64) -> Self {
        let kernel = &laned.kernel;
        laned.needs.iter().for_each(|need| f.need(need.clone()));
        let mut axes = vec![0; kernel.extents.len()];
        axes[laned.lane_axis()] = LANE;
        let (counts, values) = ([rows, steps, laned.lanes], vec![None; kernel.body.len()]);
        Self { laned, counts, axes, values, rough: ops::rough_values(kernel) }
    }

    fn kernel(&self) -> &'a Kernel {
        &self.laned.kernel
    }

    /// The variable and the length of each of these sides that is longer than 1.
    fn sides(&self, dims: Dims) -> impl Iterator<Item = (char, i64)> {
        let sides = "rul".chars().zip(self.counts).enumerate();
        sides.filter(move |&(side, (_, count))| dims >> side & 1 == 1 && count > 1).map(|(_, side)| side)
    }

    /// The current point's element of an array.
    pub fn at(&self, name: &str, dims: Dims) -> String {
        self.sides(dims).fold(name.into(), |text, (variable, _)| format!("{text}[{variable}]"))
    }

    /// The declarator of an array.
    pub fn array(&self, name: &str, dims: Dims) -> String {
        self.sides(dims).fold(name.into(), |text, (_, count)| format!("{text}[{count}]"))
    }

    /// Repeats statements over these sides. The variable of a side of length 1 is 0 throughout a function.
    pub fn each(&self, f: &mut Function, dims: Dims, statements: &str) {
        let heads: String =
            self.sides(dims).map(|(v, count)| format!("UNROLL for (int {v} = 0; {v} < {count}; {v}++) ")).collect();
        match statements.trim_end().lines().count() {
            0 => {}
            1 if !statements.starts_with("const ") => put!(f, "{heads}{statements}"),
            _ => put!(f, "{heads}{{\n{}\n}}", statements.trim_end()),
        }
    }

    /// Defines `axes` from `flat`, a place in their row-major order that varies along `dims`. Where
    /// that may pass the end, `inside` names a new array that says where it did not; such a point
    /// repeats the last one, so that its loads need no guard. Gives the condition.
    pub fn locate(&mut self, f: &mut Function, axes: &[usize], dims: Dims, flat: &str, inside: Option<&str>) -> String {
        let kernel = self.kernel();
        let mut statements = format!("U rest = {flat};\n");
        let total = f.size(&kernel.size_of(axes));
        let inside = inside.map(|name| {
            put!(f, "bool {};", self.array(name, dims));
            let inside = self.at(name, dims);
            statements += &format!("{inside} = rest < (U){total};\nif (!{inside}) rest = {total} - 1;\n");
            inside
        });
        for (place, &axis) in axes.iter().enumerate().rev() {
            self.axes[axis] = if kernel.extents[axis].is(1) { 0 } else { dims };
            put!(f, "I {};", self.array(&format!("axis{axis}"), self.axes[axis]));
            let (name, extent) = (self.at(&format!("axis{axis}"), self.axes[axis]), f.size(&kernel.extents[axis]));
            statements += &match place {
                0 => format!("{name} = rest;\n"),
                _ => format!("{name} = plain_mod<U>(rest, {extent}), rest = plain_div<U>(rest, {extent});\n"),
            };
        }
        if !axes.is_empty() || inside.is_some() {
            self.each(f, dims, &statements);
        }
        inside.unwrap_or_else(|| "true".into())
    }

    /// Declares a value that the schedule computes, and gives its name at the current point.
    pub fn declare(&mut self, f: &mut Function, val: Val, dims: Dims) -> String {
        self.values[val.index()] = Some(dims);
        put!(f, "{} {};", held(self.kernel().instr(val).dtype), self.array(&format!("v{}", val.0), dims));
        self.name(val)
    }

    /// A defined value at the current point.
    pub fn name(&self, val: Val) -> String {
        match *self.kernel().instr(val) {
            crate::kernel::Instr { code: Code::Const(value), dtype } => literal(value, dtype),
            _ => self.at(&format!("v{}", val.0), self.dims(val)),
        }
    }

    pub fn is_rough(&self, val: Val) -> bool {
        self.rough[val.index()]
    }

    fn dims(&self, val: Val) -> Dims {
        self.values[val.index()].unwrap_or(0)
    }

    fn dims_of(&self, expr: &Expr) -> Dims {
        let mut dims = 0;
        expr.visit(&mut |atom| match *atom {
            Atom::Axis(axis) => dims |= self.axes[axis as usize],
            Atom::Val(val) => dims |= self.dims(Val(val)),
            _ => {}
        });
        dims
    }

    fn index(&self, f: &mut Function, expr: &Expr) -> String {
        f.index(expr, self.kernel().domain(), &|atom| match *atom {
            Atom::Val(val) => self.name(Val(val)),
            Atom::Axis(axis) if axis as usize == self.laned.lane_axis() => "(I)l".into(),
            Atom::Axis(axis) => self.at(&format!("axis{axis}"), self.axes[axis as usize]),
            _ => unreachable!("only axes and values are left to name"),
        })
    }

    /// Defines `roots` and what they use. All loads are issued before any other work.
    pub fn compute(&mut self, f: &mut Function, roots: impl IntoIterator<Item = Val>) {
        let kernel = self.kernel();
        let ready = |val: Val| self.values[val.index()].is_some() || matches!(kernel.instr(val).code, Code::Const(_));
        let needed = kernel.needed(roots, ready);
        let loads = needed.iter().filter(|&&val| matches!(kernel.instr(val).code, Code::Load(..)));
        let early = kernel.needed(loads.flat_map(|&val| kernel.instr(val).code.operands()), ready);
        // An operand's sides are among its user's, so this order of loops keeps operands first.
        let mut loops: [[String; 8]; 2] = Default::default();
        for val in needed {
            let code = &kernel.instr(val).code;
            let own = code.expr().map_or(0, |expr| self.dims_of(expr));
            let dims = code.operands().iter().fold(own, |dims, &operand| dims | self.dims(operand));
            let mut late = early.binary_search(&val).is_err();
            let value = match (code, self.laned.vector_load(val)) {
                (Code::Load(from, mask), Some(vector)) => {
                    vector.needs.into_iter().for_each(|need| f.need(need));
                    let (name, ty) = (format!("x{}", val.0), format!("Pack<{}, {}>", stored(from.dtype), vector.width));
                    put!(f, "{ty} {};", self.array(&name, dims & !LANE));
                    let pack = self.at(&name, dims & !LANE);
                    let fetch =
                        format!("fetch<{}>(b{} + {})", vector.width, from.buffer.0, self.index(f, &vector.start));
                    loops[0][usize::from(dims & !LANE)] += &match mask {
                        Some(mask) => format!("{pack} = {} ? {fetch} : {ty}();\n", self.name(*mask)),
                        None => format!("{pack} = {fetch};\n"),
                    };
                    format!("element({pack}, {})", self.index(f, &vector.place))
                }
                _ => {
                    late &= !matches!(code, Code::Load(..));
                    self.expression(f, val)
                }
            };
            loops[usize::from(late)][usize::from(dims)] += &format!("{} = {value};\n", self.declare(f, val, dims));
        }
        for phase in &loops {
            (0..).zip(phase).for_each(|(dims, statements)| self.each(f, dims, statements));
        }
    }

    fn expression(&self, f: &mut Function, val: Val) -> String {
        let kernel = self.kernel();
        let dtype = kernel.instr(val).dtype;
        match &kernel.instr(val).code {
            Code::Const(value) => literal(*value, dtype),
            Code::Index(expr) => self.index(f, expr),
            Code::Test(expr) => format!("{} >= 0", self.index(f, expr)),
            Code::Runtime(symbol) if dtype == DType::F64 => format!("__longlong_as_double(p{symbol})"),
            Code::Runtime(symbol) => format!("p{symbol}"),
            Code::Load(from, mask) => {
                let load = format!("load(b{} + {})", from.buffer.0, self.index(f, &from.index));
                mask.map_or_else(|| load.clone(), |mask| format!("{} ? {load} : 0", self.name(mask)))
            }
            &Code::Unary(Unary::Exp, x) if self.is_rough(val) && ops::is_below_peak(kernel, x) => {
                format!("rough_weight({})", self.name(x))
            }
            &Code::Unary(op, x) => ops::unary(op, dtype, &self.name(x), self.is_rough(val)),
            &Code::Binary(op, a, b) => ops::binary(op, kernel.instr(a).dtype, &self.name(a), &self.name(b)),
            &Code::Select(test, a, b) => format!("{} ? {} : {}", self.name(test), self.name(a), self.name(b)),
            &Code::Cast(to, x) => ops::cast(kernel.instr(x).dtype, to, &self.name(x)),
            Code::Reduce(..) | Code::Dot(..) => unreachable!("the schedule defines a reduction before its uses"),
        }
    }

    /// Computes and makes the stores, at the points of `dims` where `guard` holds. It is the same for all lanes.
    pub fn store<'s>(
        &mut self,
        f: &mut Function,
        stores: impl Iterator<Item = &'s Store> + Clone,
        dims: Dims,
        guard: &str,
    ) {
        let indices = stores.clone().flat_map(|store| Code::Index(store.to.index.clone()).operands());
        self.compute(f, stores.clone().map(|store| store.value).chain(indices));
        let mut statements = format!("if ({guard}) {{\n");
        for Store { to, value } in stores {
            let (buffer, name, lanes) = (to.buffer.0, self.name(*value), self.laned.lanes);
            let each_lane = format!("UNROLL for (int l = 0; l < {lanes}; l++) ");
            statements += &match self.laned.vector(to).filter(|vector| vector.width == lanes) {
                Some(vector) => {
                    vector.needs.into_iter().for_each(|need| f.need(need));
                    let (place, start) = (self.index(f, &vector.place), self.index(f, &vector.start));
                    let fill = format!("{} y[{lanes}];\n{each_lane}y[{place}] = {name};", held(to.dtype));
                    format!("{{\n{fill}\nstore_all(b{buffer} + {start}, y);\n}}\n")
                }
                None => {
                    let each_lane = if lanes > 1 && self.dims_of(&to.index) & LANE != 0 { &each_lane } else { "" };
                    format!("{each_lane}store(b{buffer} + {}, {name});\n", self.index(f, &to.index))
                }
            };
        }
        self.each(f, dims & !LANE, &(statements + "}"));
    }
}
