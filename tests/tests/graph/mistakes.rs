//! A mistake in a body is an error that says where it is and what it is.

use std::cell::Cell;

use gpu_jit::prelude::*;
use gpu_jit::{Error, ErrorKind, Result};

use crate::{assert_says, graph, zeros};

#[track_caller]
fn assert_blames(error: &Error, line: u32) {
    let location = error.location().unwrap_or_else(|| panic!("no line is blamed: {error}"));
    assert_eq!((location.file(), location.line(), error.kind()), (file!(), line, ErrorKind::Graph), "{error}");
    assert_says(error, &[&format!("{}:{line}: ", file!())]);
}

/// Each row is an expression of the inputs, and what its error must say. Later operations must not hide it.
macro_rules! mistakes {
    (|$g:ident, $a:ident, $b:ident, $ints:ident, $image:ident| $($body:expr => $says:expr,)*) => {$({
        let $g = graph();
        let inputs = [(&[2, 3][..], DType::F32), (&[4, 5], DType::F32), (&[2, 3], DType::I32), (&[1, 3, 4, 4], DType::F32)];
        let inputs = inputs.map(|(shape, dtype)| $g.input(&zeros(shape, dtype)));
        #[allow(unused_variables)]
        let [$a, $b, $ints, $image] = inputs;
        let wrong: Value = $body;
        let error = $g.build((inputs, (wrong.relu() + $a).sum([5])), &Options::new()).unwrap_err();
        assert_says(&error, &$says);
        let line = error.location().expect("a line is blamed").line();
        let blamed = include_str!("mistakes.rs").lines().nth(line as usize - 1).unwrap();
        assert!(blamed.trim().starts_with(stringify!($body)), "{error}");
        assert_blames(&error, line);
    })*};
}

#[test]
fn an_error_has_the_line_the_operation_and_the_shapes() {
    mistakes! { |g, a, b, ints, image|
        a + b => ["add of f32[2, 3] and f32[4, 5]", "do not broadcast"],
        a.lt(b) => ["lt of f32[2, 3] and f32[4, 5]"],
        a.matmul(b) => ["matmul of f32[2, 3] and f32[4, 5]", "inner sizes 3 and 4"],
        a.matmul(ints.t()) => ["matmul of f32[2, 3] and i32[3, 2]", "to_dtype"],
        a.linear(b, None) => ["linear of f32[2, 3] and f32[4, 5]"],
        a & ints => ["bitand of f32[2, 3] and i32[2, 3]", "does not take f32"],
        a.where_(a, 0) => ["where of f32[2, 3]", "must be bool"],
        ints.softmax(-1) => ["softmax of i32[2, 3]", "does not take i32"],
        a.sum([2]) => ["sum of f32[2, 3]", "axis 2 is out of the range -2..=1"],
        a.mean([0, -2]) => ["mean of f32[2, 3]", "named twice"],
        a.reshape([4, 2]) => ["reshape of f32[2, 3]", "6 elements", "8"],
        a.reshape([-1, -1]) => ["only one size may be -1"],
        a.permute([0]) => ["permute of f32[2, 3]"],
        a.narrow(1, 2, 2) => ["narrow of f32[2, 3]", "ends at 4"],
        a.select(0, -3) => ["select of f32[2, 3]"],
        a.expand([2, 6]) => ["expand of f32[2, 3]", "3 and 6"],
        a.unfold(1, 2, 0) => ["unfold of f32[2, 3]"],
        a.chunk(0, 0)[0] => ["chunk of f32[2, 3]"],
        a.topk(4, 1, true).0 => ["topk of f32[2, 3]", "k is 4"],
        a.pad([3, 0], Pad::Reflect) => ["pad of f32[2, 3]", "at most 2"],
        a.gather(0, a) => ["gather of f32[2, 3] and f32[2, 3]", "must be integers"],
        a.embedding(ints) => ["ids.embedding(table)"],
        a.rms_norm(b, 1e-5) => ["rms_norm of f32[2, 3] and f32[4, 5]"],
        image.group_norm(2, None, None, 1e-5) => ["3 channels do not divide"],
        image.group_norm(0, None, None, 1e-5) => ["group_norm of f32[1, 3, 4, 4]"],
        image.conv2d(b, Conv::new()) => ["conv2d of f32[1, 3, 4, 4] and f32[4, 5]", "4 axes"],
        image.conv2d(image, Conv::new().stride(0)) => ["stride of 0"],
        image.max_pool2d(5, Pool::new()) => ["smaller than the kernel"],
        a.scaled_dot_product_attention(b, b, Attention::new()) => ["head size of 3, but k has 5"],
        Value::cat([a, b], 0) => ["cat of f32[2, 3] and f32[4, 5]", "3 and 5"],
        Value::einsum("ij,jk", [a, b]) => ["einsum of f32[2, 3] and f32[4, 5]"],
        g.zeros([2, -3], DType::F32) => ["-3 is negative"],
        g.rand([2], 0.5) => ["seed must be an integer"],
        g.number(a) => ["not a tensor"],
    }
}

