//! `embed`: its results, its plans, and its modules.

use std::fs;

use gpu_jit_examples::Random;
use gpu_jit_examples::reference::{self, distance};
use serde_json::Value;

use crate::run::{Run, example, folder_with, small_bert};

type Embeddings = Vec<Vec<f32>>;

#[test]
fn embeddings_are_the_references_in_a_padded_batch_and_one_at_a_time() {
    let cases = reference::minilm();
    let texts: Vec<_> = cases.iter().map(|case| case.text.as_str()).collect();
    let together: Vec<Embeddings> = example("embed").args(["--json"]).args(&texts).json();
    let apart: Vec<Embeddings> = example("embed").args(["--json"]).input(&texts.join("\n\n")).json();
    assert_eq!((together.len(), apart.len()), (1, cases.len()));
    for found in [together.concat(), apart.concat()] {
        assert_eq!(found.len(), cases.len());
        for (found, case) in found.iter().zip(&cases) {
            assert!(distance(found, &case.embedding) < 1e-4, "{}: {}", case.text, distance(found, &case.embedding));
        }
    }
}

#[test]
fn it_prints_similarities_the_device_the_kernels_and_the_times() {
    let cases = reference::minilm();
    let text = example("embed").args([&cases[0].text, &cases[1].text]).succeeds();
    let row: Vec<f32> = text.lines().nth(1).unwrap().split_whitespace().map_while(|word| word.parse().ok()).collect();
    let cosine = cases[0].embedding.iter().zip(&cases[1].embedding).map(|(a, b)| a * b).sum();
    assert!(distance(&row, &[1.0, cosine]) < 2e-4, "{text}");
    for label in ["device:", "kernels:", "plans:", "cold:", "cached:"] {
        assert!(text.lines().any(|line| line.starts_with(label)), "{text}");
    }
}

/// `embed` on a small model, with a disk cache of its own and a C compiler that notes each of its runs.
#[cfg(unix)]
struct Watched(tempfile::TempDir);

#[cfg(unix)]
impl Watched {
    fn new() -> Self {
        use std::os::unix::fs::PermissionsExt;
        let folder = folder_with(&small_bert());
        let compiler = folder.path().join("cc");
        fs::write(&compiler, "#!/bin/sh\necho >> \"$0.runs\"\nexec cc \"$@\"\n").unwrap();
        fs::set_permissions(&compiler, fs::Permissions::from_mode(0o700)).unwrap();
        Self(folder)
    }

    fn embed(&self) -> Run {
        let run = example("embed").path("--model", self.0.path()).args(["--random", "1"]);
        run.env("GPU_JIT_CC", self.0.path().join("cc")).env("GPU_JIT_CACHE_DIR", self.0.path().join("cache"))
    }

    fn compiler_runs(&self) -> usize {
        fs::read(self.0.path().join("cc.runs")).map_or(0, |lines| lines.len())
    }
}

#[cfg(unix)]
#[test]
fn two_hundred_batches_build_at_most_four_plans_and_compile_nothing_after_warming_up() {
    let batch = |size: usize, length: usize| {
        (0..size).map(|at| "abcdefg".repeat(9)[at..][..(length - at % length)].to_owned() + "\n").collect::<String>()
    };
    let warm_up = [batch(1, 1), batch(1, 2), batch(2, 1), batch(2, 2)];
    let watched = Watched::new();
    watched.embed().input(&warm_up.join("\n")).succeeds();
    let runs = watched.compiler_runs();
    assert!(runs > 0);

    let mut shapes: Vec<_> = (1..=8).flat_map(|size| (1..=50).map(move |length| (size, length))).collect();
    let mut random = Random::new(0);
    let batches: Vec<_> = (0..200).map(|_| shapes.swap_remove(random.below(shapes.len()))).collect();
    let input: Vec<_> = batches.iter().map(|&(size, length)| batch(size, length)).collect();
    let text = watched.embed().input(&input.join("\n")).succeeds();
    let plans = text.lines().filter_map(|line| line.strip_prefix("plans:")?.split_once(',')?.0.trim().parse().ok());
    let plans: Vec<usize> = plans.collect();
    assert_eq!(plans.len(), 200);
    assert!(plans[199] <= 4, "{} plans", plans[199]);
    assert_eq!(watched.compiler_runs(), runs);

    let [dynamic, fixed] = [&["--json"][..], &["--json", "--static"]]
        .map(|flags| watched.embed().args(flags).input(&batch(3, 17)).json::<Embeddings>().concat().concat());
    assert!(distance(&dynamic, &fixed) < 1e-5);
}

#[cfg(unix)]
#[test]
fn a_second_process_starts_no_compiler() {
    let watched = Watched::new();
    let run = || (watched.embed().args(["--json", "one", "and another"]).succeeds(), watched.compiler_runs());
    let first = run();
    assert!(first.1 > 0);
    assert_eq!(run(), first);
}

#[test]
fn an_exported_module_gives_the_same_embeddings_with_an_empty_path() {
    let (cases, folder) = (reference::minilm(), tempfile::tempdir().unwrap());
    let module = folder.path().join("module");
    let embed = |count: usize| example("embed").args(["--json"]).args(cases[..count].iter().map(|case| &case.text));
    let exported: Vec<Embeddings> = embed(2).path("--export", &module).json();
    let bare = |count| embed(count).path("--module", &module).env("PATH", "").env("GPU_JIT_CACHE", "0");
    assert_eq!(bare(2).json::<Embeddings>(), exported);

    // The module is dynamic, so it takes other batches too.
    for count in [1, 4] {
        let expected: Vec<f32> = cases[..count].iter().flat_map(|case| case.embedding.clone()).collect();
        assert!(distance(&bare(count).json::<Embeddings>().concat().concat(), &expected) < 1e-4);
    }
}

#[test]
fn a_text_past_the_limit_is_cut_with_a_warning() {
    let (stdout, stderr) = example("embed").args(["--json", &"word ".repeat(600), "Hi"]).ends_with(0);
    assert!(stderr.contains("cut to the model's limit of 512 tokens"), "{stderr}");
    assert_eq!(serde_json::from_str::<Value>(&stdout).unwrap().as_array().unwrap().len(), 2);
}
