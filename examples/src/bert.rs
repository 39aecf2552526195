//! A BERT encoder that gives mean-pooled, normalised sentence embeddings.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gpu_jit::prelude::*;
use serde::Deserialize;

use crate::checkpoint::check_tokens;
use crate::{Checkpoint, Source};

/// The name of the model's function in the registry of caches.
pub const ENCODER: &str = "Bert::encode";

/// The default model, and the sizes that random weights take.
pub const DEFAULT: (&str, &str) = (
    "sentence-transformers/all-MiniLM-L6-v2",
    r#"{"model_type": "bert", "vocab_size": 30522, "hidden_size": 384, "intermediate_size": 1536,
        "num_hidden_layers": 6, "num_attention_heads": 12, "max_position_embeddings": 512,
        "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}"#,
);

#[derive(CacheKey, Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
    hidden_act: String,
    position_embedding_type: Option<String>,
}

/// The encoder, with its weights by their names in the checkpoint.
#[derive(CacheKey)]
pub struct Bert {
    config: Config,
    weights: BTreeMap<String, Tensor>,
}

impl Bert {
    /// The whole encoder, as one plan.
    #[gpu_jit(heur = [A, B], run)]
    fn encode(&self, g: &Graph, ids: Dyn<&Tensor>, mask: Dyn<&Tensor>) -> Value {
        let (ids, mask) = (g.input(&ids), g.input(&mask));
        let w: BTreeMap<_, _> = self.weights.iter().map(|(name, weight)| (name, g.input(weight))).collect();
        let [weight, bias] = ["weight", "bias"].map(|part| {
            let w = &w;
            move |name: &str| w[&format!("{name}.{part}")]
        });
        let linear = |x: Value, name: &str| x.linear(weight(name), bias(name));
        let norm = |x: Value, name: &str| x.layer_norm(weight(name), bias(name), self.config.layer_norm_eps);

        let words = ids.embedding(weight("embeddings.word_embeddings"));
        let kind = weight("embeddings.token_type_embeddings").select(0, 0);
        let positions = weight("embeddings.position_embeddings").narrow(0, 0, ids.dim(1));
        let mut x = norm(words + kind + positions, "embeddings.LayerNorm");
        for layer in 0..self.config.num_hidden_layers {
            let at = |name: &str| format!("encoder.layer.{layer}.{name}");
            let [q, k, v] = ["query", "key", "value"].map(|name| {
                let projected = linear(x, &at(&format!("attention.self.{name}")));
                projected.unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2)
            });
            let mixed = q.scaled_dot_product_attention(k, v, Attention::new().mask(mask.unsqueeze(1).unsqueeze(1)));
            let mixed = linear(mixed.transpose(1, 2).flatten(2, 3), &at("attention.output.dense"));
            x = norm(x + mixed, &at("attention.output.LayerNorm"));
            let hidden = linear(x, &at("intermediate.dense")).gelu();
            x = norm(x + linear(hidden, &at("output.dense")), &at("output.LayerNorm"));
        }
        // Normalising a sum gives what normalising the mean would.
        mask.unsqueeze(-1).where_(x, 0.0).sum([1]).normalize(-1, 1e-12)
    }

    /// One embedding a row. With `dynamic` one plan serves every batch size and length; without, each has its own.
    pub fn embed(&self, batch: &Batch, dynamic: bool) -> gpu_jit::Result<Tensor> {
        let free = |tensor| Dyn::new(tensor, if dynamic { 0..2 } else { 0..0 });
        self.encode(free(&batch.ids), free(&batch.mask))
    }

    /// As [`embed`](Self::embed), on a plan that was exported from it.
    pub fn embed_with(&self, plan: &Plan, batch: &Batch) -> gpu_jit::Result<Tensor> {
        Ok(plan.launch([&batch.ids, &batch.mask].into_iter().chain(self.weights.values()))?.remove(0))
    }

    /// Opens a checkpoint for [`load`](Self::load).
    pub fn open(source: &Source) -> Result<Checkpoint> {
        Checkpoint::open(source, DEFAULT, "model_type", &["bert"])
    }

    /// Reads the weights.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let config: Config = checkpoint.config()?;
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        ensure!(config.hidden_act == "gelu", "the activation {} is not supported", config.hidden_act);
        ensure!(positions == "absolute", "{positions} position embeddings are not supported");
        let heads = config.num_attention_heads;
        ensure!(heads > 0 && config.hidden_size.is_multiple_of(heads), "{heads} heads do not divide the hidden size");

        let prefix = if checkpoint.contains("bert.embeddings.word_embeddings.weight") { "bert." } else { "" };
        let mut weights = BTreeMap::new();
        let mut read = |name: String, shape: &[usize]| {
            let tensor = checkpoint.weight(&format!("{prefix}{name}"), shape, DType::F32)?;
            weights.insert(name, tensor);
            anyhow::Ok(())
        };
        let (width, wide) = (config.hidden_size, config.intermediate_size);
        read("embeddings.word_embeddings.weight".into(), &[config.vocab_size, width])?;
        read("embeddings.position_embeddings.weight".into(), &[config.max_position_embeddings, width])?;
        read("embeddings.token_type_embeddings.weight".into(), &[config.type_vocab_size, width])?;
        let mut affine = |name: &str, shape: &[usize]| {
            read(format!("{name}.weight"), shape)?;
            read(format!("{name}.bias"), &shape[..1])
        };
        affine("embeddings.LayerNorm", &[width])?;
        for layer in 0..config.num_hidden_layers {
            let at = |name: &str| format!("encoder.layer.{layer}.{name}");
            for name in ["self.query", "self.key", "self.value", "output.dense"] {
                affine(&at(&format!("attention.{name}")), &[width, width])?;
            }
            affine(&at("attention.output.LayerNorm"), &[width])?;
            affine(&at("intermediate.dense"), &[wide, width])?;
            affine(&at("output.dense"), &[width, wide])?;
            affine(&at("output.LayerNorm"), &[width])?;
        }
        Ok(Self { config, weights })
    }

    /// Pads each text to the longest, or to `at_least` tokens.
    pub fn batch(&self, texts: &[Vec<u32>], at_least: usize) -> Result<Batch> {
        texts.iter().try_for_each(|text| check_tokens(text, self.config.vocab_size))?;
        let length = texts.iter().map(Vec::len).fold(at_least, usize::max);
        let padded = texts.iter().flat_map(|text| (0..length).map(|place| text.get(place)));
        let (ids, mask): (Vec<u32>, Vec<bool>) = padded.map(|id| (id.copied().unwrap_or(0), id.is_some())).unzip();
        let (shape, device) = ([texts.len(), length], self.weights["embeddings.LayerNorm.bias"].device());
        Ok(Batch { ids: Tensor::from_slice(&ids, shape, device)?, mask: Tensor::from_slice(&mask, shape, device)? })
    }

    /// The most tokens that a text may have.
    pub fn context(&self) -> usize {
        self.config.max_position_embeddings
    }
}

/// Token ids padded to one length, and the mask of those that are real.
pub struct Batch {
    ids: Tensor,
    mask: Tensor,
}
