//! The evaluator's programs as graphs.

use gpu_jit::prelude::*;
use gpu_jit_reference::{Input, Program, Role, Statement};

use crate::{to_tensor, translate};

/// A result whose error is the product's or the test's.
pub type Verdict<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// An input as it lies in memory.
pub fn laid_out(input: &Input, run: usize, device: &Device) -> Verdict<Tensor> {
    let array = input.array(run);
    let storage = input.store(&array);
    let tensor = to_tensor(&storage.memory, device).as_strided(&array.shape, &storage.strides, storage.offset)?;
    Ok(if input.role == Role::Constant { tensor.constant() } else { tensor })
}

/// The program's graph, and its inputs and outputs.
pub fn trace(program: &Program, column_major_outputs: bool, device: &Device) -> Verdict<(Graph, [Vec<Value>; 2])> {
    let (g, mut values) = (Graph::new(device).name("random"), Vec::new());
    for statement in &program.statements {
        values.push(match statement {
            Statement::Input(input) if input.role == Role::Scalar && input.ty.is_float() => g.scalar(Runtime(0_f32)),
            Statement::Input(input) if input.role == Role::Scalar => g.scalar(Runtime(0_i64)),
            Statement::Input(input) => {
                let axes = input.dynamic_axes().into_iter().map(|axis| axis as isize);
                let mut tensor = laid_out(input, 0, device)?;
                if axes.len() == 0 { g.input(&mut tensor) } else { g.input(Dyn::new(&mut tensor, axes)) }
            }
            Statement::Call(call, part) => *translate(call, &g, &values)
                .as_deref()
                .and_then(|all| all.get(*part))
                .ok_or(format!("cannot trace {call}"))?,
            &Statement::Update { region, value } => {
                g.update(values[region], values[value]);
                values[region]
            }
        });
    }
    let output = |(place, &value): (usize, &usize)| {
        let value = values[value].named(&format!("v{value}_{place}"));
        let strides =
            value.shape().into_iter().scan(Dim::from(1), |span, size| Some(std::mem::replace(span, *span * size)));
        if column_major_outputs { value.with_strides(strides.collect::<Vec<_>>()) } else { value }
    };
    let inputs = program.inputs().map(|(value, _)| values[value]).collect();
    let outputs = program.outputs.iter().enumerate().map(output).collect();
    Ok((g, [inputs, outputs]))
}
