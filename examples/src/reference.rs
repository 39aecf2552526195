//! What transformers and timm give for the default models in f32. The tests and the benchmark compare with it.

use serde::Deserialize;

/// A text and its embedding.
#[derive(Deserialize)]
#[allow(missing_docs)]
pub struct Embedding {
    pub text: String,
    pub ids: Vec<u32>,
    pub embedding: Vec<f32>,
}

/// A chat prompt and up to 40 greedy tokens.
#[derive(Deserialize)]
#[allow(missing_docs)]
pub struct Reply {
    pub prompt: String,
    pub prompt_ids: Vec<u32>,
    pub greedy_ids: Vec<u32>,
    pub text: String,
}

/// MiniLM's embeddings.
pub fn minilm() -> Vec<Embedding> {
    serde_json::from_str(include_str!("../data/minilm-reference.json")).expect("the file is in the repository")
}

/// SmolLM2's replies.
pub fn smollm2() -> Vec<Reply> {
    serde_json::from_str(include_str!("../data/smollm2-reference.json")).expect("the file is in the repository")
}

/// A synthetic image of `[1, 3, 224, 224]`, and ResNet-18's logits for it.
pub fn resnet18() -> (Vec<f32>, Vec<f32>) {
    #[derive(Deserialize)]
    struct Case {
        logits: Vec<f32>,
    }
    let text = include_str!("../data/resnet18-reference.json");
    let [case]: [Case; 1] = serde_json::from_str(text).expect("the file is in the repository");
    ((0..3 * 224 * 224).map(|i| (0.01 * f64::from(i)).sin() as f32).collect(), case.logits)
}

/// The largest difference between two lists. It is infinite if their lengths differ or either holds a NaN.
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    let gaps = a.iter().zip(b).map(|(a, b)| (a - b).abs()).map(|gap| if gap.is_nan() { f32::INFINITY } else { gap });
    gaps.fold(if a.len() == b.len() { 0.0 } else { f32::INFINITY }, f32::max)
}
