//! PyTorch's own results for a file of calls, on every back end and in the evaluator.
//!
//! `GPU_JIT_OP_CASES` names a JSON array of `{op, args, kwargs, result}`, in which a tensor is `{dtype, shape, data}`.
//! `data/op-cases.json`, which `op_cases.py` writes, has the same form and always runs.

use std::fs;
use std::path::Path;
use std::rc::Rc;

use gpu_jit::prelude::*;
use gpu_jit_reference::{Arg, Array, Call, Number, Type, evaluate};
use gpu_jit_tests::{Tolerance, devices, dtype, skip, to_array, to_tensor, translate};
use serde_json::Value as Json;

/// The cases that share one plan, and so one run of the C compiler.
const BATCH: usize = 64;

#[derive(Clone)]
struct Case {
    /// Its place in the file.
    number: usize,
    call: Call,
    inputs: Vec<Rc<Array>>,
    results: Vec<Array>,
}

/// A type by our name for it, or by PyTorch's.
fn named(name: &str) -> Option<Type> {
    let short = name.trim_start_matches("torch.").replace("float", "f").replace("uint", "u").replace("int", "i");
    Type::ALL.into_iter().find(|&ty| short == dtype(ty).to_string())
}

fn array(json: &Json) -> Option<Array> {
    let ty = named(json["dtype"].as_str()?)?;
    let shape = json["shape"].as_array()?.iter().map(|size| Some(size.as_u64()? as usize)).collect::<Option<_>>()?;
    let number = |json: &Json| match ty.is_float() {
        true => Some(Number::exact(ty.round(json.as_f64().or_else(|| json.as_str()?.parse().ok())?))),
        false => json.as_i64().or(json.as_bool().map(i64::from)).map(Number::Int),
    };
    Some(Array { ty, shape, data: json["data"].as_array()?.iter().map(number).collect::<Option<_>>()? })
}

fn argument(json: &Json, inputs: &mut Vec<Rc<Array>>) -> Option<Arg> {
    Some(match json {
        Json::Null => Arg::None,
        Json::Bool(flag) => Arg::Bool(*flag),
        Json::Number(number) => number.as_i64().map_or(Arg::Float(number.as_f64()?), Arg::Int),
        Json::String(text) if let Some(ty) = named(text) => Arg::Type(ty),
        Json::String(text) => text.parse().map_or(Arg::Text(text.clone()), Arg::Float),
        Json::Array(items) => Arg::List(items.iter().map(|item| argument(item, inputs)).collect::<Option<_>>()?),
        Json::Object(_) => {
            inputs.push(Rc::new(array(json)?));
            Arg::Value(inputs.len() - 1)
        }
    })
}

fn case(number: usize, json: &Json) -> Option<Case> {
    let mut inputs = Vec::new();
    let args = json["args"].as_array()?.iter().map(|arg| argument(arg, &mut inputs)).collect::<Option<_>>()?;
    let mut call = Call { op: json["op"].as_str()?.into(), args };
    for (name, arg) in json["kwargs"].as_object().into_iter().flatten() {
        call.set(name, argument(arg, &mut inputs)?)?;
    }
    match (call.op.as_str(), call.arg(1), call.arg(2)) {
        // PyTorch reads this start on the host, so it is a number and not data.
        ("narrow", _, &Arg::Value(start)) => call.args[2] = Arg::Int(inputs[start].data[0].value() as i64),
        ("var" | "std", Arg::Bool(_), _) => call.args.insert(1, Arg::None),
        ("div", _, Arg::Text(rounding)) => {
            call = Call { op: format!("{rounding}_divide"), args: call.args[..2].into() }
        }
        _ => {}
    }
    let results = json["result"].as_array().map_or(std::slice::from_ref(&json["result"]), Vec::as_slice);
    let mut case = Case { number, call, inputs, results: results.iter().map(array).collect::<Option<_>>()? };
    if case.call.op == "topk" {
        settle_ties(&mut case)?;
    }
    Some(case)
}

