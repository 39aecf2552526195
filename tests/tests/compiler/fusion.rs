//! What the passes promise: few kernels, little scratch memory, and one program for every size.

use gpu_jit::prelude::*;
use gpu_jit::{Plan, Step};
use gpu_jit_tests::{Tolerance, assert_close, devices, tensor, uniform, values};

use crate::{filled, run, try_run};

fn random(seed: u64, shape: &[usize], device: &Device) -> Tensor {
    tensor(&uniform(seed, shape.iter().product()), shape, DType::F32, device)
}

#[track_caller]
fn assert_one_kernel(plan: &Plan) {
    assert_eq!((plan.kernel_count(), plan.workspace_size().unwrap()), (1, 0), "{plan}");
}

/// Applies `f` to each row of a tensor.
fn by_rows(x: &Tensor, f: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    values(x).chunks(x.shape()[x.rank() - 1]).flat_map(f).collect()
}

#[test]
fn pointwise_work_and_views_are_one_kernel() {
    for device in devices() {
        let (x, y) = (random(1, &[6, 20], &device), random(2, &[10, 3], &device));
        let (plan, [a, b]) = run([&x, &y], |[x, y]| {
            let viewed = x.narrow(1, 5, 10).t().reshape((10, 3, 2)).select(2, 1).flip([0]);
            let a = (viewed * y).exp() + 1;
            [a, a.gt(2).where_(a, -y).to_dtype(DType::F64)]
        });
        assert_one_kernel(&plan);
        let (x, y) = (values(&x), values(&y));
        let expected: Vec<_> = (0..30).map(|i| (x[(i % 3 * 2 + 1) * 20 + 14 - i / 3] * y[i]).exp() + 1.0).collect();
        assert_close(&a, &expected);
        let chosen: Vec<_> = expected.iter().zip(&y).map(|(&a, &y)| if a > 2.0 { a } else { -y }).collect();
        Tolerance::of(DType::F32).check(&b, &chosen);
    }
}

#[test]
fn a_hand_written_softmax_is_one_kernel() {
    for device in devices() {
        let x = random(1, &[4, 9, 50], &device);
        let (plan, [y]) = run([&x], |[x]| {
            let powers = (x * 3 - (x * 3).amax(keepdim([-1]))).exp();
            [powers / powers.sum(keepdim([-1]))]
        });
        assert_one_kernel(&plan);
        let total = |row: &[f64]| row.iter().map(|x| (3.0 * x).exp()).sum::<f64>();
        assert_close(&y, &by_rows(&x, |row| row.iter().map(|x| (3.0 * x).exp() / total(row)).collect()));
    }
}

#[test]
fn a_hand_written_norm_is_one_kernel_with_all_its_outputs() {
    for device in devices() {
        let (x, residual) = (random(1, &[36, 50], &device), random(2, &[36, 50], &device));
        let (plan, [h, mean, y]) = run([&x, &residual], |[x, residual]| {
            // The rows are the same rows, however they are viewed.
            let h = (x + residual).reshape((4, 9, 50));
            let mean = h.mean([2]);
            let centered = (h - mean.unsqueeze(2)).flatten(0, 1);
            [h, mean, centered * (centered.square().mean(keepdim([1])) + 0.1).rsqrt()]
        });
        assert_one_kernel(&plan);
        assert_close(
            &h,
            &values(&x).iter().zip(values(&residual)).map(|(x, residual)| x + residual).collect::<Vec<_>>(),
        );
        let average = |row: &[f64]| row.iter().sum::<f64>() / 50.0;
        assert_close(&mean, &by_rows(&h, |row| vec![average(row)]));
        let norm = |row: &[f64]| {
            let variance = average(&row.iter().map(|x| (x - average(row)).powi(2)).collect::<Vec<_>>());
            row.iter().map(|x| (x - average(row)) / (variance + 0.1).sqrt()).collect()
        };
        assert_close(&y, &by_rows(&h, norm));
    }
}

#[test]
fn sibling_reductions_share_a_kernel_unless_fusion_is_off() {
    for device in devices() {
        let x = filled(&[33, 12], DType::F32, &device, |i| (i / 12) as f64);
        for (fusion, kernels) in [(true, 1), (false, 4)] {
            let body = |_: &Graph, x: &[Value]| vec![x[0].sum([0]), x[0].amax([0]), x[0].square().sum([0])];
            let (plan, results) = try_run(&[&x], &Options::new().fusion(fusion), body).unwrap();
            assert_eq!(plan.kernel_count(), kernels, "{plan}");
            results
                .iter()
                .zip([528.0, 32.0, 11440.0])
                .for_each(|(result, expected)| assert_close(result, &[expected; 12]));
        }
    }
}

