//! Each misuse gives one error, at the user's own token. `TRYBUILD=overwrite` writes the messages anew.

use std::fs;

#[test]
fn each_misuse_gives_one_error_on_its_own_line() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");

    let files = fs::read_dir("tests/misuse").unwrap().map(|entry| entry.unwrap().path());
    for source in files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")) {
        let [code, messages] =
            [&source, &source.with_extension("stderr")].map(|path| fs::read_to_string(path).unwrap());
        let marked: Vec<usize> =
            (1..).zip(code.lines()).filter(|(_, line)| line.ends_with("// Wrong")).map(|(n, _)| n).collect();
        let lines: Vec<_> = messages.lines().collect();
        let place = |pair: &[&str]| pair[1].rsplit(':').nth(1).and_then(|line| line.parse().ok()).unwrap_or(0);
        let mut blamed: Vec<usize> = lines.windows(2).filter(|pair| pair[0].starts_with("error")).map(place).collect();
        blamed.sort_unstable();
        assert_eq!(blamed, marked, "{}", source.display());
    }
}
