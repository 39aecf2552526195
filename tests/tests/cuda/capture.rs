//! Inside the caller's own capture of a CUDA graph. A capture can spoil other tests' calls, so each runs alone.

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;

use crate::streams::adopting;
use crate::*;

/// In the mode that forbids most.
fn capture(stream: &Arc<CudaStream>, work: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    work();
    stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap()
}

fn replay(graph: &CudaGraph, stream: &CudaStream) {
    graph.launch().unwrap();
    stream.synchronize().unwrap();
}

#[test]
fn a_captured_plan_is_plain_launches_and_outlives_its_plan_and_workspace() {
    let Some(device) = cuda() else { return };
    alone("", &[], || {
        let (chain, (own, stream)) = (Chain::new(32, &device), new_stream());
        let (x, mut y) = (chain.input(1), chain.output());
        (0..3).for_each(|_| chain.bind(&x, 0).output(chain.y_id, &mut y).stream(stream).execute().unwrap());
        // Its upload is still in flight when the capture starts.
        let x = chain.input(7);
        let graph = capture(&own, || {
            let execute = || chain.bind(&x, 2).output(chain.y_id, &mut y).stream(stream).execute().unwrap();
            let calls = Calls::of(&device, execute);
            calls.expect("cuLaunchKernel", 4).expect("cublasLtMatmul", 1).expect("cuGraphLaunch", 0);
        });
        replay(&graph, &own);
        check(&y, 7, 2);

        y.copy_from_slice(&[0_f32; 1024]).unwrap();
        drop((chain, x));
        let larger = Chain::new(48, &device);
        let other = larger.bind(&larger.input(0), 1).stream(stream).run().unwrap();
        device.synchronize().unwrap();
        replay(&graph, &own);
        check(&y, 7, 2);
        check(&other[0], 0, 1);

        // What the graph held goes with it.
        drop(graph);
        if shim::is_shim(&device) {
            let calls = shim::record(|| (0..2).for_each(|_| device.synchronize().unwrap()));
            assert!(calls.iter().any(|call| call.0 == "cuModuleUnload"));
        }
    });
}

#[test]
fn a_plan_can_be_built_and_allocate_within_a_capture_of_the_devices_stream() {
    adopting(
        "",
        |context| context.new_stream().unwrap(),
        |device, own| {
            let (chain, mut outputs) = (Chain::new(32, device), Vec::new());
            let x = chain.input(3);
            let graph = capture(own, || {
                let (plan, ids) =
                    (chain.plan.filter(|it| it.engine() == "generated").unwrap(), [chain.x_id, chain.w_id]);
                outputs = plan.bind().input(ids[0], &x).input(ids[1], &chain.w).scalar(chain.t_id, 4.0).run().unwrap();
                refused(x.to_vec::<f32>(), &["captured"]);
                refused(device.synchronize(), &["captured"]);
            });
            device.synchronize().unwrap();
            replay(&graph, own);
            check(&outputs[0], 3, 4);
        },
    );
}

#[test]
fn work_on_another_thread_does_not_spoil_a_capture() {
    let Some(device) = cuda() else { return };
    alone("", &[], || {
        let (chain, (own, stream)) = (Chain::new(32, &device), new_stream());
        let (x, mut y) = (chain.input(1), chain.output());
        let graph = capture(&own, || {
            chain.bind(&x, 2).output(chain.y_id, &mut y).stream(stream).execute().unwrap();
            let others = || (0..4).for_each(|t| check(&Chain::new(32, &device).run(5, t), 5, t));
            thread::scope(|scope| scope.spawn(others).join().unwrap());
        });
        replay(&graph, &own);
        check(&y, 1, 2);
    });
}
