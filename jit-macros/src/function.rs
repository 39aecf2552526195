//! The function under an attribute: what it takes, and whether it can be cached.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::spanned::Spanned;
use syn::{Error, FnArg, Ident, ItemFn, Meta, Pat, PatType, Path, ReceiverKind, Result, ReturnType, Type, parse_quote};

use crate::settings::{Macro, Settings};

/// How an argument is passed.
#[derive(Clone, Copy, PartialEq)]
pub enum Passed {
    Shared,
    Mutable,
    Owned,
}

pub struct Argument {
    pub name: Ident,
    pub passed: Passed,
    /// That of its type, which is blamed if it has no key.
    pub span: Span,
}

pub struct Function {
    /// Without the `g` parameter and the stacked attribute.
    pub item: ItemFn,
    pub settings: Settings,
    /// False for `#[graph_cache]` alone.
    pub builds_plan: bool,
    pub graph: Option<PatType>,
    pub arguments: Vec<Argument>,
    /// The other attribute, if both are there.
    pub stacked: Option<Path>,
    /// The first mistake.
    pub error: Option<Error>,
}

impl Function {
    pub fn new(attribute: Macro, arguments: TokenStream, item: ItemFn) -> Self {
        let mut settings = Settings::default();
        let error = settings.read(attribute, arguments).err();
        let builds_plan = attribute == Macro::Jit;
        let mut function = Self { item, settings, builds_plan, graph: None, arguments: vec![], stacked: None, error };
        for step in [function.absorb(attribute), function.take_graph(), function.check(), function.list_arguments()] {
            function.error = function.error.or(step.err());
        }
        function
    }

    /// What the body returns.
    pub fn output(&self) -> Type {
        match &self.item.sig.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, output) => (**output).clone(),
        }
    }

    /// Takes over the other attribute, so that the two make one cache.
    fn absorb(&mut self, first: Macro) -> Result<()> {
        let mut result = Ok(());
        for attribute in std::mem::take(&mut self.item.attrs) {
            let is = |known: &Macro| attribute.path().segments.last().is_some_and(|last| last.ident == known.name());
            let Some(second) = [Macro::Jit, Macro::Cache].into_iter().find(is) else {
                self.item.attrs.push(attribute);
                continue;
            };
            if second == first || self.stacked.replace(attribute.path().clone()).is_some() {
                result = Err(Error::new_spanned(&attribute, "this attribute is here twice: merge the two"));
            }
            self.builds_plan |= second == Macro::Jit;
            if let Meta::List(list) = attribute.meta {
                result = result.and(self.settings.read(second, list.tokens));
            }
        }
        result
    }

    fn take_graph(&mut self) -> Result<()> {
        let mut result = Ok(());
        for input in std::mem::take(&mut self.item.sig.inputs) {
            match input {
                FnArg::Typed(graph) if self.builds_plan && is_graph(&graph.ty) => {
                    if passed(&graph.ty) != Passed::Shared {
                        result = Err(Error::new_spanned(&graph.ty, "write `&Graph`: the wrapper lends the graph"));
                    } else if self.graph.is_some() {
                        result = Err(Error::new_spanned(&graph, "a function traces one graph: remove this parameter"));
                    }
                    self.graph = Some(graph);
                }
                other => self.item.sig.inputs.push(other),
            }
        }
        result
    }

    fn check(&self) -> Result<()> {
        let (signature, output) = (&self.item.sig, self.output());
        let (span, message) = if let Some(token) = signature.asyncness {
            (token.span, "a cached function cannot be `async`: remove this, and await before the call")
        } else if let Some(token) = signature.constness {
            (token.span, "a cached function cannot be `const`: remove this")
        } else if let Some(span) = find(output.to_token_stream(), "impl") {
            (span, "a cached function cannot return `impl Trait`: name the type")
        } else if self.builds_plan && self.graph.is_none() && lacks_graph(&output) {
            (signature.ident.span(), "add the parameter `g: &Graph`, or make a graph and return `(Graph, values)`")
        } else {
            return Ok(());
        };
        Err(Error::new(span, message))
    }

    fn list_arguments(&mut self) -> Result<()> {
        for input in &self.item.sig.inputs {
            self.arguments.push(match input {
                FnArg::Receiver(receiver) => {
                    let passed = match &receiver.kind {
                        ReceiverKind::Reference(_, _, None) => Passed::Shared,
                        ReceiverKind::Reference(..) => Passed::Mutable,
                        ReceiverKind::Typed(_, ty) => passed(ty),
                        _ => Passed::Owned,
                    };
                    Argument { name: receiver.self_token.into(), passed, span: receiver.self_token.span }
                }
                FnArg::Typed(PatType { pat, ty, .. }) => match &**pat {
                    Pat::Ident(plain) if plain.by_ref.is_none() && plain.subpat.is_none() => {
                        Argument { name: plain.ident.clone(), passed: passed(ty), span: peel(ty).span() }
                    }
                    _ => {
                        let message = "give this argument a plain name, and take it apart in the body";
                        return Err(Error::new_spanned(pat, message));
                    }
                },
            });
        }
        Ok(())
    }
}

/// Looks through the parentheses, seen or not, that `macro_rules` puts around a type.
fn bare(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(paren) => bare(&paren.elem),
        _ => ty,
    }
}

fn peel(ty: &Type) -> &Type {
    if let Type::Reference(reference) = bare(ty) { bare(&reference.elem) } else { bare(ty) }
}

fn passed(ty: &Type) -> Passed {
    match bare(ty) {
        Type::Reference(reference) if reference.mutability.is_some() => Passed::Mutable,
        Type::Reference(_) => Passed::Shared,
        _ => Passed::Owned,
    }
}

pub fn is_named(ty: &Type, name: &str) -> bool {
    matches!(bare(ty), Type::Path(path) if path.path.segments.last().is_some_and(|last| last.ident == name))
}

fn is_graph(ty: &Type) -> bool {
    is_named(peel(ty), "Graph")
}

/// Whether a result surely holds no graph. One whose type is an alias is left to the type checker.
fn lacks_graph(output: &Type) -> bool {
    let mentions = |word| find(output.to_token_stream(), word).is_some();
    !mentions("Graph") && (mentions("Value") || matches!(output, Type::Tuple(unit) if unit.elems.is_empty()))
}

/// Where `word` first occurs in `tokens`, at any depth.
pub fn find(tokens: TokenStream, word: &str) -> Option<Span> {
    tokens.into_iter().find_map(|token| match token {
        TokenTree::Ident(ident) if ident == word => Some(ident.span()),
        TokenTree::Group(group) => find(group.stream(), word),
        _ => None,
    })
}
