//! Run-time scalars, and updates in place.

use gpu_jit::prelude::*;
use gpu_jit_tests::{cpu, devices};

use crate::{counting, read, refused, traced, traces, vector};

#[test]
fn a_run_time_scalar_is_a_value_a_start_and_a_length() {
    #[gpu_jit(run)]
    fn window(g: &Graph, x: &Tensor, start: Runtime<usize>, length: Runtime<i32>, scale: Runtime<f32>) -> Value {
        traced();
        g.input(x).narrow(0, g.scalar(start), g.scalar(length)) * g.scalar(scale)
    }
    for device in devices() {
        let x = counting([6], &device);
        let call = |start, length, scale| window(&x, Runtime(start), Runtime(length), Runtime(scale));
        assert_eq!(read(call(1, 2, 2.0)), [2.0, 4.0]);
        assert_eq!(read(call(3, 3, -1.0)), [-3.0, -4.0, -5.0]);
        assert_eq!(read(call(5, 1, 0.5)), [2.5]);
        assert_eq!(read(call(6, 0, 1.0)), [0.0; 0]);
        refused(call(4, 3, 1.0), &["narrow", "6"]);
        refused(call(0, -1, 1.0), &["`length` is -1"]);
        refused(call(usize::MAX, 2, 1.0), &["narrow"]);
        assert_eq!(traces(), 1);
    }
}

#[test]
fn scalars_are_told_apart_by_identity_and_not_by_value() {
    #[gpu_jit(run)]
    fn digits(g: &Graph, _on: &Device, tens: Runtime<f32>, ones: Runtime<f32>) -> Value {
        (g.scalar(tens) * 10.0 + g.scalar(ones)).to_dtype(DType::F32)
    }
    for device in devices() {
        let one = Runtime(1.0);
        let pairs = [(one, one), (Runtime(2.0), Runtime(2.0)), (Runtime(3.0), Runtime(4.0))];
        assert_eq!(pairs.map(|(tens, ones)| read(digits(&device, tens, ones))), [[11.0], [22.0], [34.0]]);
    }
}

#[test]
fn without_run_a_scalar_is_bound_by_its_uid() {
    #[gpu_jit]
    fn scaled(g: &Graph, x: &Tensor, by: Runtime<f32>) -> [Value; 3] {
        let (x, by) = (g.input(x), g.scalar(by));
        [x, by, x * by]
    }
    let x = vector(&[2.0], &cpu());
    let (plan, [x_id, by_id, _]) = scaled(&x, Runtime(0.0)).unwrap();
    assert_eq!(read(plan.bind().input(x_id, &x).scalar(by_id, 4.0).run().map(|mut all| all.remove(0))), [8.0]);
}

#[test]
fn a_body_can_neither_read_nor_make_a_run_time_scalar() {
    #[gpu_jit(run)]
    fn reads(g: &Graph, x: &Tensor, count: Runtime<usize>) -> Value {
        g.input(x) * Dim::from(g.scalar(count)).get().unwrap_or(1) as i64
    }
    #[gpu_jit(run)]
    fn makes(g: &Graph, x: &Tensor) -> Value {
        g.input(x) * g.scalar(Runtime(2.0))
    }
    refused(reads(&counting([2], &cpu()), Runtime(2)), &["state.rs", "cannot be read as a number"]);
    refused(makes(&counting([2], &cpu())), &["`Runtime` is not among the arguments"]);
}

#[derive(CacheKey)]
struct History {
    rows: Vec<Tensor>,
}

impl History {
    /// Gives the sums of the rows up to `at`, before and after that one is written.
    #[gpu_jit(run)]
    fn append(&mut self, g: &Graph, row: &Tensor, at: Runtime<i64>) -> (Value, Value) {
        traced();
        let (rows, at) = (g.input(&self.rows[0]), Dim::from(g.scalar(at)));
        let before = rows.narrow(0, 0, at + 1).sum([0]);
        g.update(rows.narrow(0, at, 1), g.input(row));
        (before, rows.narrow(0, 0, at + 1).sum([0]))
    }
}

#[test]
fn an_update_is_ordered_against_reads_and_checks_its_position() {
    for device in devices() {
        let (mut history, row) = (History { rows: vec![counting([3, 2], &device)] }, vector(&[10.0, 20.0], &device));
        let mut append = |at| history.append(&row, Runtime(at)).map(|(old, new)| [read(Ok(old)), read(Ok(new))]);
        assert_eq!(append(0).unwrap(), [[0.0, 1.0], [10.0, 20.0]]);
        assert_eq!(append(2).unwrap(), [[16.0, 28.0], [22.0, 43.0]]);
        refused(append(3), &["narrow", "3"]);
        refused(append(-5), &["`at` is -5"]);
        assert_eq!((read(Ok(history.rows.remove(0))), traces()), (vec![10.0, 20.0, 2.0, 3.0, 10.0, 20.0], 1));
    }
}

