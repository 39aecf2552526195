//! Colours generated C and CUDA for a terminal.

const KEYWORDS: &str = "break const continue define do else endif extern for if inline pragma restrict return \
                        sizeof static struct switch typedef union volatile while";
const TYPES: &str = "bool char double float int long short signed unsigned void";

/// The text with ANSI colours around its comments, numbers, keywords and types.
pub(crate) fn colored(mut text: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut out = String::new();
    while let Some(first) = text.chars().next() {
        let until = |end: Option<usize>| end.unwrap_or(text.len());
        let (length, color) = if text.starts_with("//") {
            (until(text.find('\n')), Some(90))
        } else if text.starts_with("/*") {
            (until(text.find("*/").map(|end| end + 2)), Some(90))
        } else if first.is_ascii_digit() {
            (until(text.find(|c| !is_word(c) && c != '.')), Some(33))
        } else if is_word(first) {
            let word = &text[..until(text.find(|c| !is_word(c)))];
            let among = |list: &str| list.split(' ').any(|each| each == word);
            let keyword = among(KEYWORDS) || word.starts_with("__");
            (word.len(), if keyword { Some(35) } else { among(TYPES).then_some(36) })
        } else {
            (first.len_utf8(), None)
        };
        let (token, rest) = text.split_at(length);
        match color {
            Some(color) => out += &format!("\x1b[{color}m{token}\x1b[0m"),
            None => out += token,
        }
        text = rest;
    }
    out
}
