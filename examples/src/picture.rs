//! From an image file to a classifier's input.

use std::path::Path;

use anyhow::{Context, Result};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use serde::Deserialize;

/// How a timm model wants its pictures: the `pretrained_cfg` of its `config.json`.
#[derive(Deserialize)]
pub struct Preprocess {
    /// Channels, height and width.
    pub input_size: [usize; 3],
    crop_pct: f64,
    mean: [f32; 3],
    std: [f32; 3],
}

impl Preprocess {
    /// Reads a JPEG or PNG, and gives its normalised centre as planes of red, green and blue.
    pub fn read(&self, path: &Path) -> Result<Vec<f32>> {
        let image = decode(path).with_context(|| format!("cannot read {} as a JPEG or PNG", path.display()))?;
        // Cropping comes first, so that a long, thin picture is never enlarged whole.
        let side = (f64::from(image.width().min(image.height())) * self.crop_pct.min(1.0)).ceil() as u32;
        let centre = image.crop_imm((image.width() - side) / 2, (image.height() - side) / 2, side, side);
        let [_, height, width] = self.input_size.map(|size| size as u32);
        let pixels = centre.resize_exact(width, height, FilterType::CatmullRom).into_rgb8();
        let plane =
            |c: usize| pixels.pixels().map(move |pixel| (f32::from(pixel[c]) / 255.0 - self.mean[c]) / self.std[c]);
        Ok((0..3).flat_map(plane).collect())
    }
}

/// The picture, turned upright if its camera said how.
fn decode(path: &Path) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}