#[gpu_jit(run)]
fn put(g: &Graph, cache: &mut Tensor, row: &Tensor, at: Runtime<usize>) {
    g.update(g.input(cache).narrow(0, g.scalar(at), 1), g.input(row));
}

#[test]
fn updating_a_slice_copies_nothing_else() {
    let (mut cache, row) = (counting([1000, 2], &cpu()), vector(&[-1.0, -2.0], &cpu()));
    let address = cache.as_slice::<f32>().unwrap().as_ptr();
    put(&mut cache, &row, Runtime(1)).unwrap();
    let after = cache.as_slice::<f32>().unwrap();
    assert_eq!((after.as_ptr(), &after[..5]), (address, &[0.0, 1.0, -1.0, -2.0, 4.0][..]));
    for plan in gpu_jit::cache::find("state::put").unwrap().plans() {
        assert_eq!((plan.kernel_count(), plan.workspace_size().unwrap()), (1, 0), "{plan}");
    }
}

#[test]
fn a_tensor_that_is_written_must_be_its_storages_only_handle() {
    for device in devices() {
        let mut cache = counting([2, 2], &device);
        let row = cache.narrow(0, 1, 1).unwrap();
        refused(put(&mut cache, &row, Runtime(0)), &["`cache`", "only handle"]);
        assert_eq!(read(cache.copy()), [0.0, 1.0, 2.0, 3.0]);
        let row = [row].map(|view| view.copy().unwrap());
        put(&mut cache, &row[0], Runtime(0)).unwrap();
        assert_eq!(read(Ok(cache)), [2.0, 3.0, 2.0, 3.0]);
    }
}

#[test]
fn only_a_tensor_that_was_reached_through_mut_is_updated() {
    #[gpu_jit(run)]
    fn shared(g: &Graph, x: &Tensor) {
        g.update(g.input(x), 0.0);
    }
    #[gpu_jit(run)]
    fn owned(g: &Graph, x: Tensor) -> Value {
        g.update(g.input(&x), 0.0);
        g.input(&x)
    }
    let x = vector(&[1.0], &cpu());
    refused(shared(&x), &["`x`", "&mut"]);
    refused(owned(x.clone()), &["`x`", "only handle"]);
    assert_eq!(read(Ok(x)), [1.0]);
}

#[test]
fn a_key_function_and_a_dyn_pass_on_the_right_to_write() {
    fn key(x: &mut Tensor) -> Dyn<&mut Tensor> {
        Dyn::new(x, [0])
    }
    #[gpu_jit(run, key = key)]
    fn double(g: &Graph, x: &mut Tensor) {
        traced();
        g.update(g.input(x), g.input(x) * 2.0);
    }
    for device in devices() {
        for size in [2, 3] {
            let mut x = counting([size], &device);
            double(&mut x).unwrap();
            assert_eq!(read(Ok(x)), [0.0, 2.0, 4.0][..size]);
        }
        assert_eq!(traces(), 1);
    }
}

/// A key does not say whether its tensors were lent for writing.
#[test]
fn a_plan_that_writes_refuses_a_shared_borrow_with_the_same_key() {
    enum Either<'a> {
        Shared(&'a Tensor),
        Mutable(&'a mut Tensor),
    }
    impl CacheKey for Either<'_> {
        fn key<'a>(&'a self, _: &mut gpu_jit::KeyWriter<'a>) {}

        fn key_mut<'a>(&'a mut self, key: &mut gpu_jit::KeyWriter<'a>) {
            match self {
                Self::Shared(tensor) => key.field("tensor", tensor),
                Self::Mutable(tensor) => key.field_mut("tensor", tensor),
            }
        }
    }
    #[gpu_jit(run)]
    fn zero(g: &Graph, either: Either) {
        if let Either::Mutable(x) = &either {
            g.update(g.input(x), 0.0);
        }
    }
    zero(Either::Mutable(&mut vector(&[1.0], &cpu()))).unwrap();
    let x = vector(&[1.0], &cpu());
    refused(zero(Either::Shared(&x)), &["&mut"]);
    assert_eq!(read(Ok(x)), [1.0]);
}
