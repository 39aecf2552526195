//! `classify` and ResNet-18.

use gpu_jit::Tensor;
use gpu_jit_examples::Source;
use gpu_jit_examples::reference::{self, distance};
use gpu_jit_examples::resnet::{Config, ResNet};
use image::{Rgb, RgbImage};

use crate::run::example;

#[test]
fn logits_are_the_references() {
    let (device, (pixels, expected)) = (gpu_jit_tests::cpu(), reference::resnet18());
    let model = ResNet::load(&ResNet::open(&Source::on(&device, None)).unwrap()).unwrap();
    let logits = model.classify(&Tensor::from_slice(&pixels, [1, 3, 224, 224], &device).unwrap()).unwrap();
    let distance = distance(&logits.to_vec().unwrap(), &expected);
    assert!(distance < 1e-3, "{distance}");
}

#[test]
fn it_prints_the_five_likeliest_classes_of_a_png_and_of_a_jpeg() {
    let folder = tempfile::tempdir().unwrap();
    let stripes = RgbImage::from_fn(320, 240, |x, y| Rgb([(x / 16 % 2 * 255) as u8, y as u8, 40]));
    for name in ["stripes.png", "stripes.jpg"] {
        let path = folder.path().join(name);
        stripes.save(&path).unwrap();
        let logits: Vec<f32> = example("classify").path("--json", &path).json().remove(0);
        let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
        let mut classes: Vec<_> = (0..1000).collect();
        classes.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));

        let text = example("classify").args([&path]).succeeds();
        assert_eq!(text.lines().count(), 5, "{text}");
        for (line, class) in text.lines().zip(classes) {
            let [share, found, _name, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{line}") };
            assert_eq!(found, class.to_string());
            let share: f32 = share.trim_end_matches('%').parse().unwrap();
            assert!((share - 100.0 * logits[class].exp() / total).abs() < 0.01, "{line}");
        }
    }
}

#[test]
fn a_picture_is_cropped_to_its_centre_and_normalised() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wide.png");
    let pixel = |x, _| Rgb(if (100..200).contains(&x) { [255, 0, 51] } else { [0, 255, 0] });
    RgbImage::from_fn(300, 100, pixel).save(&path).unwrap();
    let config: Config = ResNet::open(&Source::on(&gpu_jit_tests::cpu(), Some(0))).unwrap().config().unwrap();
    let planes = [(1.0 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225].map(|value| vec![value; 224 * 224]);
    assert!(distance(&config.pretrained_cfg.read(&path).unwrap(), &planes.concat()) < 1e-5);
}
