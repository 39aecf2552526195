//! Damaged graph files and manifests: how they are made, and what must survive them. `fuzz/` drives these too.

use std::fs;

use fastrand::Rng;
use gpu_jit::Module;
use gpu_jit::prelude::*;
use gpu_jit_reference::Program;
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use crate::trace;

/// A graph with a larger value is planned, and not run.
const MAX_ELEMENTS: f64 = 3000.0;
/// What each dynamic size is given.
const DYNAMIC: usize = 3;

/// The graph file of a random program.
pub fn graph_file(seed: u64) -> Vec<u8> {
    let (g, ports) = trace(&Program::random(seed), false, &Device::interpreter()).unwrap();
    g.to_json(ports).unwrap().into()
}

/// The manifest of a random program's module, which has no compiled code.
pub fn manifest(seed: u64) -> Vec<u8> {
    let (g, ports) = trace(&Program::random(seed), false, &Device::interpreter()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    g.build(ports, &Options::new()).unwrap().0.module().save(folder.path()).unwrap();
    fs::read(folder.path().join("manifest.json")).unwrap()
}

/// Calls `visit` on every part of a document, each after those within it.
fn walk(json: &mut Json, visit: &mut impl FnMut(&mut Json)) {
    match json {
        Json::Array(items) => items.iter_mut().for_each(|item| walk(item, visit)),
        Json::Object(fields) => fields.values_mut().for_each(|field| walk(field, visit)),
        _ => {}
    }
    visit(json);
}

/// The document with one part changed, or every part that equals it: a size that changes everywhere
/// often leaves a valid graph that no trace would give. `None` if it is not JSON.
pub fn mutated(text: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (mut json, mut parts): (Json, _) = (serde_json::from_slice(text).ok()?, Vec::new());
    walk(&mut json, &mut |part| parts.push(if part.is_object() { json!({}) } else { part.clone() }));
    let place = rng.usize(..parts.len());
    let (old, other) = (&parts[place], rng.choice(&parts)?.clone());
    let alike = parts.iter().filter(|part| std::mem::discriminant(*part) == std::mem::discriminant(old));
    let new = match (old, rng.u8(..8)) {
        (_, 0) => other,
        (Json::Number(number), 1..4) => json!(number.as_i64().unwrap_or(0).wrapping_add(rng.i64(-2..=2))),
        (Json::Number(_), 4) => json!(rng.choice([0, 1, -1, 1 << 31, 1 << 32, 1 << 48, i64::MAX, i64::MIN])?),
        (Json::Number(_) | Json::String(_), 5) => {
            json!(rng.choice(["s0", "s1", "-s0", "s0 - 4", "s0*s0", "div(s0, -2)", "mod(7, s0 - 5)", "i0", "v0"])?)
        }
        (Json::Bool(flag), _) => json!(!flag),
        (Json::Array(items), 1..6) if !items.is_empty() => {
            let (mut items, [a, b]) = (items.clone(), [(); 2].map(|()| rng.usize(..items.len())));
            match rng.u8(..3) {
                0 => drop(items.remove(a)),
                1 => items.insert(a, items[b].clone()),
                _ => items.swap(a, b),
            }
            Json::Array(items)
        }
        _ => rng.choice(alike.collect::<Vec<_>>())?.clone(),
    };
    let (everywhere, mut at) = (rng.u8(..3) == 0, 0..);
    walk(&mut json, &mut |part| {
        if at.next() == Some(place) || everywhere && part == old {
            *part = new.clone();
        }
    });
    serde_json::to_vec(&json).ok()
}

/// About the greatest that a size or a stride can be, where each symbol is [`DYNAMIC`].
fn magnitude(size: &Json) -> f64 {
    let Some(text) = size.as_str() else { return size.as_f64().unwrap_or(0.0) };
    let factor = |word: &str| if word.starts_with('s') { DYNAMIC as f64 } else { word.parse().unwrap_or(1.0) };
    text.split(|c: char| !c.is_alphanumeric()).map(|word| factor(word).max(1.0)).product()
}

fn items<'a>(json: &'a Json, list: &str) -> impl DoubleEndedIterator<Item = &'a Json> + use<'a> {
    json[list].as_array().into_iter().flatten()
}

