//! The text of one C function, and the call that goes with it.

use std::fmt::{Display, Write};

use crate::cpu::calls::call;
use crate::cpu::routine::Spec;
use crate::dtype::DType;
use crate::expr::{Atom, Expr};
use crate::kernel::BufferId;
use crate::module::{Arg, Call, Source};

/// Buffers and symbols are named in the order of their first use, so equal work gives equal text.
#[derive(Default)]
pub(super) struct Function {
    body: String,
    depth: usize,
    args: Vec<Arg>,
    symbols: Vec<u32>,
    tasks: Expr,
    scratch: Expr,
}

impl Function {
    pub fn line(&mut self, line: impl Display) {
        let _ = writeln!(self.body, "{:1$}{line}", "", 2 + 2 * self.depth); // A string takes any text.
    }

    pub fn open(&mut self, header: impl Display) {
        self.line(format!("{header} {{").trim_start());
        self.depth += 1;
    }

    pub fn close(&mut self) {
        self.depth -= 1;
        self.line("}");
    }

    pub fn buffer(&mut self, buffer: BufferId, dtype: DType, writes: bool) -> String {
        let place = self.args.iter().position(|arg| arg.buffer == buffer).unwrap_or_else(|| {
            self.args.push(Arg { buffer, dtype, writes });
            self.args.len() - 1
        });
        self.args[place].writes |= writes;
        format!("p{place}")
    }

    pub fn symbol(&mut self, symbol: u32) -> String {
        if !self.symbols.contains(&symbol) {
            self.symbols.push(symbol);
        }
        format!("s{}", self.symbols.iter().take_while(|&&known| known != symbol).count())
    }

    /// An expression of sizes, as C.
    pub fn size(&mut self, expr: &Expr) -> String {
        self.expr(expr, &Atom::to_string)
    }

    /// An expression as C, with its axes and values as `leaf` spells them.
    pub fn expr(&mut self, expr: &Expr, leaf: &dyn Fn(&Atom) -> String) -> String {
        let text = expr.render(&mut |atom| {
            let Some((a, b)) = atom.operands() else {
                return if let Atom::Sym(symbol) = *atom { self.symbol(symbol) } else { leaf(atom) };
            };
            let name = match (atom, crate::expr::Domain::NONE.non_negative(a)) {
                (Atom::Div(..), true) => "udiv",
                (Atom::Mod(..), true) => "umod",
                (Atom::Div(..), _) => "idiv",
                (Atom::Mod(..), _) => "imod",
                (Atom::Min(..), _) => "imin",
                _ => "imax",
            };
            format!("{name}({}, {})", self.expr(a, leaf), self.expr(b, leaf))
        });
        if text.contains([' ', '*', '-']) { format!("({text})") } else { text }
    }

    /// Declares `name`, an array of the thread's own, before the tasks.
    pub fn scratch(&mut self, name: &str, element: &str, bytes: &Expr) {
        let offset = self.size(&self.scratch.clone());
        self.line(format_args!("{element} *restrict {name} = ({element} *)(scratch + {offset});"));
        self.scratch = &self.scratch + bytes.div_ceil(128) * 128;
    }

    /// Runs `body` once for each task, with the counters counting through their extents, the last fastest.
    pub fn each_task<W: AsMut<Self>>(writer: &mut W, counters: &[(String, Expr)], body: impl FnOnce(&mut W)) {
        let function = writer.as_mut();
        function.tasks = Expr::product(counters.iter().map(|(_, extent)| extent));
        let mut step = String::new();
        function.line("i64 rest = begin;");
        for (name, extent) in counters.iter().rev() {
            let extent = function.size(extent);
            function.line(format_args!("i64 {name} = umod(rest, {extent}); rest = udiv(rest, {extent});"));
            let _ = write!(step, "if (++{name} < {extent}) continue; {name} = 0; ");
        }
        function.open("for (i64 task = begin; task < end; task++)");
        body(writer);
        writer.as_mut().line(step.trim_end());
        writer.as_mut().close();
    }

    /// `cost` is the element operations of all the tasks.
    pub fn finish(mut self, name: &str, cost: &Expr) -> (Source, Call) {
        let [tasks, cost, scratch] = [self.tasks.clone(), cost.clone(), self.scratch.clone()].map(|expr| {
            self.size(&expr); // Names its symbols.
            let place = |symbol| self.symbols.iter().position(|&known| known == symbol);
            expr.substitute(&|atom| {
                if let Atom::Sym(symbol) = *atom { Some(Expr::sym(place(symbol)? as u32)) } else { None }
            })
        });
        let mut text =
            String::from("(char *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch) {\n");
        for (place, Arg { dtype, writes, .. }) in self.args.iter().enumerate() {
            let access = if *writes { "" } else { "const " };
            let _ = writeln!(text, "  {access}t_{dtype} *restrict p{place} = (void *)buffers[{place}];");
        }
        for place in 0..self.symbols.len() {
            let _ = writeln!(text, "  const i64 s{place} = scalars[{place}];");
        }
        text = text + &self.body + "}\n";
        let name = Source::name_for(name, &text);
        let scalars = self.symbols.into_iter().map(Expr::sym).collect();
        let call = call(&name, self.args, scalars, &Spec::Generated { tasks, cost, scratch });
        (Source { text: format!("void {name}{text}"), name }, call)
    }
}

impl AsMut<Self> for Function {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
