//! Inputs of the kinds that other tensor compilers have got wrong.

use gpu_jit::prelude::*;
use gpu_jit_tests::{Tolerance, assert_close, devices, tensor, uniform, values};

use crate::{filled, run, try_run};

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

#[test]
fn a_reduction_of_nothing_gives_its_identity() {
    #[gpu_jit(run)]
    fn first(g: &Graph, x: &Tensor, length: Runtime<usize>) -> [Value; 3] {
        let x = g.input(x).narrow(1, 0, g.scalar(length));
        [x.sum([1]), x.prod([1]), x.matmul(x.t())]
    }
    for device in devices() {
        let x = tensor(&[], [2, 0], DType::F32, &device);
        let (_, [sum, product, mean, square]) =
            run([&x], |[x]| [x.sum([1]), x.prod([1]), x.mean([1]), x.matmul(x.t()) + 1]);
        assert_close(&sum, &[0.0; 2]);
        assert_close(&product, &[1.0; 2]);
        assert_close(&mean, &[NAN; 2]);
        assert_close(&square, &[1.0; 4]);
        let error = try_run(&[&x], &Options::new(), |_, x| vec![x[0].amax([1])]).unwrap_err();
        assert!(error.to_string().contains("empty"), "{error}");

        // The same where only the call knows that the axis is empty.
        let x = filled(&[2, 5], DType::F32, &device, |_| 2.0);
        for (length, expected) in [(5, [10.0, 32.0, 20.0]), (0, [0.0, 1.0, 0.0])] {
            for (result, expected) in first(&x, Runtime(length)).unwrap().iter().zip(expected) {
                assert_close(result, &vec![expected; result.numel()]);
            }
        }
    }
}

#[test]
fn nan_is_the_extreme_wherever_it_lies() {
    for device in devices() {
        let x = tensor(&[1.0, NAN, 5.0], [3], DType::F32, &device);
        let (_, [most, place]) = run([&x], |[x]| [x.amax([0]), x.argmax(0)]);
        assert_close(&most, &[NAN]);
        assert_close(&place, &[1.0]);

        // Each row and column has it at another place: in every lane of a vector, and in the tail.
        let x = filled(&[67, 67], DType::F32, &device, |i| if i / 67 == i % 67 { NAN } else { i as f64 });
        let (_, results) = run([&x], |[x]| [x.amax([1]), x.amin([1]), x.amax([0]), x.argmax(1), x.argmin(0)]);
        results[..3].iter().for_each(|extreme| assert_close(extreme, &[NAN; 67]));
        results[3..].iter().for_each(|place| assert_close(place, &(0..67).map(f64::from).collect::<Vec<_>>()));
    }
}

#[test]
fn a_fully_masked_row_gives_zero_in_attention_and_nan_in_softmax() {
    for device in devices() {
        for (dtype, keys) in [(DType::F32, 3), (DType::F32, 150), (DType::F16, 150)] {
            let q = filled(&[1, 1, 2, 16], dtype, &device, |_| 0.5);
            let kv = filled(&[1, 1, keys, 16], dtype, &device, |_| 1.0);
            // The first query sees nothing. The second sees only the last key, after whole tiles of nothing.
            let bias = filled(&[2, keys], dtype, &device, |i| if i == 2 * keys - 1 { 0.0 } else { -INF });
            let (_, [added, hidden, bare]) = run([&q, &kv, &bias], |[q, kv, bias]| {
                let attend = |mask| q.scaled_dot_product_attention(kv, kv, Attention::new().mask(mask));
                [attend(bias), attend(bias.eq(0)), bias.softmax(-1)]
            });
            assert_close(&added, [[0.0; 16], [1.0; 16]].as_flattened());
            assert_close(&hidden, [[0.0; 16], [1.0; 16]].as_flattened());
            assert_close(&bare, &[vec![NAN; keys], vec![0.0; keys - 1], vec![1.0]].concat());
        }
    }
}

#[test]
fn variance_survives_a_large_mean() {
    for device in devices() {
        for length in [4, 256] {
            let x = filled(&[length], DType::F32, &device, |i| 40000.0 + (i % 4) as f64);
            let (_, [variance, normed]) = run([&x], |[x]| [x.var([0], 0), x.layer_norm(None, None, 0.0)]);
            assert_close(&variance, &[1.25]);
            assert_close(&normed, &[-1.5, -0.5, 0.5, 1.5].map(|x| x / 1.25_f64.sqrt()).repeat(length / 4));
        }
    }
}

