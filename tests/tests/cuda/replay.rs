//! Plans of many steps as CUDA graphs, and what a launch costs the host.

use gpu_jit_tests::HEAP;

use crate::*;

#[test]
fn a_bound_plan_replays_as_one_graph_with_new_scalars_and_inputs() {
    let Some(device) = cuda() else { return };
    let chain = Chain::new(32, &device);
    let (x, other, mut y) = (chain.input(0), chain.input(9), chain.output());
    let mut bound = chain.bind(&x, 0).output(chain.y_id, &mut y).prepare().unwrap();
    Calls::of(&device, || bound.execute().unwrap()).expect("cuLaunchKernel", 4).expect_no_wait();
    Calls::of(&device, || bound.execute().unwrap()).expect("cuGraphLaunch", 1).expect_no_wait();
    Calls::of(&device, || bound.execute().unwrap()).expect("cuGraphExecKernelNodeSetParams", 0);
    for t in 1..4 {
        bound.set_scalar(chain.t_id, t as f32).unwrap();
        let calls = Calls::of(&device, || bound.execute().unwrap());
        calls.expect("cuGraphLaunch", 1).expect("cuGraphExecKernelNodeSetParams", 1).expect_no_wait();
        calls.expect("cuLaunchKernel", 0).expect("cublasLtMatmul", 0).expect("cuMemAllocAsync", 0);
        assert_eq!(bound.to_vec::<f32>(chain.y_id).unwrap()[1], (6 + 5 * t) as f32);
    }
    let before = HEAP.get().0;
    bound.set_input(chain.x_id, &other).unwrap();
    bound.set_scalar(chain.t_id, 8.0).unwrap();
    bound.execute().unwrap();
    assert_eq!(HEAP.get().0, before);
    drop(bound);
    check(&y, 9, 8);
}

#[test]
fn a_bound_plan_allocates_nothing_with_many_tensors_or_a_library() {
    let Some(device) = cuda() else { return };
    let ones = Tensor::from_slice(&[f16::ONE; 8 * 32 * 32], [1, 8, 32, 32], &device).unwrap();
    let filters = Tensor::from_slice(&[f16::ONE; 8 * 8 * 3 * 3], [8, 8, 3, 3], &device).unwrap();
    type Body = fn(&[Value]) -> Value;
    let cases: [(Vec<&Tensor>, Body, f32); 3] = [
        (vec![&ones; 40], |all| all.iter().copied().reduce(|sum, x| sum + x).unwrap(), 40.0),
        (vec![&ones; 2], |all| all[0].matmul(all[1]), 32.0),
        (vec![&ones, &filters], |all| all[0].conv2d(all[1], Conv::new()), 72.0),
    ];
    for (tensors, body, expected) in cases {
        let g = Graph::new(&device);
        let inputs: Vec<_> = tensors.iter().map(|&tensor| g.input(tensor)).collect();
        let (plan, (ids, y_id)) = g.build((inputs.clone(), body(&inputs)), &Options::new()).unwrap();
        let mut y = plan.empty(y_id).unwrap();
        let binding = ids.into_iter().zip(tensors).fold(plan.bind(), |binding, (id, x)| binding.input(id, x));
        let mut bound = binding.output(y_id, &mut y).prepare().unwrap();
        (0..2).for_each(|_| bound.execute().unwrap());
        let before = HEAP.get().0;
        bound.execute().unwrap();
        assert_eq!(HEAP.get().0, before, "{plan}");
        assert!(bound.to_vec::<f16>(y_id).unwrap().iter().all(|y| y.to_f32() == expected));
    }
}

#[test]
fn launches_in_flight_keep_their_own_values() {
    let Some(device) = cuda() else { return };
    let chain = Chain::new(32, &device);
    let outputs: Vec<_> = (0..12).map(|t| chain.run(2 * t, t)).collect();
    outputs.iter().enumerate().for_each(|(t, y)| check(y, 2 * t, t));
}

#[test]
fn a_graph_is_right_after_the_workspace_grew_or_its_plan_was_dropped() {
    let Some(device) = cuda() else { return };
    let (small, large, (_, stream)) = (Chain::new(32, &device), Chain::new(48, &device), new_stream());
    let run = |chain: &Chain, t| chain.bind(&chain.input(t), t).stream(stream).run().unwrap().remove(0);
    let mut outputs: Vec<_> = [&small, &small, &small, &large].into_iter().zip(0..).map(|(it, t)| run(it, t)).collect();
    // The first workspace is freed here.
    device.synchronize().unwrap();
    let calls = Calls::of(&device, || outputs.extend((4..7).map(|t| run(&small, t))));
    calls.expect("cuGraphLaunch", 2);
    drop(small);
    outputs.iter().enumerate().for_each(|(t, y)| check(y, t, t));
}

#[test]
fn sixty_four_threads_execute_one_plan() {
    let Some(device) = cuda() else { return };
    let chain = &Chain::new(32, &device);
    thread::scope(|scope| {
        for start in 0..64 {
            scope.spawn(move || {
                let (x, stream) = (chain.input(start), (start % 4 != 0).then(|| new_stream().1));
                let bind = |t| stream.into_iter().fold(chain.bind(&x, t), Binding::stream);
                let outputs: Vec<_> = (0..4).map(|t| bind(t).run().unwrap().remove(0)).collect();
                outputs.iter().enumerate().for_each(|(t, y)| check(y, start, t));
            });
        }
    });
}

#[test]
fn graphs_can_be_turned_off() {
    let Some(device) = cuda() else { return };
    alone("", &[("GPU_JIT_CUDA_GRAPHS", "0".as_ref())], || {
        let chain = Chain::new(32, &device);
        Calls::of(&device, || (0..4).for_each(|t| check(&chain.run(0, t), 0, t))).expect("cuLaunchKernel", 16);
    });
}