#[test]
fn constants_fold() {
    for device in devices() {
        let x = filled(&[8, 8], DType::F32, &device, |_| 1.0);
        let body = |g: &Graph, x: &[Value]| vec![x[0] + (g.full([8, 100], 4.0, DType::F32).sqrt() * 3).sum([1])];
        let (plan, y) = try_run(&[&x], &Options::new().fusion(false), body).unwrap();
        assert_eq!(plan.steps().iter().map(Step::name).collect::<Vec<_>>(), ["add"], "{plan}");
        assert_close(&y[0], &[601.0; 64]);

        // What constant tensors give is computed once, and not at each execution.
        let w = filled(&[8, 8], DType::F32, &device, |_| 2.0).constant();
        let (plan, [y]) = run([&x, &w], |[x, w]| [x + w.matmul(w).sum([0])]);
        assert_one_kernel(&plan);
        assert_close(&y, &[257.0; 64]);
    }
}

#[test]
fn common_subexpressions_merge_and_dead_code_goes() {
    for device in devices() {
        let x = filled(&[8, 8], DType::F32, &device, |_| 1.0);
        let (plan, y) = try_run(&[&x], &Options::new().fusion(false), |_, x| {
            let product = || (x[0] + 1).matmul(x[0].t());
            let _dead = product().cumsum(0).exp();
            vec![product() * product()]
        })
        .unwrap();
        assert_eq!(plan.steps().iter().map(Step::name).collect::<Vec<_>>(), ["add", "matmul", "mul"], "{plan}");
        assert_close(&y[0], &[256.0; 64]);
    }
}

/// Each layer sums rows and then columns, so no two fuse. It maps ones to ones.
fn layers(x: Value, count: usize) -> Value {
    (0..count).fold(x, |x, _| {
        let x = x / x.mean(keepdim([1]));
        x / x.mean(keepdim([0]))
    })
}

#[test]
fn intermediates_share_one_workspace() {
    for device in devices() {
        let x = filled(&[64, 64], DType::F32, &device, |_| 1.0);
        let (plan, [y]) = run([&x], |[x]| [layers(x, 20)]);
        assert_eq!(plan.steps().len(), 40, "{plan}");
        assert_eq!(plan.workspace_size().unwrap(), 2 * 64 * 64 * 4, "{plan}");
        assert_close(&y, &[1.0; 64 * 64]);
    }
}

#[test]
fn identical_kernels_compile_once() {
    for device in devices().into_iter().filter(|device| *device != Device::interpreter()) {
        let x = filled(&[64, 64], DType::F32, &device, |_| 1.0);
        let [few, many] = [2, 20].map(|count| run([&x], |[x]| [layers(x, count)]).0.module().functions().len());
        assert!(few > 0 && few == many, "2 layers compile {few} functions, and 20 compile {many}");
    }
}

#[test]
fn one_program_runs_at_every_size() {
    for device in devices() {
        let g = Graph::new(&device);
        let x = g.input(Dyn::new(&random(0, &[3, 5], &device), [0, 1]));
        let (plan, [x_id, _]) = g.build([x, layers(x, 2).sum([0])], &Options::new()).unwrap();
        let mut workspaces = Vec::new();
        for shape in [[3, 5], [130, 67], [2, 2]] {
            let x = filled(&shape, DType::F32, &device, |i| (1 + i % shape[1]) as f64);
            let mut binding = plan.bind().input(x_id, &x);
            workspaces.push(binding.workspace_size().unwrap());
            Tolerance::of(DType::F32)
                .over(shape[0])
                .check(&binding.run().unwrap()[0], &vec![shape[0] as f64; shape[1]]);
        }
        assert!(workspaces[1] >= 130 * 67 * 4 && workspaces[2] < workspaces[1] / 10, "{workspaces:?}");
    }
}

#[test]
fn mode_b_lists_more_candidates_than_mode_a() {
    let bodies: [fn(Value) -> Value; 2] = [|x| x.matmul(x), |x| x.sum([1])];
    for device in devices().into_iter().filter(|device| *device != Device::interpreter()) {
        let x = filled(&[128, 128], DType::F32, &device, |_| 1.0);
        for body in bodies {
            let [a, b] = [Heur::A, Heur::B].map(|mode| {
                let (plan, y) = try_run(&[&x], &Options::new().heur([mode]), |_, x| vec![body(x[0])]).unwrap();
                assert_close(&y[0], &vec![128.0; y[0].numel()]);
                let (step, text) = (&plan.steps()[0], plan.to_string());
                assert_eq!(step.chosen().mode(), mode, "{plan:#}");
                assert!(text.contains(step.chosen().engine()) && text.contains(&format!("mode {mode}")), "{text}");
                step.candidates().iter().filter(|each| each.mode() == mode && each.refusal().is_none()).count()
            });
            assert!(0 < a && a < b, "on {device}, A lists {a} and B lists {b}");
        }
    }
}
