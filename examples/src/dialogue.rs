//! Between a conversation and its tokens: the chat template and the tokenizer.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::Checkpoint;

/// One turn of a conversation.
#[derive(Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What is said.
    pub content: String,
}

/// A model's way of writing conversations. With random weights there is none, and each byte is a token.
#[derive(Default)]
pub struct Dialogue {
    tokenizer: Option<Tokenizer>,
    /// A base model has none, and continues the text as it is.
    template: Option<String>,
    /// `bos_token` and the like, which templates use.
    special: BTreeMap<String, String>,
    stops: Vec<u64>,
}

impl Dialogue {
    /// Reads the tokenizer and its settings.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let (Some(repo), Some(tokenizer)) = (&checkpoint.repo, checkpoint.tokenizer()?) else {
            return Ok(Self::default());
        };
        let settings: BTreeMap<String, Value> = repo.json("tokenizer_config.json")?;
        let text = |token: &Value| Some(token.as_str().or(token["content"].as_str())?.to_owned());
        let special = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let special: BTreeMap<_, _> = special.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect();

        let template = match settings.get("chat_template") {
            Some(Value::String(template)) => Some(template.clone()),
            Some(Value::Array(named)) => {
                named.iter().find(|it| it["name"] == "default").and_then(|it| text(&it["template"]))
            }
            _ => repo.optional("chat_template.jinja")?.map(std::fs::read_to_string).transpose()?,
        };
        let ends = checkpoint.config::<Value>()?["eos_token_id"].take();
        let mut stops: Vec<_> =
            ends.as_array().into_iter().flatten().chain([&ends]).filter_map(Value::as_u64).collect();
        stops.extend(special.get("eos_token").and_then(|token| tokenizer.token_to_id(token)).map(u64::from));
        Ok(Self { tokenizer: Some(tokenizer), template, special, stops })
    }

    /// The tokens that ask for the assistant's next turn.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return self.tokens(&messages.iter().map(|message| message.content.as_str()).collect::<String>(), true);
        };
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let mut variables = json!(self.special);
        (variables["messages"], variables["add_generation_prompt"]) = (json!(messages), true.into());
        self.tokens(&jinja.render_str(template, Serde(variables)).context("the chat template failed")?, false)
    }

    /// The tokens of a text, and with `framed` those that the model puts around one.
    pub fn tokens(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.tokenizer else { return Ok(text.bytes().map(u32::from).collect()) };
        Ok(tokenizer.encode(text, framed).map_err(Error::from_boxed)?.get_ids().into())
    }

    /// The text of some tokens. With no tokenizer it is their numbers.
    pub fn text(&self, tokens: &[u32]) -> Result<String> {
        let Some(tokenizer) = &self.tokenizer else { return Ok(tokens.iter().map(|id| format!("{id} ")).collect()) };
        tokenizer.decode(tokens, true).map_err(Error::from_boxed)
    }

    /// Whether this token ends a turn.
    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token.into())
    }
}
