//! What is computed from constants is kept, shared, never stale, and freed with them.

use gpu_jit::prelude::*;
use gpu_jit_tests::{cpu, devices};

use crate::{HEAP, floats, read};

/// `cumsum` is a step of its own, so the first of them only feeds the second.
#[gpu_jit]
fn shifted(g: &Graph, x: &Tensor, a: &Tensor, b: &Tensor, scale: f32) -> [Value; 4] {
    let [x, a, b] = [x, a, b].map(|tensor| g.input(tensor));
    [x, a, b, x * scale + (a.cumsum(0) + b).cumsum(0)]
}

#[test]
fn a_folded_constant_follows_every_change_to_its_sources() {
    for device in devices() {
        let constant = |data: &[f32]| floats(data, [data.len()], &device).constant();
        let (x, mut a, mut b) = (floats(&[0.0; 2], [2], &device), constant(&[1.0, 2.0]), constant(&[10.0, 20.0]));
        let (plan, _) = shifted(&x, &a, &b, 2.0).unwrap();
        assert_eq!(plan.kernel_count(), 1, "{plan}");
        let run = |a: &Tensor, b: &Tensor| read(&plan.launch([&x, a, b]).unwrap()[0]);
        assert_eq!(run(&a, &b), [11.0, 34.0]);
        assert_eq!(run(&b, &a), [11.0, 43.0]);
        a.copy_from_slice(&[3f32, 4.0]).unwrap();
        assert_eq!(run(&a, &b), [13.0, 40.0]);
        b.copy_from_slice(&[0f32; 2]).unwrap();
        assert_eq!(run(&a, &b), [3.0, 10.0]);
        let long = constant(&[1.0, 2.0, 3.0]);
        assert_eq!(run(&long.narrow(0, 0, 2).unwrap(), &b), [1.0, 4.0]);
        assert_eq!(run(&long.narrow(0, 1, 2).unwrap(), &b), [2.0, 7.0]);
        // Another plan writes a source, and then new tensors come where old ones were.
        let (writer, [x_id, a_id, b_id, y_id]) = shifted(&x, &b, &b, 3.0).unwrap();
        let ones = floats(&[1.0; 2], [2], &device);
        assert_eq!(run(&a, &b), [3.0, 10.0]);
        writer.bind().input(x_id, &ones).input(a_id, &b).input(b_id, &b).output(y_id, &mut a).execute().unwrap();
        assert_eq!(run(&a, &b), [3.0, 9.0]);
        for value in [1.0, 2.0, 3.0] {
            assert_eq!(run(&constant(&[value, 0.0]), &b), [value, 2.0 * value]);
        }
    }
}

#[test]
fn plans_share_one_copy_which_goes_with_its_source() {
    // Small enough to come from the heap, and large enough to stand out in it.
    const COUNT: usize = 25_000;
    let [x, a, b] = [0; 3].map(|_| Tensor::zeros([COUNT], DType::F32, &cpu()).unwrap());
    let (a, mut b) = (a.constant(), b.constant());
    let plans = [2.0, 3.0].map(|scale| shifted(&x, &a, &b, scale).unwrap().0);
    let start = HEAP.get().1;
    let copies = || ((HEAP.get().1 - start) as f64 / (COUNT * 4) as f64).round();
    for _ in 0..3 {
        b.copy_from(&x).unwrap();
        for plan in &plans {
            plan.launch([&x, &a, &b]).unwrap();
            assert_eq!(copies(), 1.0);
        }
    }
    drop((a, b));
    assert_eq!(copies(), -2.0);
}

#[gpu_jit(run, capacity = 2)]
fn scaled(g: &Graph, x: &Tensor, w: &Tensor, scale: f32) -> Value {
    g.input(x) + (g.input(w) * scale).cumsum(0)
}

#[test]
fn a_copy_goes_with_the_last_plan_that_used_it() {
    const COUNT: usize = 25_000;
    let [x, w] = [0; 2].map(|_| floats(&vec![1.0; COUNT], [COUNT], &Device::interpreter()));
    let (w, _) = (w.constant(), cpu());
    let start = HEAP.get().1;
    for scale in (2..14).map(|scale| scale as f32) {
        assert_eq!(read(&scaled(&x, &w, scale).unwrap())[1], 1.0 + 2.0 * scale);
    }
    let copies = (HEAP.get().1 - start) as usize / (COUNT * 4);
    assert!((2..=3).contains(&copies), "{copies}");
}

#[gpu_jit(heur = [A, B])]
fn of_constants(g: &Graph, x: &Tensor, a: &Tensor, b: &Tensor) -> [Value; 4] {
    let [x, a, b] = [x, a, b].map(|tensor| g.input(tensor));
    [x, a, b, x.matmul((a + 1.0).matmul(b.t()).relu().cumsum(1) + a.sum([0, 1]))]
}

/// Engines add scratch memory and packed copies to a step, and a folded step has no workspace.
#[test]
fn every_engine_can_run_a_folded_step_or_read_its_result() {
    for device in devices() {
        let full = |value: f32, shape: [usize; 2]| floats(&vec![value; shape[0] * shape[1]], shape, &device);
        let (x, a, b) = (full(1.0, [5, 8]), full(1.0, [8, 600]).constant(), full(0.5, [3, 600]).constant());
        let (plan, _) = of_constants(&x, &a, &b).unwrap();
        assert_eq!(plan.steps().iter().filter(|step| step.kernel_count() > 0).count(), 1, "{plan}");
        let expected = [1.0, 2.0, 3.0].map(|column| 8.0 * (600.0 * column + 4800.0)).repeat(5);
        for (at, step) in plan.steps().iter().enumerate() {
            let mut engines = std::collections::HashSet::new();
            for (index, each) in step.candidates().iter().enumerate().filter(|(_, each)| each.refusal().is_none()) {
                if engines.insert((each.engine(), each.workspace_size() > 0)) {
                    let picked = plan.pick(at, index).unwrap();
                    assert_eq!(read(&picked.launch([&x, &a, &b]).unwrap()[0]), expected, "{picked}");
                }
            }
        }
    }
}

#[gpu_jit(run)]
fn decay(g: &Graph, w: &mut Tensor) {
    let w = g.input(w);
    g.update(w, w * 0.5);
}

#[gpu_jit(run)]
fn linear(g: &Graph, x: &Tensor, w: &Tensor) -> Value {
    g.input(x).matmul(g.input(w).t())
}

#[test]
fn a_packed_weight_follows_an_update_in_place() {
    for device in devices() {
        let (x, mut w) =
            (floats(&[1.0; 16 * 64], [16, 64], &device), floats(&[1.0; 48 * 64], [48, 64], &device).constant());
        for expected in [64.0, 32.0, 16.0] {
            assert_eq!(read(&linear(&x, &w).unwrap()), [expected; 16 * 48]);
            decay(&mut w).unwrap();
        }
    }
}