#[test]
fn integer_division_never_traps() {
    for device in devices() {
        for (dtype, least) in [(DType::I8, -128.0), (DType::I32, i32::MIN.into()), (DType::I64, i64::MIN as f64)] {
            let [a, minus_one, zero] = [least, -1.0, 0.0].map(|value| filled(&[19], dtype, &device, |_| value));
            let (_, results) = run([&a, &minus_one, &zero], |[a, b, zero]| {
                let quotients = [a.trunc_divide(b), a.floor_divide(b), a.trunc_divide(-1), a.floor_divide(-1)];
                let rests = [
                    a.fmod(b),
                    a % b,
                    a.fmod(-1),
                    a.remainder(-1),
                    a.trunc_divide(zero),
                    a.floor_divide(zero),
                    a % zero,
                ];
                <[Value; 11]>::try_from([&quotients[..], &rests].concat()).unwrap()
            });
            results[..4].iter().for_each(|quotient| assert_close(quotient, &[least; 19]));
            results[4..].iter().for_each(|rest| assert_close(rest, &[0.0; 19]));
        }
    }
}

#[test]
fn bytes_wrap_even_within_a_kernel() {
    for device in devices() {
        for (dtype, expected) in [(DType::U8, [200.0, 16.0, 156.0, 144.0]), (DType::I8, [-56.0, 16.0, -100.0, -112.0])]
        {
            let x = filled(&[19], dtype, &device, |_| 100.0);
            let (_, results) = run([&x], |[x]| [x + x, x * x, -x, x << 2].map(|y| y.to_dtype(DType::F32)));
            results.iter().zip(expected).for_each(|(result, expected)| assert_close(result, &[expected; 19]));
        }
    }
}

#[test]
fn a_convolution_that_sees_only_padding_gives_its_bias() {
    for device in devices() {
        let [x, w] = [(); 2].map(|()| filled(&[1; 4], DType::F32, &device, |_| 3.0));
        let (_, [y]) = run([&x, &w.constant()], |[x, w]| [(x + 1).conv2d(w, Conv::new().stride(3).padding(1)) + x]);
        assert_close(&y, &[3.0]);
    }
}

/// Generated code numbers its buffers and its axes, and no such name may be that of a type, as `i8` is.
#[test]
fn many_buffers_of_bools_and_many_axes_of_bytes() {
    for device in devices() {
        let flags: [_; 10] = std::array::from_fn(|at| filled(&[16], DType::Bool, &device, |i| (i == at).into()));
        let (_, [any]) = run(flags.each_ref(), |flags| [flags.into_iter().reduce(|a, b| a | b).unwrap()]);
        assert_eq!(values(&any), [&[1.0; 10][..], &[0.0; 6]].concat());

        let x = filled(&[2; 10], DType::I8, &device, |i| (i % 100) as f64);
        let (_, [y, largest]) = run([&x], |[x]| {
            let y = -x.permute([9, 8, 7, 6, 5, 4, 3, 2, 1, 0]);
            [y, x.topk(1, 0, true).0]
        });
        let reversed = |i: u16| -f64::from((i.reverse_bits() >> 6) % 100);
        assert_eq!(values(&y), (0..1024).map(reversed).collect::<Vec<_>>());
        assert_eq!(values(&largest), (0..512).map(|i| f64::from((i % 100).max((i + 512) % 100))).collect::<Vec<_>>());
    }
}

#[test]
fn a_cast_rounds_even_within_a_kernel() {
    for device in devices() {
        let x = tensor(&[2049.0, 70000.0], [2], DType::F32, &device);
        let (_, [half, brain, byte]) =
            run([&x], |[x]| [DType::F16, DType::BF16, DType::U8].map(|dtype| x.to_dtype(dtype).to_dtype(DType::F32)));
        assert_eq!(values(&half), [2048.0, INF]);
        assert_eq!(values(&brain), [2048.0, 70144.0]);
        assert_eq!(values(&byte), [255.0, 255.0]);
    }
}

#[test]
#[ignore = "slow, and needs 5 GB"]
fn over_two_to_the_31_elements() {
    const SIDE: usize = 46341;
    for device in devices() {
        let [column, row] = [[SIDE, 1], [1, SIDE]].map(|shape| filled(&shape, DType::U8, &device, |_| 1.0));
        let (_, [sums]) = run([&column, &row], |[column, row]| [column + row]);
        assert_eq!(sums.shape(), [SIDE, SIDE]);
        assert!(sums.to_vec::<u8>().unwrap().chunks(SIDE).all(|row| row == [2; SIDE]), "on {device}");
        // Reading it back needs the wide indices too.
        let (_, [total, corner]) = run([&sums], |[x]| [x.sum(..), x.select(0, -1).select(0, -1) + 1]);
        assert_close(&total, &[2.0 * (SIDE * SIDE) as f64]);
        assert_close(&corner, &[3.0]);
    }
}