#[test]
fn the_wrapper_returns_the_error_and_keeps_none() {
    const LINE: u32 = line!() + 3;
    #[gpu_jit(run)]
    fn product(g: &Graph, a: &Tensor, b: &Tensor) -> Value {
        g.input(a).matmul(g.input(b))
    }
    let (a, b) = (zeros(&[2, 3], DType::F32), zeros(&[4, 5], DType::F32));
    for _ in 0..2 {
        let error = product(&a, &b).unwrap_err();
        assert_blames(&error, LINE);
        assert_says(&error, &["matmul of f32[2, 3] and f32[4, 5]"]);
    }
    assert_eq!(product(&a, &a.t()).unwrap().shape(), [2, 2]);
}

#[test]
fn a_body_keeps_its_own_error_type() {
    #[derive(Debug)]
    enum Own {
        Odd,
        Graph(Error),
    }
    impl From<Error> for Own {
        fn from(error: Error) -> Self {
            Self::Graph(error)
        }
    }
    #[gpu_jit(run)]
    fn pairs(g: &Graph, x: &Tensor) -> Result<Value, Own> {
        if x.numel() % 2 == 1 { Err(Own::Odd) } else { Ok(g.input(x).reshape([2, 2]).exp()) }
    }
    assert!(matches!(pairs(&zeros(&[3], DType::F32)), Err(Own::Odd)));
    assert!(matches!(pairs(&zeros(&[6], DType::F32)), Err(Own::Graph(error)) if error.kind() == ErrorKind::Graph));
    assert!(pairs(&zeros(&[4], DType::F32)).is_ok());
}

#[test]
fn a_mistake_in_dynamic_sizes_is_found_at_the_call_and_still_has_its_line() {
    const LINE: u32 = line!() + 3;
    #[gpu_jit(run, dynamic)]
    fn product(g: &Graph, a: &Tensor, b: &Tensor) -> Value {
        g.input(a).matmul(g.input(b))
    }
    let a = zeros(&[2, 3], DType::F32);
    product(&a, &zeros(&[3, 5], DType::F32)).unwrap();
    let error = product(&a, &zeros(&[4, 5], DType::F32)).unwrap_err();
    assert_says(&error, &[&format!("{}:{LINE}: matmul", file!()), "inner sizes 3 and 4"]);
}

#[test]
fn a_value_of_another_graph_is_an_error() {
    let (g, other) = (graph(), graph());
    let (x, foreign) = (g.tensor("x", [2], [1]), other.tensor("y", [2], [1]));
    assert_says(&g.build([x, foreign], &Options::new()).unwrap_err(), &["another graph"]);

    let (sum, line) = (x + foreign, line!());
    let error = g.build([x, sum], &Options::new()).unwrap_err();
    assert_blames(&error, line);
    assert_says(&error, &["add", "another graph"]);
    // The other graph is none the worse.
    other.build([foreign, foreign.exp()], &Options::new()).unwrap();
}

#[test]
fn a_value_that_outlives_its_call_is_an_error() {
    thread_local!(static KEPT: Cell<Option<Value>> = const { Cell::new(None) });
    const LINE: u32 = line!() + 5;
    #[gpu_jit(run)]
    fn hoard(g: &Graph, x: &Tensor, stale_first: bool) -> Value {
        let x = g.input(x);
        let kept = KEPT.replace(Some(x)).unwrap_or(x);
        if stale_first { kept + x } else { x + kept }
    }
    hoard(&zeros(&[1], DType::F32), false).unwrap();
    for stale_first in [false, true] {
        let error = hoard(&zeros(&[2], DType::F32), stale_first).unwrap_err();
        assert_blames(&error, LINE);
        assert_says(&error, &["graph that is gone"]);
    }
}

#[test]
fn an_input_that_is_not_returned_is_an_error() {
    let g = graph();
    let (x, x_line) = (g.tensor("x", [2], [1]), line!());
    let (y, y_line) = (g.input(&zeros(&[2], DType::F32)), line!());
    let (z, z_line) = (g.scalar(Runtime(1.0)), line!());
    for (returned, line, name) in [([y, z], x_line, "`x`"), ([x, z], y_line, "`input1`"), ([x, y], z_line, "`scalar`")]
    {
        let error = g.build((returned, x + y * z), &Options::new()).unwrap_err();
        assert_blames(&error, line);
        assert_says(&error, &[name, "is not returned"]);
    }
}

#[test]
fn joining_nothing_is_an_error() {
    let (nothing, line) = (Value::cat([], 0), line!());
    assert_blames(&graph().build(nothing, &Options::new()).unwrap_err(), line);
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let bodies: [fn(Value) -> Value; 6] = [
        |x| x.expand([1_i64 << 40, 1 << 40, 2]),
        |x| x.expand([usize::MAX, 2]),
        |x| x.reshape([vec![1; 16], vec![2]].concat()),
        |x| x.repeat([i64::MAX]),
        |x| x.pad([i64::MAX, i64::MAX], 0.0),
        |x| x.reshape([i64::MAX, i64::MAX, -1]),
    ];
    for body in bodies {
        let g = graph();
        let x = g.tensor("x", [2], [1]);
        let error = g.build([x, body(x)], &Options::new()).unwrap_err();
        assert_eq!(error.location().map(|location| location.file()), Some(file!()), "{error}");
    }
}
