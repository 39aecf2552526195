//! The arguments of a plan, from a safetensors file and from the command line.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpu_jit::{Binding, DType, Device, Parameter, Plan, Safetensors, Tensor, Uid, bf16, f16};

/// Run-time scalars on the command line.
#[derive(clap::Args)]
pub struct Scalars {
    /// A run-time scalar, in place of a tensor of one element in the inputs' file; may be repeated
    #[arg(long = "scalar", value_name = "NAME=VALUE", value_parser = assignment)]
    given: Vec<(String, Number)>,
}

#[derive(Clone, Copy)]
enum Number {
    Int(i64),
    Float(f64),
}

fn assignment(text: &str) -> Result<(String, Number)> {
    let (name, value) = text.rsplit_once('=').context("write NAME=VALUE")?;
    // As an integer, `-0` would lose its sign.
    let int = value.parse().ok().filter(|&int| int != 0 || !value.starts_with('-'));
    let number = int.map(Number::Int).or_else(|| value.parse().ok().map(Number::Float));
    Ok((name.into(), number.with_context(|| format!("`{value}` is not a number"))?))
}

/// All that a plan reads, on its device and with its strides.
pub struct Inputs {
    pub tensors: Vec<(Parameter, Tensor)>,
    scalars: Vec<(Uid, Number)>,
}

impl Inputs {
    /// Finds each by its name. With no file, the tensors are made up.
    pub fn gather(plan: &Plan, path: Option<&Path>, Scalars { given }: &Scalars) -> Result<Self> {
        let (inputs, scalars) = (plan.inputs(), plan.scalars());
        if let Some((name, _)) = given.iter().find(|(name, _)| scalars.iter().all(|scalar| scalar.name() != name)) {
            bail!(
                "there is no scalar `{name}`; the graph has {:?}",
                scalars.iter().map(Parameter::name).collect::<Vec<_>>()
            );
        }
        let file = path.map(Safetensors::read).transpose()?;
        if file.is_some() {
            distinct(inputs.iter().chain(&scalars))?;
        }
        let tensor = |input: Parameter| {
            let tensor = match &file {
                Some(file) => file.get(input.name(), plan.device()).with_context(|| format!("the input {input}"))?,
                None => made_up(&input, plan.device())?,
            };
            let arranged = plan.arrange(input.uid(), &tensor)?;
            Ok((input, arranged))
        };
        let scalar = |scalar: &Parameter| {
            let name = scalar.name();
            let number = match (given.iter().rfind(|each| each.0 == name), &file) {
                (Some(&(_, number)), _) => number,
                (None, Some(file)) if file.contains(name) => {
                    only_element(&file.get(name, &Device::cpu())?).context(format!("the scalar `{name}`"))?
                }
                _ => bail!("the scalar `{name}` has no value: pass --scalar {name}=VALUE"),
            };
            Ok((scalar.uid(), number))
        };
        let scalars = scalars.iter().map(scalar).collect::<Result<_>>()?;
        Ok(Self { tensors: inputs.into_iter().map(tensor).collect::<Result<_>>()?, scalars })
    }

    pub fn bind<'a>(&'a mut self, plan: &'a Plan) -> Binding<'a> {
        let binding = self.scalars.iter().fold(plan.bind(), |binding, &(uid, number)| match number {
            Number::Int(int) => binding.scalar(uid, int),
            Number::Float(float) => binding.scalar(uid, float),
        });
        self.tensors.iter_mut().fold(binding, |binding, (input, tensor)| {
            if input.is_state() { binding.input(input.uid(), tensor) } else { binding.input(input.uid(), &*tensor) }
        })
    }
}

/// A file tells tensors apart only by name.
pub fn distinct<'a>(parameters: impl IntoIterator<Item = &'a Parameter>) -> Result<()> {
    let mut names = HashSet::new();
    let repeated = parameters.into_iter().map(Parameter::name).find(|&name| !names.insert(name));
    repeated.map_or(Ok(()), |name| bail!("two parameters are named `{name}`, and a file cannot hold both: rename one"))
}

fn only_element(tensor: &Tensor) -> Result<Number> {
    ensure!(tensor.numel() == 1, "it must have one element, and has the shape {:?}", tensor.shape());
    Ok(match tensor.dtype() {
        DType::Bool => Number::Int(tensor.to_vec::<bool>()?[0].into()),
        DType::U8 => Number::Int(tensor.to_vec::<u8>()?[0].into()),
        DType::I8 => Number::Int(tensor.to_vec::<i8>()?[0].into()),
        DType::U32 => Number::Int(tensor.to_vec::<u32>()?[0].into()),
        DType::I32 => Number::Int(tensor.to_vec::<i32>()?[0].into()),
        DType::I64 => Number::Int(tensor.to_vec::<i64>()?[0]),
        DType::F16 => Number::Float(tensor.to_vec::<f16>()?[0].into()),
        DType::BF16 => Number::Float(tensor.to_vec::<bf16>()?[0].into()),
        DType::F32 => Number::Float(tensor.to_vec::<f32>()?[0].into()),
        _ => Number::Float(tensor.to_vec::<f64>()?[0]),
    })
}

/// Floats that vary within (0, 1), or ones of the other types.
fn made_up(input: &Parameter, device: &Device) -> Result<Tensor> {
    let (shape, strides) = input
        .shape()
        .zip(input.strides())
        .with_context(|| format!("the input {input} has dynamic sizes: pass --inputs"))?;
    let reach = shape.iter().zip(&strides).map(|(size, stride)| size.saturating_sub(1).saturating_mul(*stride));
    let (span, dtype, mut bytes) = (reach.fold(1, usize::saturating_add), input.dtype(), Vec::new());
    bytes.try_reserve_exact(span.saturating_mul(dtype.bits() / 8)).with_context(|| format!("the input {input}"))?;
    for at in 0..span {
        let float = (at * 37 % 101 + 1) as f32 / 128.0;
        let bits = match dtype {
            DType::F16 => f16::from_f32(float).to_bits().into(),
            DType::BF16 => bf16::from_f32(float).to_bits().into(),
            DType::F32 => float.to_bits().into(),
            DType::F64 => f64::from(float).to_bits(),
            _ => 1u64,
        };
        bytes.extend(&bits.to_le_bytes()[..dtype.bits() / 8]);
    }
    Ok(Tensor::from_bytes(&bytes, [span], dtype, device)?.as_strided(shape, strides, 0)?)
}
