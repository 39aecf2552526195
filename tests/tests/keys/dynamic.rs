//! One plan for many sizes.

use gpu_jit::prelude::*;
use gpu_jit_tests::{Tolerance, cpu, devices, tensor, uniform, values};

use crate::{counting, read, refused, traced, traces};

#[test]
fn one_plan_serves_every_size_of_a_layer() {
    #[gpu_jit(run, dynamic)]
    fn layer(g: &Graph, x: &Tensor, w: &Tensor) -> Value {
        traced();
        g.input(x).matmul(g.input(w).t()).softmax(-1)
    }
    for device in devices() {
        for (m, k, n) in [(2, 2, 2), (3, 17, 5), (64, 32, 16), (7, 3, 130), (33, 65, 9)] {
            let (x, w) = (uniform(1, m * k), uniform(2, n * k));
            let exp = |x: &[f64]| w.chunks(k).map(|w| w.iter().zip(x).map(|(w, x)| w * x).sum::<f64>().exp()).collect();
            let shares = |row: Vec<f64>| row.iter().map(|one| one / row.iter().sum::<f64>()).collect::<Vec<_>>();
            let expected: Vec<_> = x.chunks(k).map(exp).flat_map(shares).collect();
            let y = layer(&tensor(&x, [m, k], DType::F32, &device), &tensor(&w, [n, k], DType::F32, &device));
            Tolerance::of(DType::F32).over(k).check(&y.unwrap(), &expected);
        }
        assert_eq!(traces(), 1);
    }
}

#[test]
fn each_class_of_size_and_of_stride_is_one_plan() {
    #[gpu_jit(run, dynamic)]
    fn negate(g: &Graph, x: &Tensor) -> Value {
        traced();
        -g.input(x)
    }
    for device in devices() {
        let data = counting([400], &device);
        #[rustfmt::skip]
        let classes = [
            ("contiguous", [([2, 2], [2, 1]), ([5, 7], [7, 1])]),
            ("transposed", [([2, 2], [1, 2]), ([5, 7], [1, 5])]),
            ("rows apart", [([2, 2], [3, 1]), ([5, 7], [40, 1])]),
            ("both apart", [([2, 2], [7, 3]), ([5, 7], [2, 11])]),
            ("every other", [([2, 2], [4, 2]), ([5, 7], [21, 3])]),
            ("broadcast", [([2, 2], [0, 1]), ([5, 7], [0, 1])]),
            ("one row", [([1, 2], [2, 1]), ([1, 7], [99, 1])]),
            ("no rows", [([0, 2], [2, 1]), ([0, 7], [7, 1])]),
        ];
        for (class, views) in classes {
            for ([rows, columns], [down, across]) in views {
                let y = negate(&data.as_strided([rows, columns], [down, across], 1).unwrap()).unwrap();
                let expected = (0..rows * columns).map(|n| -((1 + n / columns * down + n % columns * across) as f64));
                assert_eq!((y.shape(), values(&y)), (&[rows, columns][..], expected.collect()), "{class}");
            }
            assert_eq!(traces(), 1, "{class}");
        }
    }
}

#[test]
fn dyn_frees_only_its_own_axes() {
    #[gpu_jit(run)]
    fn project(g: &Graph, x: Dyn<&Tensor>, w: &Tensor) -> gpu_jit::Result<Value> {
        traced();
        let x = g.input(x);
        assert_eq!((x.dim(0).is_dynamic(), x.dim(1).get()?), (true, w.shape()[0]));
        Ok(x.matmul(g.input(w)))
    }
    for device in devices() {
        let call = |rows, width, axis| {
            project(Dyn::new(&counting([rows, width], &device), [axis]), &counting([width], &device))
        };
        assert_eq!((read(call(2, 2, 0)), traces()), (vec![1.0, 3.0], 1));
        assert_eq!((read(call(3, 2, -2)), traces()), (vec![1.0, 3.0, 5.0], 0));
        assert_eq!((read(call(2, 3, 0)), traces()), (vec![5.0, 14.0], 1));
        refused(call(2, 2, 2), &["`x`", "axis 2", "rank 2"]);
        refused(call(2, 2, isize::MIN), &["`x`", "rank 2"]);
    }
}

#[test]
fn sizes_serve_in_reshapes_slices_ranges_and_as_scalars() {
    #[gpu_jit(run, dynamic)]
    fn sized(g: &Graph, x: &Tensor) -> [Value; 4] {
        traced();
        let x = g.input(x);
        let size = x.dim(0);
        let range = g.arange(size + 1).to_dtype(DType::F32);
        [x.reshape((2, -1)).sum([0]), x.narrow(0, size / 2, size / 2), range, x.sum([0]) / size]
    }
    for device in devices() {
        let all = |size| sized(&counting([size], &device)).map(|all| all.map(|one| read(Ok(one))));
        assert_eq!(all(2).unwrap(), [&[1.0][..], &[1.0], &[0.0, 1.0, 2.0], &[0.5]]);
        assert_eq!(all(4).unwrap(), [&[2.0, 4.0][..], &[2.0, 3.0], &[0.0, 1.0, 2.0, 3.0, 4.0], &[1.5]]);
        refused(all(5), &["reshape", "5"]);
        assert_eq!(traces(), 1);
    }
}

#[test]
fn a_dynamic_size_cannot_be_baked_in() {
    #[gpu_jit(run, dynamic)]
    fn bakes(g: &Graph, x: &Tensor, how: u8) -> Value {
        let size = match how {
            0 => x.shape()[0],
            1 => x.numel(),
            2 => x.t().strides()[1],
            3 => x.desc().shape()[0],
            4 => usize::from(x.narrow(0, 0, 4).is_ok()),
            5 => usize::from(x.reshape([8]).is_ok()),
            _ => g.input(x).dim(0).get().unwrap_or(0),
        };
        g.input(x) * size as i64
    }
    (0..7).for_each(|how| refused(bakes(&counting([3, 2], &cpu()), how), &["dynamic.rs", " dynamic, "]));
}

#[test]
fn a_foreign_tensor_is_dynamic_only_through_dyn() {
    #[gpu_jit(run, dynamic)]
    fn total(g: &Graph, fixed: Host<f32>, free: Dyn<Host<f32>>) -> Value {
        traced();
        g.input(fixed).sum([0]) + g.input(free).sum([0])
    }
    cpu();
    let call = |fixed, free| {
        (read(total(Host::new(&[1.0; 9][..fixed]), Dyn::new(Host::new(&[10.0; 9][..free]), [0]))), traces())
    };
    assert_eq!([call(2, 2), call(2, 3), call(3, 3)], [(vec![22.0], 1), (vec![32.0], 0), (vec![33.0], 1)]);
}

#[test]
fn one_tensor_can_be_both_a_static_and_a_dynamic_argument() {
    #[gpu_jit(run)]
    fn both(g: &Graph, free: Dyn<&Tensor>, fixed: &Tensor) -> Value {
        g.input(free).sum([0]) * g.input(fixed).dim(0)
    }
    let [two, three] = [2, 3].map(|size| counting([size], &cpu()));
    let calls = [(&two, &two), (&three, &two), (&three, &three)];
    assert_eq!(calls.map(|(free, fixed)| read(both(Dyn::new(free, [0]), fixed))), [[2.0], [6.0], [9.0]]);
}
