//! Each of the CPU's schedules for products, at sizes past the random graphs'. The data are small
//! integers, so every order of summing gives the plain loop's result exactly.

use gpu_jit::prelude::*;
use gpu_jit_tests::{Tolerance, cpu};

use crate::filled;

const EXACT: Tolerance = Tolerance { relative: 0.0, absolute: 0.0 };

/// An integer in -8..8 that has no short period.
fn small(place: usize) -> f64 {
    (place.wrapping_mul(2_654_435_761) >> 13 & 15) as f64 - 8.0
}

/// Checks each generated schedule of the last step whose description holds `wanted`.
#[track_caller]
fn check<const N: usize>(wanted: &str, inputs: [&Tensor; N], body: impl Fn([Value; N]) -> Value, expected: &[f64]) {
    let g = Graph::new(&cpu());
    let values = inputs.map(|tensor| g.input(tensor));
    let (plan, (uids, _)) = g.build((values, body(values)), &Options::new().heur([Heur::A, Heur::B])).unwrap();
    let step = plan.steps().len() - 1;
    let candidates = plan.steps()[step].candidates().iter().enumerate();
    let wanted: Vec<_> = candidates.filter(|(_, candidate)| candidate.detail().contains(wanted)).collect();
    assert!(!wanted.is_empty(), "{plan}");
    for (place, candidate) in wanted {
        println!("{}", candidate.detail());
        let plan = plan.pick(step, place).unwrap();
        let binding = uids.iter().zip(inputs).fold(plan.bind(), |binding, (&uid, tensor)| binding.input(uid, tensor));
        EXACT.check(&binding.run().unwrap()[0], expected);
    }
}

#[test]
fn every_tile_covers_ragged_blocks() {
    let (m, k, n) = (127, 19, 110);
    let x = filled(&[m, k], DType::F32, &cpu(), small);
    let w = filled(&[n, k], DType::F32, &cpu(), |i| small(i + 5)).constant();
    let dot = |i: usize| (0..k).map(|d| small(i / n * k + d) * small(i % n * k + d + 5)).sum::<f64>().max(0.0);
    check("tiles", [&x, &w], |[x, w]| x.linear(w, None).relu(), &(0..m * n).map(dot).collect::<Vec<_>>());
}

#[test]
fn winograd_covers_odd_images_and_keeps_infinities() {
    for (filters, constant) in [(70, true), (32, false)] {
        let (batch, channels, height, width) = (2, 16, 9, 7);
        let pixel = |i: usize| if i == 1234 { f64::INFINITY } else { small(i) };
        let x = filled(&[batch, height, width, channels], DType::F32, &cpu(), pixel).permute([0, 3, 1, 2]).unwrap();
        let w = filled(&[filters, channels, 3, 3], DType::F32, &cpu(), small);
        let w = if constant { w.constant() } else { w };
        let result = |i: usize| {
            let (image, filter, y, x) =
                (i / width / height / filters, i / width / height % filters, i / width % height, i % width);
            let term = |tap: usize| {
                let y = (y + tap / 3 % 3).checked_sub(1).filter(|&y| y < height)?;
                let x = (x + tap % 3).checked_sub(1).filter(|&x| x < width)?;
                let at = ((image * height + y) * width + x) * channels + tap / 9;
                Some(pixel(at) * small(filter * channels * 9 + tap))
            };
            (0..channels * 9).filter_map(term).sum::<f64>() + 1.0
        };
        let expected: Vec<_> = (0..batch * filters * height * width).map(result).collect();
        assert!(expected.iter().any(|value| value.is_infinite()));
        check("Winograd", [&x, &w], |[x, w]| x.conv2d(w, Conv::new().padding(1)) + 1, &expected);
    }
}

#[test]
fn quantised_rows_are_scaled_by_group() {
    for (bits, group, rows, vectors) in [(8, 32, 68, 1), (8, 320, 67, 2), (4, 32, 64, 2), (4, 64, 68, 1)] {
        let (k, scale) = (320, |i: usize| small(i + 3) / 4.0);
        let x = filled(&[vectors, k], DType::F32, &cpu(), |i| small(i + 7));
        let scales = filled(&[rows, k / group], DType::F16, &cpu(), scale);
        let pair = |i: usize| small(i / 16 * 32 + i % 16) + 8.0 + (small(i / 16 * 32 + i % 16 + 16) + 8.0) * 16.0;
        let w = match bits {
            8 => filled(&[rows, k], DType::I8, &cpu(), small),
            _ => filled(&[rows, k / 2], DType::U8, &cpu(), pair),
        };
        let weight = |i: usize| small(i) * scale(i / group);
        let dot = |i: usize| (0..k).map(|d| small(i / rows * k + d + 7) * weight(i % rows * k + d)).sum();
        let product = |[x, w, scales]: [Value; 3]| x.linear(w.dequantize(scales.to_dtype(DType::F32), bits), None);
        check("matrix-vector", [&x, &w, &scales], product, &(0..vectors * rows).map(dot).collect::<Vec<_>>());
    }
}
