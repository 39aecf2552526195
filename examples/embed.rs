//! Sentence embeddings from all-MiniLM-L6-v2, with the whole encoder as one `#[gpu_jit]` function.

use std::io::stdin;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use clap::Parser;
use gpu_jit::Module;
use gpu_jit_examples::bert::{Bert, ENCODER};
use gpu_jit_examples::{Source, built, finish, newest_plan};
use tokenizers::TruncationParams;

/// Embeds texts with a BERT model (by default sentence-transformers/all-MiniLM-L6-v2), and prints their similarities.
#[derive(Parser)]
#[command(name = "embed")]
struct Args {
    /// With none, each line of standard input is a text, and an empty line ends a batch
    texts: Vec<String>,
    #[command(flatten)]
    source: Source,
    /// Print only the embeddings: an array of arrays for each batch
    #[arg(long)]
    json: bool,
    /// Build a plan for each batch size and length, and not one for all
    #[arg(long = "static")]
    fixed: bool,
    /// Print the plan
    #[arg(long, conflicts_with = "json")]
    plan: bool,
    /// Save the plan as a module, which runs with no compiler
    #[arg(long, value_name = "FOLDER", requires = "texts")]
    export: Option<PathBuf>,
    /// What to export for, such as x86-64-v3 or sm_90 [default: the device's target]
    #[arg(long, requires = "export")]
    target: Option<String>,
    /// Run a module that --export saved. It is native code: load only your own
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["export", "fixed"])]
    module: Option<PathBuf>,
}

fn main() -> ExitCode {
    finish(run(&Args::parse()))
}

fn run(args: &Args) -> Result<()> {
    let checkpoint = Bert::open(&args.source)?;
    let (model, device) = (Bert::load(&checkpoint)?, &checkpoint.device);
    let mut tokenizer = checkpoint.tokenizer()?;
    if let Some(tokenizer) = &mut tokenizer {
        let limit = TruncationParams { max_length: model.context(), ..Default::default() };
        tokenizer.with_truncation(Some(limit)).map_err(Error::from_boxed)?;
    }
    let tokens = |text: &String| -> Result<Vec<u32>> {
        // Random weights come with no tokenizer, so there each byte is a token.
        let Some(tokenizer) = &tokenizer else {
            return Ok(text.bytes().take(model.context()).map(u32::from).collect());
        };
        let encoding = tokenizer.encode(text.as_str(), true).map_err(Error::from_boxed)?;
        if !encoding.get_overflowing().is_empty() {
            eprintln!("warning: a text is cut to the model's limit of {} tokens", model.context());
        }
        Ok(encoding.get_ids().into())
    };
    // SAFETY: the user names a module that they exported, as the flag's help asks.
    let module = args.module.as_ref().map(|folder| unsafe { Module::open(folder)?.load(device) }).transpose()?;

    let answer = |texts: &[String]| -> Result<()> {
        let batch = model.batch(&texts.iter().map(tokens).collect::<Result<Vec<_>>>()?, 1)?;
        let timed = || {
            let start = Instant::now();
            let output = match &module {
                Some(plan) => model.embed_with(plan, &batch)?,
                None => model.embed(&batch, !args.fixed)?,
            };
            anyhow::Ok((output.to_vec::<f32>()?, start.elapsed().as_secs_f64() * 1e3))
        };
        let (values, cold) = timed()?;
        let embeddings: Vec<_> = values.chunks(values.len() / texts.len()).collect();
        if args.json {
            println!("{}", serde_json::to_string(&embeddings)?);
            return Ok(());
        }
        print_similarities(texts, &embeddings);
        let plan = module.clone().map_or_else(|| newest_plan(ENCODER), Ok)?;
        println!("device:  {}\nkernels: {}", device.describe(), plan.kernel_count());
        if let Ok(cache) = built(ENCODER) {
            println!("plans:   {}, built or loaded in {:.1} ms", cache.misses, cache.build_time.as_secs_f64() * 1e3);
        }
        println!("cold:    {cold:.1} ms\ncached:  {:.1} ms", timed()?.1);
        if args.plan {
            println!("\n{plan}");
        }
        Ok(())
    };

    if args.texts.is_empty() {
        return read_batches(answer);
    }
    answer(&args.texts)?;
    if let Some(folder) = &args.export {
        newest_plan(ENCODER)?.export(folder, &args.target.clone().unwrap_or_else(|| device.target()))?;
    }
    Ok(())
}

/// Answers each batch on standard input as soon as it ends.
fn read_batches(answer: impl Fn(&[String]) -> Result<()>) -> Result<()> {
    let (mut texts, mut answered) = (Vec::new(), false);
    for line in stdin().lines().chain([Ok(String::new())]) {
        match line? {
            text if !text.is_empty() => texts.push(text),
            _ if texts.is_empty() => {}
            _ => {
                answer(&std::mem::take(&mut texts))?;
                answered = true;
            }
        }
    }
    ensure!(answered, "there is no text to embed: give some as arguments, or on standard input");
    Ok(())
}

/// The cosine of each pair, as a matrix with a text at the end of each row.
fn print_similarities(texts: &[String], embeddings: &[&[f32]]) {
    println!("similarities:");
    for (text, a) in texts.iter().zip(embeddings) {
        for b in embeddings {
            print!("{:8.4}", a.iter().zip(*b).map(|(a, b)| a * b).sum::<f32>());
        }
        println!("  {text}");
    }
}
