//! Slices, raw pointers, ndarray, and a tensor type of the user's.

use gpu_jit::prelude::*;
use gpu_jit::{ForeignTensor, IntoTensorRef, TensorRef};
use gpu_jit_tests::{cpu, devices};
use ndarray::{Array, Array1, Array2, Array4, ArrayD, ArrayRef2, ArrayViewMut2, array, s};

use crate::{counting, read, refused, traced, traces, vector};

#[gpu_jit]
fn doubling(g: &Graph, source: &Tensor) -> [Value; 2] {
    let source = g.input(source);
    [source, (source * 2.0).named("doubled")]
}

#[test]
fn slices_are_bindings_and_state() {
    #[gpu_jit(run)]
    fn accumulate(g: &Graph, total: HostMut<f32>, rows: Host<f32>) {
        g.update(g.input(&total), g.input(&total) + g.input(rows).sum([0]));
    }
    let (plan, [x_id, y_id]) = doubling(&counting([2], &cpu())).unwrap();
    let mut y = [0f32; 2];
    plan.bind().input(x_id, Host::new(&[1f32, 2.0])).output(y_id, HostMut::new(&mut y)).execute().unwrap();
    let rows = Host::new(&[10.0, 20.0, 30.0, 40.0]);
    accumulate(HostMut::new(&mut y), rows.shape(&[2, 2])).unwrap();
    refused(accumulate(HostMut::new(&mut y), rows.shape(&[3, 2])), &["`rows`", "4 elements", "[3, 2]"]);
    refused(plan.bind().input(x_id, Host::new(&[1, 2])).run(), &["`source`", "f32", "i32"]);
    assert_eq!(y, [42.0, 64.0]);
}

#[test]
fn host_memory_serves_every_host_device_and_no_gpu() {
    #[gpu_jit(run)]
    fn add(g: &Graph, x: &Tensor, slice: Host<f32>) -> Value {
        g.input(x) + g.input(slice)
    }
    for device in devices() {
        match add(&vector(&[1.0], &device), Host::new(&[2.0])) {
            sum if device.is_cuda() => refused(sum, &["`slice`", "cpu", "cuda:0"]),
            sum => assert_eq!(read(sum), [3.0]),
        }
    }
}

#[test]
fn a_raw_pointer_is_an_argument_unless_it_overlaps_what_is_written() {
    #[gpu_jit(run)]
    fn copy(g: &Graph, to: &mut TensorRef, from: &TensorRef) {
        g.update(g.input(to), g.input(from));
    }
    let mut data = [1f32, 2.0, 3.0, 4.0];
    let first = data.as_mut_ptr();
    // SAFETY: each pair is within `data`, which only these calls use.
    let pair = |start| unsafe { TensorRef::from_raw(first.add(start).cast(), &[2], &[1], DType::F32, &cpu()).unwrap() };
    // SAFETY: as above.
    let writable = |start| unsafe { pair(start).writable() };
    refused(copy(&mut pair(0), &pair(2)), &["`to`", "&mut"]);
    copy(&mut writable(0), &pair(2)).unwrap();
    refused(copy(&mut writable(0), &pair(1)), &["`to`", "`from`", "overlaps"]);
    let (plan, [x_id, y_id]) = doubling(&counting([2], &cpu())).unwrap();
    refused(
        plan.bind().input(x_id, pair(0)).output(y_id, writable(1)).execute(),
        &["`source`", "`doubled`", "overlaps"],
    );
    assert_eq!(data, [3.0, 4.0, 3.0, 4.0]);
}

#[test]
fn one_trait_lets_any_type_join() {
    struct Column(Vec<f32>);
    impl ForeignTensor for Column {
        fn lend(&self) -> gpu_jit::Result<TensorRef<'_>> {
            Host::new(&self.0).into_tensor_ref()
        }
    }
    #[derive(CacheKey)]
    struct Table {
        columns: Vec<Column>,
    }
    #[gpu_jit(run)]
    fn weigh(g: &Graph, table: &Table, weights: Option<&Column>) -> Value {
        g.input(&table.columns[0]) * g.input(weights.unwrap())
    }
    #[gpu_jit(run = Column)]
    fn make(g: &Graph, x: &Column) -> Value {
        g.input(x)
    }
    cpu();
    for x in [2.0, 3.0] {
        assert_eq!(read(weigh(&Table { columns: vec![Column(vec![x])] }, Some(&Column(vec![5.0])))), [5.0 * x]);
    }
    refused(make(&Column(vec![1.0])), &["Column", "create"]);
}

#[gpu_jit(run = Array1<f32>)]
fn row_sums(g: &Graph, matrix: &ArrayRef2<f32>) -> Value {
    traced();
    g.input(matrix).sum([1])
}

#[test]
fn ndarray_views_are_keyed_by_their_layout() {
    cpu();
    let matrix = Array::from_shape_fn((4, 6), |(row, column)| (10 * row + column) as f32);
    let row = matrix.row(1);
    let views = [
        (matrix.view(), 1),
        (matrix.t(), 1),
        (matrix.slice(s![..2, ..;2]), 1),
        (matrix.slice(s![2.., 1..;2]), 0),
        (row.broadcast((3, 6)).unwrap(), 1),
        (matrix.slice(s![..0, ..]), 1),
    ];
    for (view, built) in views {
        assert_eq!((row_sums(&view).unwrap(), traces()), (view.sum_axis(ndarray::Axis(1)), built));
    }
    refused(row_sums(&matrix.slice(s![.., ..;-1])), &["`matrix`", "axis 1", "backwards"]);
}

#[test]
fn ndarray_arrays_are_written_in_place() {
    #[gpu_jit(run)]
    fn negate(g: &Graph, x: ArrayViewMut2<i32>) {
        g.update(g.input(&x), -g.input(&x));
    }
    let mut x = array![[1, 2, 3], [4, 5, 6]];
    let (plan, [x_id, y_id]) = doubling(&counting([2], &cpu())).unwrap();
    negate(x.slice_mut(s![.., ..;2])).unwrap();
    assert_eq!(x, array![[-1, 2, -3], [-4, 5, -6]]);
    let mut y = Array1::<f32>::zeros(2);
    plan.bind().input(x_id, &array![1f32, 2.0]).output(y_id, &mut y).execute().unwrap();
    assert_eq!(y, array![2.0, 4.0]);
}

#[test]
fn an_ndarray_result_has_the_plans_strides_or_says_why_not() {
    #[gpu_jit(run = Array4<f32>)]
    fn convolve(g: &Graph, x: &Array4<f32>) -> Value {
        g.input(x).conv2d(g.eye(2, DType::F32).reshape([2, 2, 1, 1]), Conv::new())
    }
    #[gpu_jit(run = Array2<f32>)]
    fn same(g: &Graph, x: &ArrayD<impl gpu_jit::Element>) -> Value {
        g.input(x)
    }
    cpu();
    let x =
        Array::from_shape_fn((1, 2, 3, 2), |(_, h, w, c)| (100 * c + 10 * h + w) as f32).permuted_axes([0, 3, 1, 2]);
    let y = convolve(&x).unwrap();
    assert_eq!((&y, &y.strides()[1..]), (&x, &x.strides()[1..]));
    refused(same(&ArrayD::<f32>::zeros(vec![2])), &["result of `same`", "f32[2]"]);
    refused(same(&ArrayD::<i32>::zeros(vec![2, 2])), &["result of `same`", "i32", "f32"]);
}
