//! timm's ResNet-18 and ResNet-34.

use anyhow::Result;
use gpu_jit::prelude::*;
use serde::Deserialize;

use crate::picture::Preprocess;
use crate::{Checkpoint, Source};

/// The name of the model's function in the registry of caches.
pub const CLASSIFIER: &str = "ResNet::classify";

/// The default model, and the sizes that random weights take.
pub const DEFAULT: (&str, &str) = (
    "timm/resnet18.a1_in1k",
    r#"{"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg":
        {"input_size": [3, 224, 224], "crop_pct": 0.95, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}"#,
);

/// A timm model's `config.json`.
#[derive(Deserialize)]
pub struct Config {
    architecture: String,
    num_classes: usize,
    /// How it wants its pictures.
    pub pretrained_cfg: Preprocess,
    /// The names of the classes, where they are not ImageNet's.
    pub label_names: Option<Vec<String>>,
}

/// A convolution and its batch norm. The weights are constant, so the compiler may fold the two into one.
#[derive(CacheKey)]
struct ConvNorm {
    filters: Tensor,
    /// The mean, the variance, the weight and the bias.
    norm: [Tensor; 4],
    stride: usize,
}

#[derive(CacheKey)]
struct Block {
    first: ConvNorm,
    second: ConvNorm,
    downsample: Option<ConvNorm>,
}

/// The classifier.
#[derive(CacheKey)]
pub struct ResNet {
    stem: ConvNorm,
    blocks: Vec<Block>,
    weight: Tensor,
    bias: Tensor,
}

impl ConvNorm {
    fn apply(&self, g: &Graph, x: Value) -> Value {
        let [mean, variance, weight, bias] = self.norm.each_ref().map(|tensor| g.input(tensor));
        let options = Conv::new().stride(self.stride).padding(self.filters.shape()[3] / 2);
        x.conv2d(g.input(&self.filters), options).batch_norm(mean, variance, weight, bias, 1e-5)
    }
}

impl ResNet {
    /// The logits of images `[batch, 3, height, width]`.
    #[gpu_jit(heur = [A, B], run)]
    pub fn classify(&self, g: &Graph, images: &Tensor) -> Value {
        let mut x = self.stem.apply(g, g.input(images)).relu().max_pool2d(3, Pool::new().stride(2).padding(1));
        for block in &self.blocks {
            let shortcut = block.downsample.as_ref().map_or(x, |downsample| downsample.apply(g, x));
            x = (block.second.apply(g, block.first.apply(g, x).relu()) + shortcut).relu();
        }
        x.mean([2, 3]).linear(g.input(&self.weight), g.input(&self.bias))
    }

    /// Opens a checkpoint for [`load`](Self::load).
    pub fn open(source: &Source) -> Result<Checkpoint> {
        Checkpoint::open(source, DEFAULT, "architecture", &["resnet18", "resnet34"])
    }

    /// Reads the weights.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let config: Config = checkpoint.config()?;
        let read = |name: &str, shape: &[usize]| checkpoint.weight(name, shape, DType::F32);
        let pair = |conv: &str, norm: &str, [outputs, inputs, side]: [usize; 3], stride| {
            let part = |part| read(&format!("{norm}.{part}"), &[outputs]);
            let norm = [part("running_mean")?, part("running_var")?, part("weight")?, part("bias")?];
            let filters = read(&format!("{conv}.weight"), &[outputs, inputs, side, side])?;
            anyhow::Ok(ConvNorm { filters, norm, stride })
        };
        let depths = if config.architecture == "resnet18" { [2, 2, 2, 2] } else { [3, 4, 6, 3] };
        let (mut blocks, mut inputs) = (Vec::new(), 64);
        for (stage, depth) in depths.into_iter().enumerate() {
            for block in 0..depth {
                let at = |name: &str| format!("layer{}.{block}.{name}", stage + 1);
                let outputs = 64 << stage;
                let stride = outputs / inputs;
                let downsample = || pair(&at("downsample.0"), &at("downsample.1"), [outputs, inputs, 1], stride);
                blocks.push(Block {
                    first: pair(&at("conv1"), &at("bn1"), [outputs, inputs, 3], stride)?,
                    second: pair(&at("conv2"), &at("bn2"), [outputs, outputs, 3], 1)?,
                    downsample: (stride > 1).then(downsample).transpose()?,
                });
                inputs = outputs;
            }
        }
        let (weight, bias) =
            (read("fc.weight", &[config.num_classes, inputs])?, read("fc.bias", &[config.num_classes])?);
        Ok(Self { stem: pair("conv1", "bn1", [64, 3, 7], 2)?, blocks, weight, bias })
    }
}
