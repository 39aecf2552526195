//! Short programs in PyTorch's words, which both the product and the naive evaluator can run.
//!
//! A script is statements `name = call`, joined by `;`. Calls nest, and names that start with `out` are outputs.
//! `BF16[2, 3]` is an input; `weight(..)` scales one for a product, `shifted(..)` starts it one element into its
//! memory, and `dynamic(..)` frees its axes but the last. `append(cache, x)` writes the cache's last position.

use std::collections::HashMap;
use std::iter::Peekable;
use std::rc::Rc;

use gpu_jit::prelude::*;
use gpu_jit::{Module, Plan};
use gpu_jit_reference::{Arg, Array, Call, Number, Type, evaluate};
use gpu_jit_tests::{dtype, to_array, to_tensor, translate, uniform};

enum Statement {
    /// With the word that wraps it.
    Input(Type, Vec<usize>, String),
    /// With the place of the result that is meant.
    Call(Call, usize),
}

pub struct Script {
    text: String,
    statements: Vec<Statement>,
    names: HashMap<String, usize>,
    outputs: Vec<usize>,
}

type Tokens = Peekable<std::vec::IntoIter<String>>;

impl Script {
    pub fn new(text: &str) -> Self {
        let spaced = "()[],;=".chars().fold(text.to_owned(), |text, sign| text.replace(sign, &format!(" {sign} ")));
        let words = spaced.split_whitespace().filter(|word| ![",", ";", "="].contains(word));
        let mut tokens = words.map(String::from).collect::<Vec<_>>().into_iter().peekable();
        let mut script = Self { text: text.into(), statements: Vec::new(), names: HashMap::new(), outputs: Vec::new() };
        while let Some(name) = tokens.next() {
            let Arg::Value(value) = script.parse(&mut tokens) else { panic!("`{name}` is no tensor") };
            script.outputs.extend(name.starts_with("out").then_some(value));
            script.names.insert(name, value);
        }
        script
    }

    fn list(&mut self, tokens: &mut Tokens, end: &str) -> Vec<Arg> {
        std::iter::from_fn(|| tokens.next_if_eq(end).is_none().then(|| self.parse(tokens))).collect()
    }

    fn parse(&mut self, tokens: &mut Tokens) -> Arg {
        let word = tokens.next().expect("the script goes on");
        let ty = Type::ALL.into_iter().find(|ty| format!("{ty:?}") == word);
        let statement = match (&*word, ty) {
            ("[", _) => return Arg::List(self.list(tokens, "]")),
            ("None", _) => return Arg::None,
            ("true" | "false", _) => return Arg::Bool(word == "true"),
            (_, Some(ty)) if tokens.next_if_eq("[").is_some() => {
                let shape = self.list(tokens, "]").iter().map(|size| size.int().unwrap() as usize).collect();
                Statement::Input(ty, shape, String::new())
            }
            (_, Some(ty)) => return ty.into(),
            _ if tokens.next_if_eq("(").is_some() => {
                let args = self.list(tokens, ")");
                if let ("weight" | "shifted" | "dynamic", Some(Statement::Input(.., manner))) =
                    (&*word, self.statements.last_mut())
                {
                    *manner = word;
                    return args[0].clone();
                }
                let part = tokens.next_if(|part| part.starts_with('.')).map_or(0, |part| part[1..].parse().unwrap());
                Statement::Call(Call { op: word, args }, part)
            }
            _ => {
                let number = word.parse().map(Arg::Int).or(word.parse().map(Arg::Float)).ok();
                return number.or(self.names.get(&word).copied().map(Arg::Value)).unwrap_or(Arg::Text(word));
            }
        };
        self.statements.push(statement);
        Arg::Value(self.statements.len() - 1)
    }

    /// The inputs and the outputs. `input` makes an input from its value's number.
    fn trace(&self, g: &Graph, mut input: impl FnMut(usize, Type, &[usize], &str) -> Value) -> [Vec<Value>; 2] {
        let (mut inputs, mut values) = (Vec::new(), Vec::<Value>::new());
        for statement in &self.statements {
            values.push(match statement {
                Statement::Input(ty, shape, manner) => *inputs.push_mut(input(values.len(), *ty, shape, manner)),
                Statement::Call(Call { op, args }, _) if op == "append" => {
                    let [Arg::Value(cache), Arg::Value(x)] = args[..] else { panic!("append takes two tensors") };
                    g.update(values[cache].narrow(2, values[cache].dim(2) - 1, 1), values[x]);
                    values[cache]
                }
                Statement::Call(call, part) => translate(call, g, &values).unwrap_or_else(|| panic!("{call}"))[*part],
            });
        }
        [inputs, self.outputs.iter().map(|&value| values[value]).collect()]
    }

