//! Turning work into calls, which name their buffers and symbols by place.

use super::native::Native;
use super::routine::Spec;
use crate::backend::Recipe;
use crate::compile::{Buffer, Home, Strided, Work};
use crate::dtype::DType;
use crate::expr::{Atom, Expr};
use crate::kernel::{BufferId, Kernel, Local, Matrix};
use crate::module::{Arg, Call};

pub(super) fn call(name: &str, args: Vec<Arg>, scalars: Vec<Expr>, spec: &Spec) -> Call {
    Call { name: name.into(), args, scalars, spec: serde_json::to_value(spec).unwrap_or_default(), host: None }
}

pub(super) fn kernel_args(local: &Local) -> Vec<Arg> {
    local.buffers.iter().map(|&(buffer, dtype, writes)| Arg { buffer, dtype, writes }).collect()
}

pub(super) fn interpret(kernel: &Kernel) -> Call {
    let local = kernel.localize();
    call("interpret", kernel_args(&local), local.symbols, &Spec::Native(Box::new(Native::Interpret(local.kernel))))
}

/// Gives each tensor of work that is not a kernel an argument of its own. Returns the arguments and the scalars.
pub(super) fn localize_work(work: &mut Work) -> (Vec<Arg>, Vec<Expr>) {
    let written = work.tensors().1.len();
    let others = match work {
        Work::Attention(attention) => attention.options.causal.iter().cloned().collect(),
        Work::Custom { custom, .. } => custom.scalars.clone(),
        _ => Vec::new(),
    };
    localize(work.tensors_mut(), written, &others)
}

/// The last `written` tensors are written. The scalars are the program's symbols, up to the last that is used.
fn localize(tensors: Vec<&mut Strided>, written: usize, others: &[Expr]) -> (Vec<Arg>, Vec<Expr>) {
    let mut symbols = 0;
    let sizes = tensors.iter().flat_map(|tensor| tensor.shape.iter().chain(&tensor.strides).chain([&tensor.offset]));
    for expr in sizes.chain(others) {
        expr.visit(&mut |atom| symbols = symbols.max(if let Atom::Sym(symbol) = atom { symbol + 1 } else { 0 }));
    }
    let read = tensors.len() - written;
    let arg = |(place, tensor): (usize, &mut Strided)| Arg {
        buffer: std::mem::replace(&mut tensor.buffer, BufferId(place as u32)),
        dtype: tensor.dtype,
        writes: place >= read,
    };
    (tensors.into_iter().enumerate().map(arg).collect(), (0..symbols).map(Expr::sym).collect())
}

/// A `Dot` kernel of f32 or f64 as a library call, with the interpreter before and after it.
pub(super) fn library_gemm(kernel: &Kernel, buffers: &[Buffer]) -> Option<Recipe> {
    let dtype = kernel.instr(kernel.contraction()?.dot).dtype;
    if !matches!(dtype, DType::F32 | DType::F64) {
        return None;
    }
    let mut recipe = Recipe::new(buffers);
    let scratch = &mut |dtype, elements| recipe.local(dtype, elements, Home::Workspace);
    let kernel = kernel.widened();
    let gemm = kernel.isolate_gemm(kernel.contraction()?, dtype, |matrix, _| matrix.dtype == dtype, scratch)?;
    let tensor = |matrix: &Matrix, sizes: [&Expr; 2]| Strided {
        buffer: matrix.buffer,
        dtype,
        offset: matrix.offset.clone(),
        shape: gemm.batch.iter().chain(sizes).cloned().collect(),
        strides: [&matrix.batch_strides[..], &matrix.strides].concat(),
    };
    let (m, n, k) = (&gemm.m, &gemm.n, &gemm.k);
    let mut tensors = [tensor(&gemm.a, [m, k]), tensor(&gemm.b, [k, n]), tensor(&gemm.c, [m, n])];
    let (args, scalars) = localize(tensors.iter_mut().collect(), 1, &[]);
    let product = call("gemm", args, scalars, &Spec::Native(Box::new(Native::Gemm(tensors))));
    recipe.calls.extend(gemm.before.iter().map(interpret).chain([product]).chain(gemm.after.iter().map(interpret)));
    Some(recipe)
}
