//! Masked and grouped-query attention, against the evaluator.

use std::rc::Rc;

use gpu_jit::prelude::*;
use gpu_jit_reference::{Arg, Array, Call, Number, Type, evaluate};
use gpu_jit_tests::{devices, tensor, to_array, to_tensor, translate, uniform, values};

use crate::run;

const BATCH: usize = 2;
const HEADS: usize = 6;

fn random(seed: u64, shape: &[usize], ty: Type) -> Array {
    let data = uniform(seed, shape.iter().product()).into_iter().map(|value| Number::exact(ty.round(2.0 * value)));
    Array { ty, shape: shape.into(), data: data.collect() }
}

/// A mask that hides about a third of the keys, and all those of its first row.
fn mask(shape: &[usize], ty: Type) -> Array {
    let mut mask = random(9, shape, if ty == Type::Bool { Type::F32 } else { ty });
    for (place, number) in mask.data.iter_mut().enumerate() {
        let seen = number.value() > -0.7 && (shape.len() == 1 || place >= shape[shape.len() - 1]);
        *number = match (ty, seen) {
            (Type::Bool, _) => Number::Int(seen.into()),
            (_, true) => *number,
            (_, false) => Number::exact(f64::NEG_INFINITY),
        };
    }
    Array { ty, ..mask }
}

/// `causal` is `is_causal`, or an offset.
fn check(ty: Type, groups: usize, [queries, keys]: [usize; 2], mask: Option<Array>, causal: Arg) {
    let shapes = [[BATCH, HEADS, queries, 16], [BATCH, groups, keys, 16], [BATCH, groups, keys, 24]];
    let masked = if mask.is_some() { Arg::Value(3) } else { Arg::None };
    let inputs: Vec<_> =
        (0..).zip(shapes).map(|(seed, shape)| random(seed, &shape, ty)).chain(mask).map(Rc::new).collect();
    let args = vec![Arg::Value(0), Arg::Value(1), Arg::Value(2), masked, Arg::None, causal];
    let call = Call { op: "scaled_dot_product_attention".into(), args };
    let expected = evaluate(&call, &inputs).unwrap().remove(0);
    assert!(expected.data.iter().all(|number| number.is_sharp()));
    for device in devices() {
        let (g, tensors) =
            (Graph::new(&device), inputs.iter().map(|array| to_tensor(array, &device)).collect::<Vec<_>>());
        let inputs: Vec<_> = tensors.iter().map(|tensor| g.input(tensor)).collect();
        let outputs = translate(&call, &g, &inputs);
        let (plan, _) = g.build((inputs, outputs), &Options::new()).unwrap();
        let got = to_array(&plan.launch(&tensors).unwrap()[0]);
        assert_eq!(expected.mismatch(&got), None, "{call} in {ty:?} with {groups} groups on {device}");
    }
}

#[test]
fn masks_of_each_kind_and_shape() {
    let (queries, keys) = (5, 37);
    check(Type::F32, HEADS, [queries, keys], Some(mask(&[BATCH, HEADS, queries, keys], Type::Bool)), Arg::None);
    check(Type::F32, HEADS, [queries, keys], Some(mask(&[queries, keys], Type::F32)), Arg::None);
    check(Type::F16, HEADS, [queries, keys], Some(mask(&[BATCH, 1, 1, keys], Type::Bool)), Arg::None);
    check(Type::F64, HEADS, [queries, keys], Some(mask(&[keys], Type::F64)), true.into());
}

#[test]
fn grouped_queries() {
    check(Type::F32, 2, [19, 19], None, true.into());
    check(Type::F32, 1, [1, 70], None, Arg::None);
    check(Type::BF16, 3, [4, 21], None, Arg::Int(17));
    check(Type::F32, 3, [7, 9], Some(mask(&[HEADS, 7, 9], Type::F32)), Arg::Int(-2));
}

#[test]
fn each_key_head_serves_adjacent_query_heads() {
    for device in devices() {
        let q = tensor(&[0.0; 4], [4, 1, 1], DType::F32, &device);
        let v = tensor(&[1.0, 3.0, 10.0, 30.0], [2, 2, 1], DType::F32, &device);
        let [y] = run([&q, &v], |_, [q, v]| [q.scaled_dot_product_attention(v, v, Attention::new())]);
        assert_eq!(values(&y), [2.0, 2.0, 20.0, 20.0]);
    }
}
