//! Sharing a plan's sources among parallel runs of a compiler.

use super::{Artifact, Source};
use crate::error::{Result, err};

/// At most `runs` groups, none empty, with about equal amounts of text.
pub(crate) fn balance(mut sources: Vec<&Source>, runs: usize) -> Vec<Vec<&Source>> {
    let mut groups = vec![(0, Vec::new()); runs.min(sources.len())];
    sources.sort_by_key(|source| std::cmp::Reverse(source.text.len()));
    for source in sources {
        if let Some((size, group)) = groups.iter_mut().min_by_key(|(size, _)| *size) {
            *size += source.text.len();
            group.push(source);
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// Compiles each group on a thread of its own.
pub(crate) fn in_parallel(
    groups: &[Vec<&Source>],
    compile: impl Fn(&[&Source]) -> Result<Artifact> + Sync,
) -> Result<Vec<Artifact>> {
    /// NVRTC recurses on its caller's stack.
    const STACK_BYTES: usize = 64 << 20;
    std::thread::scope(|scope| {
        let (compile, thread) = (&compile, || std::thread::Builder::new().stack_size(STACK_BYTES));
        let runs: Vec<_> = groups.iter().map(|group| thread().spawn_scoped(scope, move || compile(group))).collect();
        let finish = |run: std::io::Result<std::thread::ScopedJoinHandle<'_, _>>| {
            let run = run.map_err(|error| err!(Compile, "cannot start a thread for the compiler: {error}"))?;
            run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        runs.into_iter().map(finish).collect()
    })
}