/// PyTorch leaves open which of equal elements `topk` names. Where its choice holds the same element as the
/// first of them, the first is expected.
fn settle_ties(case: &mut Case) -> Option<()> {
    let [values, firsts] = <[_; 2]>::try_from(evaluate(&case.call, &case.inputs)?).ok()?;
    let args = vec![Arg::Value(0), Arg::Int(case.call.arg(2).int().unwrap_or(-1)), Arg::Value(1)];
    let operands = [case.inputs[0].clone(), Rc::new(case.results.get(1)?.clone())];
    let chosen = evaluate(&Call { op: "gather".into(), args }, &operands)?.remove(0);
    for place in (0..chosen.data.len()).filter(|&place| Some(&chosen.data[place]) == values.data.get(place)) {
        case.results[1].data[place] = firsts.data[place];
    }
    Some(())
}

/// The cases that `GPU_JIT_OP_CASES` names, if it is set.
fn named_cases() -> Option<Vec<Case>> {
    let Some(path) = std::env::var_os("GPU_JIT_OP_CASES") else {
        skip("PyTorch's samples, as GPU_JIT_OP_CASES is not set");
        return None;
    };
    // Cargo runs a test in its package's folder, and a relative path is more likely meant from the workspace's.
    let from_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(&path);
    let text = fs::read_to_string(&path).or_else(|_| fs::read_to_string(from_root));
    Some(cases(&text.unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"))))
}

fn cases(text: &str) -> Vec<Case> {
    let read = |(number, json): (usize, Json)| {
        case(number, &json).unwrap_or_else(|| panic!("cannot translate case {number}, of {}", json["op"]))
    };
    serde_json::from_str::<Vec<Json>>(text).unwrap().into_iter().enumerate().map(read).collect()
}

impl Case {
    /// With PyTorch's tolerance about its results. That grows with the square root of the length of a sum.
    fn tolerant(mut self) -> Self {
        const SUMS: [&str; 9] = ["sum", "prod", "mean", "var", "std", "matmul", "linear", "einsum", "conv"];
        let sums = SUMS.iter().any(|name| self.call.op.contains(name));
        let length = self.inputs.iter().map(|input| input.data.len()).filter(|_| sums).min().unwrap_or(1);
        for result in &mut self.results {
            let Tolerance { relative, absolute } = Tolerance::of(dtype(result.ty)).over(length.min(64));
            for number in &mut result.data {
                if let Number::Float(value, error) = number {
                    *error = if value.is_finite() { absolute + relative * value.abs() } else { 0.0 };
                }
            }
        }
        self
    }

    /// The same call on another float type, with the evaluator's results. `None` if it has no floats.
    fn retyped(&self, ty: Type) -> Option<Self> {
        self.inputs.iter().find(|input| input.ty.is_float())?;
        let cast = |input: &Rc<Array>| if input.ty.is_float() { Rc::new(input.cast(ty)) } else { input.clone() };
        let inputs: Vec<_> = self.inputs.iter().map(cast).collect();
        let results = evaluate(&self.call, &inputs).unwrap_or_else(|| panic!("cannot evaluate {}", self.call));
        Some(Self { inputs, results, ..self.clone() })
    }

    fn fault(&self, got: Result<Vec<Array>, String>) -> Option<String> {
        let fault = match got {
            Ok(got) if got.len() != self.results.len() => format!("it gave {} results", got.len()),
            Ok(got) => self.results.iter().zip(&got).find_map(|(expected, got)| expected.mismatch(got))?,
            Err(error) => error,
        };
        let inputs: Vec<_> = self.inputs.iter().map(|input| (input.ty, &input.shape)).collect();
        Some(format!("case {}, {} on {inputs:?}: {fault}", self.number, self.call))
    }
}

/// Each case's results, from one plan.
fn run(cases: &[Case], device: &Device) -> Result<Vec<Vec<Array>>, Box<dyn std::error::Error>> {
    let (g, mut tensors, mut inputs, mut outputs) = (Graph::new(device), Vec::new(), Vec::new(), Vec::new());
    for case in cases {
        let first = tensors.len();
        tensors.extend(case.inputs.iter().map(|array| to_tensor(array, device)));
        inputs.extend(tensors[first..].iter().map(|tensor| g.input(tensor)));
        let results = translate(&case.call, &g, &inputs[first..]).ok_or("no public call does this")?;
        // A result that is its own input is then an output too.
        outputs.push(results.into_iter().map(Value::copy).collect::<Vec<_>>());
    }
    let (plan, (input_ids, output_ids)) = g.build((inputs, outputs), &Options::new())?;
    let binding =
        input_ids.into_iter().zip(&tensors).fold(plan.bind(), |binding, (uid, tensor)| binding.input(uid, tensor));
    let results = binding.run()?;
    let mut results = results.iter().map(to_array);
    Ok(output_ids.iter().map(|ids| results.by_ref().take(ids.len()).collect()).collect())
}

fn faults(cases: &[Case], device: &Device) -> Vec<String> {
    match (run(cases, device), cases) {
        (Ok(results), _) => cases.iter().zip(results).filter_map(|(case, got)| case.fault(Ok(got))).collect(),
        (Err(error), [case]) => Vec::from_iter(case.fault(Err(error.to_string()))),
        _ => cases.chunks(cases.len() / 2).flat_map(|half| faults(half, device)).collect(),
    }
}

/// Prints the count past the harness's capture, and the faults within it. Gives whether all passed.
fn tally(what: &str, total: usize, faults: &[String]) -> bool {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "torch_ops {what}: {} passed of {total}", total - faults.len());
    faults.iter().for_each(|fault| println!("{what}: {fault}"));
    faults.is_empty()
}

fn passes_everywhere(what: &str, cases: &[Case]) -> bool {
    devices().iter().fold(true, |passed, device| {
        let faults: Vec<_> = cases.chunks(BATCH).flat_map(|batch| faults(batch, device)).collect();
        tally(&format!("{what} on {device}"), cases.len(), &faults) && passed
    })
}

fn as_recorded(what: &str, cases: &[Case]) -> bool {
    passes_everywhere(what, &cases.iter().cloned().map(Case::tolerant).collect::<Vec<_>>())
}

fn in_type(ty: Type, what: &str, cases: &[Case]) -> bool {
    passes_everywhere(
        &format!("{what} in {ty:?}"),
        &cases.iter().filter_map(|case| case.retyped(ty)).collect::<Vec<_>>(),
    )
}

/// The evaluator is held to PyTorch too: its values are near PyTorch's, and PyTorch's are within its bounds.
fn in_the_evaluator(what: &str, cases: &[Case]) -> bool {
    let check = |case: &Case| {
        let Some(results) = evaluate(&case.call, &case.inputs) else { return case.fault(Err("it is refused".into())) };
        let mut near = results.clone();
        for (near, recorded) in near.iter_mut().zip(&case.results) {
            let unknown = near.data.iter_mut().zip(&recorded.data).filter(|(ours, _)| **ours == Number::Unknown);
            unknown.for_each(|(ours, theirs)| *ours = *theirs);
        }
        let bounds = Case { results, ..case.clone() };
        case.clone().tolerant().fault(Ok(near)).or_else(|| bounds.fault(Ok(case.results.clone())))
    };
    tally(&format!("{what} in the evaluator"), cases.len(), &cases.iter().filter_map(check).collect::<Vec<_>>())
}

#[test]
fn torch_ops() {
    assert!(named_cases().is_none_or(|cases| as_recorded("samples", &cases)));
}

#[test]
fn torch_ops_in_other_float_types() {
    let Some(cases) = named_cases() else { return };
    assert_eq!([Type::F16, Type::BF16, Type::F64].map(|ty| in_type(ty, "samples", &cases)), [true; 3]);
}

#[test]
fn torch_ops_in_the_evaluator() {
    assert!(named_cases().is_none_or(|cases| in_the_evaluator("samples", &cases)));
}

#[test]
fn recorded_calls() {
    let cases = cases(include_str!("../data/op-cases.json"));
    assert!(as_recorded("calls", &cases) & in_type(Type::F16, "calls", &cases) & in_the_evaluator("calls", &cases));
}
