//! The examples as a user runs them, and the models behind them. The default models are downloaded once.
//!
//! `cargo test -p gpu-jit-examples` builds the examples too; with `--test` it does not.

mod bench;
mod chat;
mod classify;
mod devices;
mod embed;
mod errors;
mod hub;
mod run;

use run::example;

#[test]
fn quickstart_prints_the_norm() {
    // The first row of the sum is 2, 3, 4, 5, whose root mean square is 3.674.
    let text = example("quickstart").succeeds();
    assert_eq!(text.matches("[0.544, 0.816, 2.177, 2.722, 0.000, 0.535, 2.138, 3.207]").count(), 2, "{text}");
    assert!(text.contains(", 1 kernel\n"), "{text}");
}

#[test]
fn conv_counts_the_taps_inside_the_image() {
    let text = example("conv").succeeds();
    assert_eq!(text.matches("a corner is 4, an edge 6 and the inside 9").count(), 2, "{text}");
}