    /// Every value, from seeded inputs. Floats are f64 throughout.
    fn evaluate(&self) -> Vec<Rc<Array>> {
        let mut values: Vec<Rc<Array>> = Vec::new();
        let call =
            |op: &str, args, values: &[_]| Rc::new(evaluate(&Call { op: op.into(), args }, values).unwrap().remove(0));
        for statement in &self.statements {
            values.push(match statement {
                Statement::Input(ty, shape, manner) => {
                    let scale =
                        if manner == "weight" { (shape[1..].iter().product::<usize>() as f64).powf(-0.5) } else { 1.0 };
                    let number = |x: f64| match ty {
                        Type::Bool => Number::Int((x > -0.5).into()),
                        Type::U8 => Number::Int((128.0 * x + 128.0) as i64),
                        _ if ty.is_float() => Number::exact(ty.round(2.0 * x * scale)),
                        _ => Number::Int((100.0 * x) as i64),
                    };
                    let data = uniform(values.len() as u64, shape.iter().product()).into_iter().map(number).collect();
                    Rc::new(Array { ty: if ty.is_float() { Type::F64 } else { *ty }, shape: shape.clone(), data })
                }
                Statement::Call(Call { op, args }, _) if op == "append" => {
                    let old = call(
                        "slice",
                        vec![args[0].clone(), 2_i64.into(), 0_i64.into(), (-1_i64).into(), 1_i64.into()],
                        &values,
                    );
                    let both = vec![Arg::Value(values.len()), args[1].clone()];
                    call("cat", vec![both.into(), 2_i64.into()], &[&values[..], &[old]].concat())
                }
                Statement::Call(call, part) => {
                    Rc::new(evaluate(call, &values).unwrap_or_else(|| panic!("{call}")).remove(*part))
                }
            });
        }
        values
    }

    /// Builds it for a target, with no device and no data.
    pub fn compile(&self, target: &str) -> Module {
        let g = Graph::new(&Device::cpu());
        let ports = self.trace(&g, |value, ty, shape, _| {
            let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
            g.typed_tensor(&format!("v{value}"), dtype(ty), shape, strides)
        });
        Module::compile(g.to_json(ports).unwrap(), target, &Options::new()).unwrap()
    }

    /// Builds it, and checks the results of each plan that `plans` makes of that one. Gives the first plan.
    pub fn check(&self, device: &Device, options: &Options, plans: impl FnOnce(&Plan) -> Vec<Plan>) -> Plan {
        let (g, expected, mut tensors) = (Graph::new(device), self.evaluate(), Vec::new());
        let ports = self.trace(&g, |value, ty, shape, manner| {
            let (mut array, shift) = (Array { ty, ..Array::clone(&expected[value]) }, usize::from(manner == "shifted"));
            array.data.splice(..0, array.data.clone().into_iter().take(shift));
            array.shape = vec![array.data.len()];
            let memory = to_tensor(&array, device).narrow(0, shift, array.data.len() - shift).unwrap();
            let (tensor, free) = (tensors.push_mut(memory.reshape(shape).unwrap()), 0..shape.len().max(2) as isize - 1);
            drop(memory);
            if manner == "dynamic" { g.input(Dyn::new(tensor, free)) } else { g.input(tensor) }
        });
        let (built, [inputs, _]) = g.build(ports, options).unwrap();
        for plan in plans(&built) {
            // The next candidate takes over from one whose source does not compile, which would hide the fault.
            let mut refusals = plan.steps().iter().flat_map(|step| step.candidates()).filter_map(|each| each.refusal());
            assert_eq!(refusals.find(|reason| reason.contains("nvrtc")), None, "{}", self.text);
            let binding = inputs.iter().zip(&mut tensors).fold(plan.bind(), |binding, (&uid, x)| binding.input(uid, x));
            for (&value, output) in self.outputs.iter().zip(binding.run().unwrap()) {
                assert_eq!(mismatch(&expected[value], &to_array(&output)), None, "{}\n{plan}", self.text);
            }
        }
        built
    }
}

/// Errors are held to a share of the largest element, since bounds for each grow loose through many layers.
fn mismatch(expected: &Array, got: &Array) -> Option<String> {
    let share = match got.ty {
        Type::BF16 => 2e-2,
        Type::F16 => 3e-3,
        Type::F32 => 2e-5,
        Type::F64 => 1e-12,
        _ => 0.0,
    };
    let error = share * expected.data.iter().map(|number| number.value().abs()).fold(0.0, f64::max);
    let bound = |number: &Number| match *number {
        Number::Float(value, _) => Number::Float(value, error.max(f64::MIN_POSITIVE)),
        Number::Int(_) => *number,
        Number::Unknown => panic!("the script is ill conditioned"),
    };
    Array { ty: got.ty, shape: expected.shape.clone(), data: expected.data.iter().map(bound).collect() }.mismatch(got)
}