fn is_small(file: &Json) -> bool {
    let elements = |ty| items(ty, "shape").map(|size| magnitude(size).max(1.0)).product::<f64>();
    let mut types = items(file, "nodes").flat_map(|node| items(node, "results")).chain(items(file, "inputs"));
    let mut strides =
        ["inputs", "outputs"].into_iter().flat_map(|list| items(file, list)).flat_map(|port| items(port, "strides"));
    types.all(|ty| elements(ty) <= MAX_ELEMENTS) && strides.all(|stride| magnitude(stride) <= MAX_ELEMENTS)
}

/// A tensor for an input of a file, with no byte to spare, so that a sanitizer sees any read past it.
fn tensor_for(port: &Json, dtype: DType) -> Option<Tensor> {
    let shape: Vec<_> = items(port, "shape").map(|size| size.as_u64().map_or(DYNAMIC, |size| size as usize)).collect();
    let dense = |axis: usize| shape[axis + 1..].iter().product();
    let stride = |(axis, stride): (usize, &Json)| stride.as_u64().map_or_else(|| dense(axis), |stride| stride as usize);
    let strides: Vec<_> = items(port, "strides").enumerate().map(stride).collect();
    let last = shape.iter().zip(&strides).map(|(size, stride)| Some(size.checked_sub(1)? * stride));
    let span = last.sum::<Option<usize>>().map_or(0, |last| last + 1);
    let data: Vec<_> = (0..span).map(|place| (place % 5) as f64 - 1.0).collect();
    crate::tensor(&data, [span], dtype, &Device::interpreter()).as_strided(shape, strides, 0).ok()
}

/// Reads a graph file, writes it back, plans it, and runs it if it is small. Any of these may refuse,
/// and none may panic or stray from its buffers. `Some` if it ran.
pub fn try_graph_file(text: &[u8]) -> Option<()> {
    let device = Device::interpreter();
    let (g, values) = Graph::from_json(text, &device).ok()?;
    let (plan, _) = g.build(values, &Options::new()).ok()?;
    let written = plan.graph_json();
    Graph::from_json(&written, &device).expect("what was written reads back");
    assert!(!format!("{plan:#}").is_empty() && plan.module().to_svg().contains("</svg>"));

    let (file, inputs) = (serde_json::from_str(&written).ok().filter(is_small)?, plan.inputs());
    let tensors = items(&file, "inputs").zip(&inputs).map(|(port, input)| tensor_for(port, input.dtype()));
    let mut tensors = tensors.collect::<Option<Vec<_>>>()?;
    let binding = inputs
        .iter()
        .zip(&mut tensors)
        .fold(plan.bind(), |binding, (input, tensor)| binding.input(input.uid(), tensor));
    plan.scalars().iter().fold(binding, |binding, scalar| binding.scalar(scalar.uid(), 1_i64)).run().ok().map(drop)
}

/// Opens a module that has this manifest and a checksum to match, and looks at all of it. `Some` if it opened.
pub fn try_manifest(text: &[u8]) -> Option<()> {
    let folder = tempfile::tempdir().unwrap();
    let sum: String = Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect();
    fs::write(folder.path().join("manifest.json"), text).unwrap();
    fs::write(folder.path().join("SHA256SUMS"), sum + "  manifest.json\n").unwrap();
    let module = Module::open(folder.path()).ok()?;
    let parameters = [module.inputs(), module.outputs(), module.scalars()].concat();
    let shown = format!("{module:#} {module:?} {:?} {:?} {}", module.steps(), parameters, module.colored_source());
    assert!(!shown.is_empty() && module.to_svg().contains("</svg>"));
    assert!(module.functions().iter().all(|function| function.to_string().contains(function.name())));
    Some(())
}
