//! What a plan checks when it binds, and executing many times.

use gpu_jit::prelude::*;
use gpu_jit::{Argument, Binding, ErrorKind, Runtime, TensorRef};
use gpu_jit_tests::{cpu, devices};

use crate::{HEAP, floats, graph, read, refused, two_layers, two_layers_case};

#[test]
fn a_wrong_binding_names_the_tensor_and_writes_nothing() {
    for device in devices() {
        let (plan, [x_id, w_id, y_id]) = two_layers(2, &device, &Options::new());
        let (([x, w], expected), mut y) = (two_layers_case(2, 1.0, &device), floats(&[9.0; 4], [2, 2], &device));
        let g = graph(&device);
        let many = ["a", "b", "c"].map(|name| g.tensor(name, [1], [1]));
        let (_, [.., unknown]) = g.build(many, &Options::new()).unwrap();
        let elsewhere = x.to_device(&if device == cpu() { Device::interpreter() } else { cpu() }).unwrap();
        let (short, ints, turned) =
            (x.narrow(0, 0, 1).unwrap(), Tensor::zeros([2, 2], DType::I32, &device).unwrap(), x.t());
        type Case<'a> = (&'a [(Uid, &'a Tensor)], &'a [&'a str]);
        let cases: [Case<'_>; 8] = [
            (&[], &["plan `two_layers`", "input `x` is not bound"]),
            (&[(x_id, &x), (x_id, &x)], &["input `x` is bound twice"]),
            (&[(x_id, &x), (unknown, &x)], &["input 2", "another plan"]),
            (&[(x_id, &x), (y_id, &x)], &["output `y` is not one of its inputs"]),
            (&[(x_id, &short)], &["input `x` must be f32[2, 2]", "is f32[1, 2]"]),
            (&[(x_id, &ints)], &["input `x`", "is i32[2, 2]"]),
            (&[(x_id, &turned)], &["input `x`", "strides [1, 2]"]),
            (&[(x_id, &elsewhere)], &["input `x`", &format!("but is f32[2, 2] on {}", elsewhere.device())]),
        ];
        for (inputs, words) in cases {
            // A call that passes comes first, so that the plan has something to remember.
            assert_eq!(read(&plan.launch([&x, &w]).unwrap()[0]), expected);
            let binding = inputs.iter().fold(plan.bind(), |binding, &(uid, tensor)| binding.input(uid, tensor));
            refused(binding.input(w_id, &w).output(y_id, &mut y).execute(), words);
        }
        let bind = || plan.bind().input(x_id, &x).input(w_id, &w);
        refused(bind().execute(), &["output `y` is not bound"]);
        refused(bind().output(y_id, &y).execute(), &["output `y`", "&mut"]);
        refused(bind().output(y_id, &mut y.clone()).execute(), &["output `y`", "only handle"]);
        refused(bind().output(y_id, &mut short.copy().unwrap()).execute(), &["output `y` must be f32[2, 2]"]);
        refused(bind().scalar(y_id, 1).execute(), &["not one of its scalars"]);
        refused(plan.empty(x_id), &["input `x` is not one of its outputs"]);
        assert_eq!(read(&y), [9.0; 4]);
    }
}

#[test]
fn foreign_memory_binds_unless_it_overlaps_what_is_written() {
    let device = cpu();
    let (plan, [x_id, w_id, y_id]) = two_layers(2, &device, &Options::new());
    let mut memory = [1f32; 8];
    let start = memory.as_mut_ptr();
    // SAFETY: each loan lies within the array, which nothing else uses meanwhile.
    let lend = |at: usize| unsafe { TensorRef::from_raw(start.add(at).cast(), &[2, 2], &[2, 1], DType::F32, &device) };
    // SAFETY: as above.
    let output = |at: usize| unsafe { lend(at).unwrap().writable() };
    let bind = || plan.bind().input(x_id, lend(0).unwrap()).input(w_id, lend(0).unwrap());
    refused(bind().output(y_id, output(3)).execute(), &["output `y` overlaps input"]);
    bind().output(y_id, output(4)).execute().unwrap();
    // SAFETY: it is refused before any use.
    refused(unsafe { TensorRef::from_raw(start.byte_add(1).cast(), &[1], &[1], DType::F32, &device) }, &["aligned"]);
    assert_eq!(memory, [1.0, 1.0, 1.0, 1.0, 4.0, 4.0, 4.0, 4.0]);
}

#[test]
fn the_callers_workspace_is_checked_and_used() {
    for device in devices() {
        let (plan, [x_id, w_id, _]) = two_layers(8, &device, &Options::new());
        let (([x, w], expected), size) = (two_layers_case(8, 1.0, &device), plan.workspace_size().unwrap());
        let bytes = |count| Tensor::zeros([count], DType::U8, &device).unwrap();
        let bind = || plan.bind().input(x_id, &x).input(w_id, &w);
        refused(bind().workspace(&mut bytes(size - 1)).run(), &[&format!("must have {size} bytes")]);
        let mut unaligned = bytes(size + 1).narrow(0, 1, size).unwrap();
        refused(bind().workspace(&mut unaligned).run(), &["aligned to 256"]);
        refused(bind().workspace(&mut Tensor::zeros([size], DType::Bool, &device).unwrap()).run(), &["of numbers"]);
        let mut scratch = bytes(size);
        assert_eq!(read(&bind().workspace(&mut scratch).run().unwrap()[0]), expected);
        assert!(scratch.to_vec::<u8>().unwrap().iter().any(|&byte| byte != 0));
    }
}

#[gpu_jit(dynamic)]
fn gram(g: &Graph, x: &Tensor) -> [Value; 2] {
    let x = g.input(x);
    [x, x.matmul(x.t()).relu().matmul(x)]
}

#[test]
fn one_plan_sizes_its_outputs_and_workspace_at_each_call() {
    for device in devices() {
        let (plan, [x_id, y_id]) = gram(&floats(&[1.0; 6], [2, 3], &device)).unwrap();
        refused(plan.empty(y_id), &["dynamic"]);
        refused(plan.workspace_size(), &["dynamic"]);
        for (rows, columns) in [(2, 3), (40, 5), (3, 2)] {
            let x = floats(&vec![1.0; rows * columns], [rows, columns], &device);
            let mut binding: Binding<'_> = plan.bind().input(x_id, &x);
            assert!(binding.workspace_size().unwrap() >= rows * rows * 4);
            let mut y = binding.empty(y_id).unwrap();
            binding.output(y_id, &mut y).execute().unwrap();
            assert_eq!(read(&y), vec![(rows * columns) as f32; rows * columns]);
        }
    }
}

#[gpu_jit]
fn record(g: &Graph, log: &mut Tensor, x: &Tensor, at: Runtime<usize>) -> [Value; 4] {
    let (log, x, at) = (g.input(log), g.input(x), g.scalar(at));
    g.update(log.narrow(0, at, 1), x + at);
    [log, x, at, log.sum([0])]
}

#[test]
fn a_bound_plan_takes_new_scalars_and_inputs_and_allocates_nothing() {
    for device in devices() {
        let (mut log, x, other) =
            (floats(&[0.0; 4], [4], &device), floats(&[10.0], [1], &device), floats(&[20.0], [1], &device));
        let (plan, [log_id, x_id, at_id, sum_id]) = record(&mut log, &x, Runtime(0)).unwrap();
        let mut sum = plan.empty(sum_id).unwrap();
        refused(plan.bind().input(log_id, &log).input(x_id, &x).scalar(at_id, 0).run(), &["`log`", "&mut"]);
        refused(plan.bind().input(log_id, &mut log).input(x_id, &x).run(), &["`at` is not bound"]);
        let binding = plan.bind().input(log_id, &mut log).input(x_id, &x).scalar(at_id, 0).output(sum_id, &mut sum);
        let mut bound = binding.prepare().unwrap();
        bound.execute().unwrap();
        let before = HEAP.get().0;
        bound.set_input(x_id, &other).unwrap();
        for at in [1, 3] {
            bound.set_scalar(at_id, at).unwrap();
            bound.execute().unwrap();
        }
        let allocations = HEAP.get().0 - before;
        assert!(allocations == 0 || device == Device::interpreter(), "{allocations} on {device}");
        refused(bound.set_scalar(at_id, 0.5), &["`at`", "0.5"]);
        for at in [4, -1, i64::MAX] {
            bound.set_scalar(at_id, at).unwrap();
            refused(bound.execute(), &["plan `"]);
        }
        assert_eq!(bound.to_vec::<f32>(sum_id).unwrap(), [54.0]);
        drop(bound);
        assert_eq!(read(&log), [10.0, 21.0, 0.0, 23.0]);
    }
}

#[test]
fn a_bound_plan_with_packed_weights_a_workspace_and_many_threads_allocates_nothing() {
    let (x, w) = (floats(&[1.0; 96 * 96], [96, 96], &cpu()), floats(&[1.0; 96 * 96], [96, 96], &cpu()).constant());
    let g = graph(&cpu());
    let [x_in, w_in] = [&x, &w].map(|tensor| g.input(tensor));
    let y = x_in.matmul(w_in).softmax(-1).cumsum(1).matmul(w_in).reshape([1, 1, 96, 96]);
    let (plan, [x_id, w_id, y_id]) =
        g.build([x_in, w_in, y.scaled_dot_product_attention(y, y, Attention::new())], &Options::new()).unwrap();
    let mut y = plan.empty(y_id).unwrap();
    let mut bound = plan.bind().input(x_id, &x).input(w_id, &w).output(y_id, &mut y).prepare().unwrap();
    // Each thread makes its own scratch memory when it first takes a part in a step.
    let allocations = (0..20).map(|_| {
        let before = HEAP.get().0;
        bound.execute().unwrap();
        HEAP.get().0 - before
    });
    assert_eq!(allocations.min(), Some(0), "{plan}");
    assert!(bound.to_vec::<f32>(y_id).unwrap().iter().all(|y| (y - 48.5).abs() < 1e-3));
}

#[gpu_jit(run, dynamic)]
fn outer(g: &Graph, x: &Tensor) -> Value {
    g.input(x).unsqueeze(1) + g.input(x)
}

#[gpu_jit(run, dynamic)]
fn outer_total(g: &Graph, x: &Tensor) -> Value {
    (g.input(x).unsqueeze(1) + g.input(x)).cumsum(1).sum([0, 1])
}

#[test]
fn an_output_or_a_workspace_that_is_too_large_is_an_error_that_the_plan_survives() {
    for device in devices() {
        let ones = |count: usize| floats(&[1.0], [1], &device).expand([count]).unwrap();
        for function in [outer, outer_total] {
            assert_eq!(function(&ones(1 << 23)).unwrap_err().kind(), ErrorKind::OutOfMemory);
            refused(function(&ones(1 << 40)), &["plan `outer"]);
        }
        assert_eq!(
            (read(&outer(&ones(2)).unwrap()), read(&outer_total(&ones(2)).unwrap())),
            (vec![2.0; 4], vec![12.0])
        );
    }
}

#[test]
fn an_output_whose_elements_overlap_is_refused() {
    for device in devices() {
        let (plan, [x_id, w_id, y_id]) = two_layers(2, &device, &Options::new());
        let ([x, w], _) = two_layers_case(2, 1.0, &device);
        let mut y = floats(&[9.0; 2], [2], &device).expand([2, 2]).unwrap();
        refused(plan.bind().input(x_id, &x).input(w_id, &w).output(y_id, &mut y).execute(), &["output `y`", "[0, 1]"]);
        let mut log = floats(&[9.0], [1], &device).expand([4]).unwrap();
        let one = floats(&[1.0], [1], &device);
        let planned = record(&mut log, &one, Runtime(0));
        refused(
            planned.and_then(|(plan, _)| plan.launch([(&mut log).into(), Argument::from(&one), 0.into()])),
            &["overlap"],
        );
        assert_eq!((read(&y), read(&log)), (vec![9.0; 4], vec![9.0; 4]));
    }
}

#[gpu_jit(run)]
fn truths(g: &Graph, flags: &Tensor) -> [Value; 5] {
    let flags = g.input(flags);
    let count = |flags: Value| flags.to_dtype(DType::F32).sum([0]);
    let shifted = flags.flip([0]);
    [
        count(flags),
        count(!flags),
        count(flags & shifted),
        count(flags.eq(shifted)),
        flags.cumsum(0).amax([0]).to_dtype(DType::F32),
    ]
}

#[test]
fn kernels_read_any_byte_but_zero_as_true() {
    for device in devices() {
        let flags = Tensor::from_bytes(&[2, 0, 255, 128, 0, 1].repeat(11), [66], DType::Bool, &device).unwrap();
        assert_eq!(truths(&flags).unwrap().map(|total| read(&total)[0]), [44.0, 22.0, 44.0, 66.0, 44.0], "{device}");
    }
}
