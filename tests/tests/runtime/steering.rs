//! Listing, picking, filtering and timing candidates.

use gpu_jit::prelude::*;
use gpu_jit::{Candidate, Timing};
use gpu_jit_tests::{cpu, devices};

use crate::{floats, graph, read, refused, two_layers, two_layers_case};

#[test]
fn every_candidate_can_be_picked_and_is_right() {
    for device in devices() {
        let (plan, _) = two_layers(9, &device, &Options::new().heur([Heur::A, Heur::B]));
        let (([x, w], expected), step) = (two_layers_case(9, 2.0, &device), &plan.steps()[0]);
        assert!(step.candidates().len() > 1, "{plan:#}");
        for (index, candidate) in step.candidates().iter().enumerate() {
            assert!(format!("{plan:#}").contains(&candidate.to_string()));
            if let Some(reason) = candidate.refusal() {
                refused(plan.pick(0, index), &[reason]);
                continue;
            }
            let picked = plan.pick(0, index).unwrap();
            assert_eq!(picked.steps()[0].chosen_index(), index);
            assert_eq!(picked.steps()[1].chosen_index(), plan.steps()[1].chosen_index());
            assert_eq!(read(&picked.launch([&x, &w]).unwrap()[0]), expected, "{picked}");
        }
        refused(plan.pick(99, 0), &["no step 99"]);
        refused(plan.pick(0, 99), &["no candidate 99"]);
    }
}

#[test]
fn filters_add_up_and_leave_their_reason() {
    let (plan, _) = two_layers(9, &cpu(), &Options::new());
    let (([x, w], expected), first) = (two_layers_case(9, 2.0, &cpu()), plan.steps()[0].chosen().engine());
    let other = plan.filter(|candidate| candidate.engine() != first).unwrap();
    let lean = other.filter(|candidate| candidate.workspace_size() == 0 && candidate.is_deterministic()).unwrap();
    assert!(lean.steps().iter().all(|step| step.chosen().engine() != first && step.chosen().workspace_size() == 0));
    assert!(lean.to_string().contains("refused: a filter left it out"), "{lean}");
    assert_eq!(read(&lean.launch([&x, &w]).unwrap()[0]), expected);
    refused(plan.filter(|_| false), &["no engine can run step 0", "filter"]);
}

#[test]
fn autotune_keeps_the_fastest_times_equal_steps_once_and_leaves_state_alone() {
    let g = graph(&cpu());
    let [x, w] = ["x", "w"].map(|name| g.tensor(name, [32, 32], [32, 1]));
    g.update(x, (0..4).fold(x + 1.0, |h, _| h.matmul(w).relu()).amax([0]));
    let (plan, [x_id, w_id]) = g.build([x, w], &Options::new().heur([Heur::B]).autotune(true)).unwrap();
    let times = |step: &gpu_jit::Step| step.candidates().iter().filter_map(Candidate::time_ms).collect::<Vec<_>>();
    let products: Vec<_> = plan.steps().iter().filter(|step| step.name().contains("matmul")).collect();
    for step in &products {
        let fastest = times(step).into_iter().reduce(f64::min).unwrap();
        assert!(times(step).len() > 1 && step.chosen().time_ms().unwrap() * 0.98 <= fastest, "{plan:#}");
    }
    assert_eq!(times(products[1]), times(products[2]));
    let (mut x, w) = (floats(&[1.0; 1024], [32, 32], &cpu()), floats(&[1.0 / 32.0; 1024], [32, 32], &cpu()));
    plan.bind().input(x_id, &mut x).input(w_id, &w).execute().unwrap();
    assert_eq!(read(&x), [2.0; 1024]);
}

#[gpu_jit(heur = B, autotune, dynamic)]
fn product(g: &Graph, x: &Tensor, w: &Tensor) -> [Value; 3] {
    let [x, w] = [x, w].map(|tensor| g.input(tensor));
    [x, w, x.narrow(1, 0, 3).matmul(w)]
}

#[test]
fn autotune_finds_nominal_sizes_that_meet_the_guards() {
    let (x, w) = (floats(&[1.0; 8], [2, 4], &cpu()), floats(&[1.0; 6], [3, 2], &cpu()));
    let (plan, _) = product(&x, &w).unwrap();
    assert!(plan.steps()[0].chosen().time_ms().is_some(), "{plan:#}");
    assert_eq!(read(&plan.launch([&x, &w]).unwrap()[0]), [3.0; 4]);
}

#[test]
fn a_profile_has_a_time_for_each_repeat_and_counts_each_steps_work() {
    for device in devices() {
        let (plan, [x_id, w_id, y_id]) = two_layers(16, &device, &Options::new());
        let (([x, w], expected), mut y) = (two_layers_case(16, 1.0, &device), plan.empty(y_id).unwrap());
        let mut bound = plan.bind().input(x_id, &x).input(w_id, &w).output(y_id, &mut y).prepare().unwrap();
        let times = bound.profile(Timing::default()).unwrap();
        assert!(times.len() == 10 && times.iter().all(|&ms| ms > 0.0), "{times:?}");
        refused(bound.profile(Timing { number: 0, ..Timing::default() }), &["at least 1"]);
        let profile = bound.profile_steps(Timing { warmup: 0, number: 1, repeat: 1 }).unwrap();
        let work: Vec<_> = profile.steps.iter().map(|step| (step.bytes, step.flops)).collect();
        assert_eq!(work, [(3 * 16 * 16 * 4, 2 * 16 * 16 * 16); 2]);
        assert_eq!(profile.to_string().lines().count(), 4);
        assert_eq!(bound.to_vec::<f32>(y_id).unwrap(), expected);
    }
}
