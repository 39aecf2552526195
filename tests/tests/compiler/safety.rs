//! Safe code cannot cause undefined behaviour: each misuse is an error or has a defined result.

use gpu_jit::prelude::*;
use gpu_jit::{ErrorKind, Result};
use gpu_jit_tests::{assert_close, devices, tensor, values};

use crate::{filled, run, try_run};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "the error does not say `{cause}`: {error}");
}

#[test]
fn an_index_out_of_range_reads_zero_and_writes_nothing() {
    // The last three would be in range if they were cut to 32 bits, or wrapped when scaled to bytes.
    let wild = [1, -1, 3, i64::MIN, i64::MAX, 1 << 32, (1 << 32) + 1, 1 << 62];
    for device in devices() {
        let (x, indices) =
            (filled(&[3], DType::F32, &device, |i| 1.0 + i as f64), Tensor::from_slice(&wild, [8], &device).unwrap());
        let source = filled(&[8], DType::F32, &device, |_| 10.0);
        let (_, results) = run([&x, &indices, &source], |[x, indices, source]| {
            [
                x.gather(0, indices),
                (x + 1).index_select(0, indices) * 0.5 + x.narrow(0, 0, 0).gather(0, indices),
                indices.embedding(x.unsqueeze(1)),
                x.scatter(0, indices, source),
                x.scatter_add(0, indices, source),
            ]
        });
        for (read, first) in results.iter().zip([2.0, 1.5, 2.0]) {
            assert_close(read, &[first, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        }
        assert_close(&results[3], &[1.0, 10.0, 3.0]);
        assert_close(&results[4], &[1.0, 12.0, 3.0]);
    }
}

#[test]
fn sizes_that_overflow_are_refused() {
    const HALF: usize = 1 << 32;
    for device in devices() {
        let x = filled(&[1, 1], DType::F32, &device, |_| 1.0);
        assert_refused(Tensor::zeros([HALF, HALF], DType::F32, &device), "limit");
        assert_refused(Tensor::from_slice::<f32>(&[], [HALF, HALF], &device), "limit");
        assert_refused(x.expand([usize::MAX, 2]), "limit");
        let bodies: [fn(Value) -> Value; 7] = [
            |x| x.expand([HALF, HALF]),
            |x| x.repeat([usize::MAX, usize::MAX]),
            |x| x.expand([HALF, 1]) + x.expand([1, HALF]),
            |x| x.expand([HALF, 1]).matmul(x.expand([1, HALF])),
            |x| x.pad([i64::MAX, i64::MAX], 0.0),
            |x| x.expand([1, 1_i64 << 40]).unfold(1, 1_i64 << 39, 1),
            |x| x.with_strides([usize::MAX, 1]),
        ];
        for body in bodies {
            assert_refused(try_run(&[&x], &Options::new(), |_, x| vec![body(x[0])]), "limit");
        }
    }
}

#[test]
fn dynamic_sizes_and_positions_that_overflow_are_refused() {
    #[gpu_jit(run, dynamic)]
    fn outer(g: &Graph, x: &Tensor) -> Value {
        let x = g.input(x);
        (x.unsqueeze(1) + x).cumsum(0).select(0, 1).narrow(0, 0, 2)
    }
    #[gpu_jit(run)]
    fn window(g: &Graph, x: &Tensor, start: Runtime<i64>, length: Runtime<i64>) -> Value {
        g.input(x).narrow(0, g.scalar(start), g.scalar(length)).sum([0])
    }
    for device in devices() {
        let one = filled(&[1], DType::F32, &device, |_| 1.0);
        assert_close(&outer(&one.expand([3]).unwrap()).unwrap(), &[4.0; 2]);
        // The first square is 0 in 64 bits, and the bytes of the second are.
        for size in [1 << 32, 1 << 31] {
            assert!(outer(&one.expand([size]).unwrap()).is_err(), "{size} on {device}");
        }
        let x = filled(&[4], DType::F32, &device, |i| i as f64);
        assert_close(&window(&x, Runtime(2), Runtime(2)).unwrap(), &[5.0]);
        for (start, length) in
            [(3, 2), (-1, 1), (2, -1), (i64::MAX, i64::MAX), (i64::MIN, 0), (1 << 32, 1), (2, i64::MAX)]
        {
            assert!(window(&x, Runtime(start), Runtime(length)).is_err(), "{start}, {length} on {device}");
        }
    }
}

#[test]
fn strides_cannot_reach_past_the_storage() {
    for device in devices() {
        let x = filled(&[6], DType::F32, &device, |i| i as f64);
        assert_eq!(values(&x.as_strided([2, 2], [3, 1], 1).unwrap()), [1.0, 2.0, 4.0, 5.0]);
        assert_refused(x.as_strided([2, 2], [3, 1], 2), "past its storage");
        assert_refused(x.as_strided([1], [1], usize::MAX), "past its storage");
        assert_refused(x.as_strided([3], [1 << 63], 0), "limit");
        assert!(x.narrow(0, usize::MAX, 2).is_err());

        // A graph may declare any strides, but binds only a tensor that has them.
        let g = Graph::new(&device).io(DType::F32);
        let wide = g.tensor("wide", [6], [1000]);
        let (plan, [wide_id, _]) = g.build([wide, wide + 1], &Options::new()).unwrap();
        assert_refused(plan.bind().input(wide_id, &x).run(), "wide");
    }
}

#[test]
fn outputs_cannot_overlap() {
    for device in devices() {
        let x = filled(&[2, 2], DType::F32, &device, |_| 1.0);
        for strides in [[0, 1], [1, 1]] {
            assert_refused(try_run(&[&x], &Options::new(), |_, x| vec![(x[0] + 1).with_strides(strides)]), "overlap");
        }

        let g = Graph::new(&device);
        let input = g.input(&x);
        let (plan, [x_id, y_id]) = g.build([input, input.t() + 1], &Options::new()).unwrap();
        let repeated = filled(&[2], DType::F32, &device, |_| 1.0).expand([2, 2]).unwrap();
        for mut output in [x.clone(), x.t(), repeated] {
            assert!(plan.bind().input(x_id, &x).output(y_id, &mut output).execute().is_err());
            assert_eq!(values(&output), [1.0; 4]);
        }
    }
}

#[test]
fn any_byte_but_zero_is_true() {
    let bytes = [0, 1, 2, 128, 255].repeat(13);
    let truths = [0.0, 1.0, 1.0, 1.0, 1.0].repeat(13);
    for device in devices() {
        let flags = Tensor::from_bytes(&bytes, [65], DType::Bool, &device).unwrap();
        let ones = tensor(&[1.0; 65], [65], DType::Bool, &device);
        assert_eq!(values(&flags), truths);
        assert!(flags.as_slice::<bool>().is_err());
        let (_, [count, results @ ..]) = run([&flags, &ones], |[x, ones]| {
            [
                x.sum([0]),
                x.to_dtype(DType::U8),
                x & ones,
                x.eq(ones),
                !(x ^ ones),
                !!x,
                x.where_(1.0, 0.0),
                x.minimum(ones),
            ]
        });
        assert_close(&count, &[52.0]);
        results.iter().for_each(|result| assert_close(result, &truths));
    }
}

#[test]
fn running_out_of_memory_is_an_error() {
    /// 2^48 bytes of f32, which is more than a process can address.
    const SIDE: usize = 1 << 23;
    let bodies: [fn(Value) -> Value; 2] = [|x| x + 1, |x| x.cumsum(0).select(0, 0).select(0, 0)];
    for device in devices() {
        assert_eq!(Tensor::zeros([SIDE, SIDE], DType::F32, &device).unwrap_err().kind(), ErrorKind::OutOfMemory);
        let one = filled(&[1, 1], DType::F32, &device, |_| 1.0);
        let huge = one.expand([SIDE, SIDE]).unwrap();
        assert_eq!(huge.to_vec::<f32>().unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(huge.contiguous().unwrap_err().kind(), ErrorKind::OutOfMemory);
        for body in bodies {
            let error = try_run(&[&huge], &Options::new(), |_, x| vec![body(x[0])]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        }
        assert_close(&run([&one], |[x]| [x + 1]).1[0], &[2.0]);
    }
}

#[test]
fn dense_dynamic_strides_in_any_order_do_not_overlap() {
    #[gpu_jit(run, dynamic)]
    fn last_of_five(g: &Graph, x: &Tensor) -> Value {
        let y = g.input(x).slice(0, -2, 5, 1);
        y.with_strides((1, y.dim(0)))
    }
    for device in devices() {
        for (rows, expected) in [(3, &[2.0, 3.0, 4.0, 5.0][..]), (6, &[8.0, 9.0]), (9, &[])] {
            assert_close(&last_of_five(&filled(&[rows, 2], DType::F32, &device, |i| i as f64)).unwrap(), expected);
        }
    }
}
