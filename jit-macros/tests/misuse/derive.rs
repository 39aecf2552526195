use gpu_jit::prelude::*;

#[derive(CacheKey)]
union Either { // Wrong
    int: u32,
    float: f32,
}

#[derive(CacheKey)]
struct Unknown(#[cache_key(ignore)] u32); // Wrong

#[derive(CacheKey)]
struct Both(#[cache_key(skip, with = Clone::clone)] u32); // Wrong

#[derive(CacheKey)]
struct NoFunction(#[cache_key(with)] u32); // Wrong

#[derive(CacheKey)]
#[cache_key(skip)] // Wrong
struct OnTheType(u32);

#[derive(CacheKey)]
enum OnAVariant {
    #[cache_key(skip)] // Wrong
    Only(u32),
}

#[derive(CacheKey)]
struct NoKey {
    size: usize,
    file: std::fs::File, // Wrong
}

#[graph_cache]
fn uses(unknown: &Unknown) -> u32 {
    unknown.0
}

fn main() {}