#[test]
fn a_transpose_past_a_grids_limit_is_exact() {
    const SHAPE: [usize; 3] = [65537, 2, 2];
    const ORDERS: [[usize; 3]; 3] = [[0, 2, 1], [2, 1, 0], [1, 0, 2]];
    for device in devices() {
        let x = filled(&SHAPE, DType::F32, &device, |i| i as f64);
        let (_, results) = run([&x], |[x]| ORDERS.map(|order| x.permute(order)));
        for (result, order) in results.iter().zip(ORDERS) {
            let ([_, b, c], strides) = (order.map(|axis| SHAPE[axis]), order.map(|axis| [4, 2, 1][axis]));
            let source = |i: usize| (i / (b * c) * strides[0] + i / c % b * strides[1] + i % c * strides[2]) as f64;
            assert!(values(result).into_iter().eq((0..x.numel()).map(source)), "{order:?} on {device}");
        }
    }
}

#[test]
fn wide_softmax_rows_sum_to_one() {
    const WIDTH: usize = 33024;
    let data: Vec<_> = uniform(1, 2 * WIDTH).iter().map(|x| 8.0 * x).collect();
    let totals = [0, 1].map(|row| data[row * WIDTH..][..WIDTH].iter().map(|x| x.exp()).sum::<f64>());
    let expected: Vec<_> = data.iter().enumerate().map(|(i, x)| x.exp() / totals[i / WIDTH]).collect();
    for device in devices() {
        let (_, [y]) = run([&tensor(&data, [2, WIDTH], DType::F32, &device)], |[x]| [x.softmax(-1)]);
        Tolerance { relative: 2e-5, absolute: 0.0 }.check(&y, &expected);
        assert!(values(&y).chunks(WIDTH).all(|row| (row.iter().sum::<f64>() - 1.0).abs() < 1e-5), "on {device}");
    }
}

#[test]
fn the_sum_of_600_inputs_is_exact() {
    for device in devices() {
        let inputs: Vec<_> = (0..600).map(|k| filled(&[5], DType::F32, &device, |i| (k * (i + 1)) as f64)).collect();
        let (_, sums) = try_run(&inputs.iter().collect::<Vec<_>>(), &Options::new(), |_, all| {
            vec![all[1..].iter().fold(all[0], |sum, &x| sum + x), Value::stack(all, 0).sum([0])]
        })
        .unwrap();
        sums.iter().for_each(|sum| assert_eq!(values(sum), [1.0, 2.0, 3.0, 4.0, 5.0].map(|i| i * 179_700.0)));
    }
}

#[test]
fn a_bias_at_an_odd_offset() {
    for device in devices() {
        let ones = filled(&[16, 16], DType::F16, &device, |_| 1.0);
        let bias = filled(&[17], DType::F16, &device, |i| if i == 0 { NAN } else { 1.0 }).narrow(0, 1, 16).unwrap();
        let (_, [y]) = run([&ones, &ones, &bias], |[a, b, bias]| [a.matmul(b) + bias]);
        assert_eq!(values(&y), [17.0; 256]);
    }
}

#[test]
fn a_layout_that_libraries_refuse_still_runs() {
    for device in devices() {
        let channels_last =
            |shape: &[usize]| filled(shape, DType::F16, &device, |_| 1.0).permute([0, 3, 1, 2]).unwrap();
        let (x, w) = (channels_last(&[1, 3, 3, 35]), channels_last(&[35, 3, 3, 35]));
        let (_, [y]) = run([&x, &w], |[x, w]| [x.conv2d(w, Conv::new().padding(1))]);
        assert_eq!(values(&y), [4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0].map(|taps| 35.0 * taps).repeat(35));
    }
}

#[test]
fn equal_outputs_are_separate_tensors() {
    #[gpu_jit(run)]
    fn three(g: &Graph, x: &Tensor) -> [Value; 3] {
        let x = g.input(x);
        [x + 1, x + 1, x]
    }
    for device in devices() {
        let x = tensor(&[1.0, 2.0], [2], DType::F32, &device);
        let mut results = three(&x).unwrap();
        assert_eq!(results.each_ref().map(values), [[2.0, 3.0], [2.0, 3.0], [1.0, 2.0]]);
        for (result, mark) in results.iter_mut().zip([7f32, 8.0, 9.0]) {
            result.copy_from_slice(&[mark; 2]).unwrap();
        }
        assert_eq!(results.each_ref().map(values), [[7.0; 2], [8.0; 2], [9.0; 2]]);
        assert_eq!(values(&x), [1.0, 2.0]);
    }
}

#[test]
fn an_update_from_its_own_transpose_is_exact() {
    #[gpu_jit(run)]
    fn transpose(g: &Graph, x: &mut Tensor) {
        let x = g.input(x);
        g.update(x, x.t());
    }
    for device in devices() {
        for side in [2, 301] {
            let mut x = filled(&[side, side], DType::F32, &device, |i| i as f64);
            transpose(&mut x).unwrap();
            assert!(
                values(&x).into_iter().eq((0..side * side).map(|i| (i % side * side + i / side) as f64)),
                "on {device}"
            );
        }
    }
}
