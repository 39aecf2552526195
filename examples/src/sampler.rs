//! Choosing the next token.

use crate::Random;

/// Picks the likeliest token, or draws one.
pub struct Sampler {
    temperature: f32,
    top_p: f32,
    random: Random,
}

impl Sampler {
    /// Draws from the fewest tokens whose probability reaches `top_p`. A temperature of 0 is greedy.
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Self {
        Self { temperature, top_p, random: Random::new(seed) }
    }

    /// The next token.
    pub fn pick(&mut self, logits: &[f32]) -> u32 {
        let (mut best, mut largest) = (0, f32::NEG_INFINITY);
        for (token, &logit) in (0..).zip(logits) {
            if logit > largest {
                (best, largest) = (token, logit);
            }
        }
        if self.temperature == 0.0 {
            return best;
        }
        let weight = |logit: &f32| ((logit - largest) / self.temperature).exp();
        let mut tokens: Vec<(u32, f32)> = (0..).zip(logits.iter().map(weight)).collect();
        let total: f32 = tokens.iter().map(|(_, weight)| weight).sum();
        // Tokens this light cannot be in the nucleus, and most of a vocabulary is: they need no sorting.
        let floor = (1.0 - self.top_p) * total / logits.len() as f32;
        tokens.retain(|&(_, weight)| weight >= floor);
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut mass = 0.0;
        let mut nucleus = Vec::new();
        for (token, weight) in tokens {
            mass += weight;
            nucleus.push((token, mass));
            if mass >= self.top_p * total {
                break;
            }
        }
        let draw = self.random.uniform() as f32 * mass;
        nucleus.into_iter().find(|&(_, below)| draw < below).map_or(best, |(token, _)| token)
    }
}
