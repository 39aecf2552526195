//! Convolution and attention on cuDNN, whose own heuristic modes rank its engines.

use super::Request;
use super::epilogue::{Epilogue, walk};
use super::schedule::{Schedule, generate};
use crate::backend::{Candidate, Recipe};
use crate::compile::{Attention, Convolution, Home, Strided};
use crate::cuda::api::cudnn::Cudnn;
use crate::cuda::emit::CallBuilder;
use crate::cuda::spec::{Action, Conv, CudnnCall, Problem};
use crate::dtype::DType;
use crate::expr::Expr;
use crate::graph::Unary;
use crate::kernel::{Access, Kernel, Store};
use crate::options::Heur;

/// The workspace of a plan that is made only when it is loaded or launched. A plan that needs more is passed over.
const BLIND_WORKSPACE_BYTES: usize = 32 << 20;

/// A convolution kernel's parallel axes, grouped as batch, channel, height and width.
const NCHW: [&[usize]; 4] = [&[0], &[1, 2], &[3], &[4]];

/// The mode's candidates. Those after the first refusal would be refused alike.
fn offers(request: Request, what: &str, write: impl Fn(usize, &mut Recipe) -> Result<(), String>) -> Vec<Candidate> {
    let mut offers = Vec::new();
    for rank in 0..if request.mode == Heur::B { 4 } else { 1 } {
        let offer = request.offer("cudnn", format!("{what}, plan {rank} of mode {}", request.mode), |recipe| {
            let found = if request.target.context.is_some() { Cudnn::get().map(drop) } else { Cudnn::allowed() };
            found.map_err(|error| error.to_string())?;
            write(rank, recipe)
        });
        let refused = offer.recipe.is_err();
        offers.push(offer);
        if refused {
            break;
        }
    }
    offers
}

/// Starts the call with cuDNN. Making a plan can take a second, so it is made now only if it is
/// about to be used: to be timed, or as the first that any mode offers.
fn add(
    request: Request,
    call: &mut CallBuilder,
    problem: Problem,
    rank: usize,
    recipe: &mut Recipe,
) -> Result<(), String> {
    let Request { mode, options, target, .. } = request;
    let mut bytes = BLIND_WORKSPACE_BYTES;
    if let Some(context) = target.context.filter(|_| problem.is_static()) {
        let plan = |mode, rank| context.cudnn_plan(&problem, &[], mode, rank);
        let mut earlier = options.heur.iter().take_while(|&&earlier| earlier != mode);
        if options.autotune || !earlier.any(|&earlier| plan(earlier, 0).is_ok()) {
            let plan = plan(mode, if options.autotune { rank } else { 0 }).map_err(|error| error.to_string())?;
            if options.autotune || rank == 0 {
                bytes = plan.workspace_bytes;
            }
        }
    }
    let workspace = call.workspace(recipe, bytes);
    call.library(Action::Cudnn(Box::new(CudnnCall { problem, mode, rank, workspace })));
    Ok(())
}

/// With size 1 along the axes where it repeats.
fn squeezed(mut tensor: Strided, axes: usize) -> Strided {
    let repeats = tensor.shape.iter_mut().zip(&tensor.strides).take(axes).filter(|(_, stride)| stride.is(0));
    repeats.for_each(|(size, _)| *size = Expr::ONE);
    tensor
}

