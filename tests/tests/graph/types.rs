//! The types and layouts of results.

use DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8};
use gpu_jit::prelude::*;
use gpu_jit_tests::{cpu, devices, tensor, values};

use crate::{assert_says, graph, run, zeros};

/// The expected types are those of `torch.result_type`.
#[test]
fn promotion_follows_pytorch() {
    let g = graph();
    let [row, lone] = [&[2][..], &[]].map(|shape| |dtype| g.input(&zeros(shape, dtype)));
    let cases = [
        (row(U8) + row(I32), I32),
        (row(I64) + row(F16), F16),
        (row(F16) + row(BF16), F32),
        (row(F32) + row(F64), F64),
        (row(Bool) + row(I8), I8),
        (row(Bool) + row(Bool), Bool),
        (row(F16) * lone(F64), F16),
        (row(I32) * lone(I64), I32),
        (row(I32) * lone(F64), F64),
        (row(BF16) * 2.0, BF16),
        (row(U8) + 1, U8),
        (row(I32) * 2.0, F32),
        (row(Bool) + 1, I64),
        (row(I32) / row(I32), F32),
        (1.0 / row(F16), F16),
        (g.number(2.0).pow(row(F16)), F16),
        (row(F16) * g.size(3).rsqrt(), F16),
        (row(I32).floor_divide(2), I32),
        (row(I32).exp(), F32),
        (row(F16).lt(1), Bool),
        (row(Bool).where_(1.0, 0.0), F32),
        (row(U8).sum(..), I64),
        (row(F16).sum(..), F16),
        (row(F16).matmul(row(F16)), F16),
        (row(F16).argmax(0), I64),
        (Value::cat([row(I32), row(F16)], 0), F16),
    ];
    for (place, (value, expected)) in cases.into_iter().enumerate() {
        assert_eq!(value.dtype(), expected, "case {place}");
    }
}

/// The type and value of `body` on the declared input `[2048, 1]`.
fn declared(g: Graph, body: impl FnOnce(Value) -> Value) -> (DType, f64) {
    let x = g.tensor("x", [2], [1]);
    let (plan, _) = g.build([x, body(x)], &Options::new().fusion(false)).unwrap();
    let y = plan.launch([&tensor(&[2048.0, 1.0], [2], x.dtype(), g.device())]).unwrap().remove(0);
    (y.dtype(), values(&y)[0])
}

/// f16 cannot hold 2049, and f32 cannot hold 2048 plus a millionth.
#[test]
fn io_intermediate_and_compute_types_rule_a_declared_graph() {
    for device in devices() {
        let g = || Graph::new(&device);
        let (step, sliver) = (|x: Value| x.sum(..) - 2048, |x: Value| ((x + 1e-6) - x).gt(0).to_dtype(F32));
        assert_eq!(declared(g(), step), (F16, 1.0));
        assert_eq!(declared(g().intermediate(F16), step), (F16, 0.0));
        assert_eq!(declared(g().io(BF16), step), (BF16, 1.0));
        assert_eq!(declared(g().io(F32), sliver), (F32, 0.0));
        assert_eq!(declared(g().io(F32).intermediate(F64), sliver), (F32, 1.0));
        assert_eq!(declared(g().io(F64), sliver), (F32, 1.0));
        assert_eq!(declared(g(), |x| x.sum(..)), (F16, 2048.0));
        assert_eq!(declared(g(), |x| x.sum(..).to_dtype(F32)), (F32, 2049.0));
        assert_eq!(declared(g(), |x| x.argmin(0)), (I64, 1.0));

        // The sum is 1 only if it is accumulated in f64.
        let g = g().io(F32).compute(F64);
        let x = g.tensor("x", [3], [1]);
        let (plan, _) = g.build([x, x.sum(..)], &Options::new()).unwrap();
        let sum = plan.launch([&tensor(&[1e9, 1.0, -1e9], [3], F32, &device)]).unwrap();
        assert_eq!(sum[0].to_vec::<f32>().unwrap(), [1.0]);
    }
}

#[test]
fn a_setting_that_is_not_a_float_type_is_an_error() {
    assert_says(&graph().compute(I32).build((), &Options::new()).unwrap_err(), &["compute", "i32 is not a float"]);
}

#[test]
fn outputs_are_contiguous_unless_their_strides_are_set() {
    for device in devices() {
        let x = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2], F32, &device).t();
        let outputs = run([&x], |_, [x]| [-x, x.t().t(), (-x).with_strides([1, 2]), (-x).with_strides([8, 2])]);
        for (output, (strides, sign)) in
            outputs.iter().zip([([3, 1], -1.0), ([3, 1], 1.0), ([1, 2], -1.0), ([8, 2], -1.0)])
        {
            assert_eq!(output.strides(), strides);
            assert_eq!(values(output), [1.0, 3.0, 5.0, 2.0, 4.0, 6.0].map(|value| sign * value));
        }
    }
}

#[test]
fn output_strides_that_overlap_are_an_error() {
    let g = graph();
    let x = g.tensor("x", [2, 3], [3, 1]);
    let error = g.build([x, x.exp().named("y").with_strides([2, 1])], &Options::new()).unwrap_err();
    assert_says(&error, &[file!(), "`y` overlap"]);
}

#[test]
fn a_convolution_keeps_its_channel_order() {
    let counting: Vec<_> = (0..24).map(f64::from).collect();
    let last = tensor(&counting, [1, 3, 4, 2], F32, &cpu()).permute([0, 3, 1, 2]).unwrap();
    let swap = tensor(&[0.0, 1.0, 1.0, 0.0], [2, 2, 1, 1], F32, &cpu());
    let expected: Vec<_> = (0..24).map(|place| f64::from(place % 12 * 2 + 1 - place / 12)).collect();
    for (x, strides) in [(last.contiguous().unwrap(), [12, 4, 1]), (last, [1, 8, 2])] {
        let [y, plain] = run([&x, &swap], |_, [x, w]| [x.conv2d(w, Conv::new()).relu(), x.relu()]);
        assert_eq!((&y.strides()[1..], values(&y)), (&strides[..], expected.clone()));
        assert!(plain.is_contiguous());
    }
}