/// First with the epilogue inside cuDNN's graph, where it is one that cuDNN knows, then with it as a kernel.
pub(super) fn convolution(request: Request, kernel: &Kernel, conv: &Convolution) -> Vec<Candidate> {
    // With one input channel and a window of one, it is only a product.
    let Some(dot) = kernel.contraction().map(|contraction| contraction.dot) else { return Vec::new() };
    let (dtype, shape) = (conv.x.dtype, NCHW.map(|axes| kernel.size_of(axes)));
    let tensor = |access: &Access| {
        let (strides, offset) = walk(kernel, &access.index, &NCHW)?;
        Some(Strided { buffer: access.buffer, dtype: access.dtype, offset, shape: shape.to_vec(), strides })
    };
    let write = |kernel: &Kernel, out: &Strided, addends: &[Strided], relu, rank, recipe: &mut Recipe| {
        if dtype == DType::F64 {
            return Err("it is not given f64".into());
        }
        let (mut call, understudy) = CallBuilder::of_kernel(request.name, request.buffers, &kernel.tidied());
        let (x, w, out) = (call.tensor(&conv.x, false), call.tensor(&conv.w, false), call.tensor(out, true));
        let addends = addends.iter().map(|addend| call.tensor(addend, false)).collect();
        let conv = Conv { x, w, out, window: conv.window.clone(), addends, relu, tf32: request.options.tf32 };
        add(request, &mut call, Problem::Conv(Box::new(conv)), rank, recipe)?;
        Schedule::single(request.target, &understudy).add_to(&mut call, &understudy);
        call.finish(recipe)
    };

    let whole = Epilogue::of(kernel, dot).and_then(|Epilogue { to, addends, activation }| {
        let addends: Vec<_> =
            addends.into_iter().map(|from| Some(squeezed(tensor(from)?, 4))).collect::<Option<_>>()?;
        let known = activation.is_none_or(|op| op == Unary::Relu) && addends.len() <= 2;
        Some((tensor(to)?, addends, activation.is_some())).filter(|_| known)
    });
    let mut candidates = Vec::new();
    if let Some((out, addends, relu)) = &whole {
        let bare = addends.is_empty() && !relu;
        let what = if bare { "convolution" } else { "fused convolution" };
        candidates = offers(request, what, |rank, recipe| write(kernel, out, addends, *relu, rank, recipe));
        if bare || (candidates[0].recipe.is_ok() && request.mode == Heur::A) {
            return candidates;
        }
    }
    candidates.extend(offers(request, "convolution, then a kernel", |rank, recipe| {
        let channels_last = conv.x.strides[1].is(1) && !conv.x.shape[1].is(1);
        let index = kernel.flat_index(if channels_last { &[0, 3, 4, 1, 2] } else { &[0, 1, 2, 3, 4] });
        let to = Access { buffer: recipe.local(DType::F32, kernel.rows(), Home::Workspace), dtype: DType::F32, index };
        let out = tensor(&to).ok_or("its result has no strides")?;
        let alone = Kernel { stores: vec![Store { to: to.clone(), value: dot }], ..kernel.clone() }.pruned();
        write(&alone, &out, &[], false, rank, recipe)?;
        generate(request, &kernel.reading(dot, &to), recipe)
    }));
    candidates
}

/// What is known of cuDNN's fused attention before it is asked.
fn objection(request: Request, work: &Attention) -> Option<&'static str> {
    let Attention { q, k, v, mask, out, options } = work;
    let head = |tensor: &Strided| {
        tensor.strides[3].is(1) && tensor.shape[3].as_const().is_some_and(|size| size % 8 == 0 && size <= 256)
    };
    let objections = [
        (request.target.arch < 80, "its attention needs sm_80"),
        (!q.dtype.is_half() || out.dtype != q.dtype, "its attention takes and gives f16 or bf16"),
        (![q, k, v].into_iter().all(head), "its heads are dense, of a fixed size up to 256 that 8 divides"),
        (q.shape[2].is(1), "one query is quicker with its keys split among blocks"),
        (k.shape[2].as_const().is_none(), "it would build a plan for each length, which takes about a second"),
        (options.causal.as_ref().is_some_and(|offset| !offset.is(0)), "its causal mask starts at the first key"),
        (mask.as_ref().is_some_and(|mask| mask.dtype != q.dtype), "its mask is one to add, of the queries' type"),
    ];
    objections.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

pub(super) fn attention(request: Request, work: &Attention) -> Vec<Candidate> {
    offers(request, "attention", |rank, recipe| {
        if let Some(reason) = objection(request, work) {
            return Err(reason.into());
        }
        let mut call = request.call();
        let work = super::attention::localize(&mut call, work);
        let problem = Attention { mask: work.mask.clone().map(|mask| squeezed(mask, 2)), ..work.clone() };
        add(request, &mut call, Problem::Attention(Box::new(problem)), rank, recipe)?;
        super::attention::add_understudy(request, &mut call, &work);
        call.finish(recipe)
    })
}
