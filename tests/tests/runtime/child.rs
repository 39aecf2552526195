//! Runs a test of this program again, in a process with an environment and a cache of its own.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const JOB: &str = "GPU_JIT_TEST_JOB";

/// What this process was started to do, if a test started it.
pub fn job() -> Option<String> {
    env::var(JOB).ok()
}

/// The command that runs `test`, in which [`job`] gives `job`.
pub fn command(test: &str, job: &str, cache: &Path) -> Command {
    // The shell is there for `ulimit`.
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "trap '' XFSZ; ulimit -f ${FILE_BLOCKS:-unlimited}; exec \"$@\"", "sh"]);
    command.arg(env::current_exe().unwrap()).args(["--exact", test, "--nocapture", "--include-ignored"]);
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("GPU_JIT_CACHE")) {
        command.env_remove(name);
    }
    command.env(JOB, job).env("GPU_JIT_CACHE_DIR", cache).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Waits for success, and gives the warnings that were printed.
#[track_caller]
pub fn finish(child: Child) -> Vec<String> {
    let output = child.wait_with_output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success() && out.contains("running 1 test"), "{}\n{out}\n{errors}", output.status);
    errors.lines().filter(|line| line.starts_with("gpu-jit: warning")).map(str::to_owned).collect()
}

#[track_caller]
pub fn run(command: &mut Command) -> Vec<String> {
    finish(command.spawn().unwrap())
}

/// Writes a shell script. A child writes it, since a file that another thread's child has inherited open cannot be run.
pub fn script(path: PathBuf, body: &str) -> PathBuf {
    let mut write = Command::new("/bin/sh");
    write.args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" > \"$0\" && chmod +x \"$0\""]).arg(&path).arg(body);
    assert!(write.status().unwrap().success());
    path
}

/// Makes a child of root as unable to write a read-only folder as any other user is.
pub fn obeying_modes(command: &mut Command) -> &mut Command {
    #[cfg(target_os = "linux")]
    {
        const CAP_DAC_OVERRIDE: libc::c_ulong = 1;
        let give_up = || {
            // SAFETY: the call takes no pointer. It fails for other users, who lack the capability anyway.
            unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_DAC_OVERRIDE) };
            Ok(())
        };
        // SAFETY: one system call may be made between fork and exec.
        unsafe { std::os::unix::process::CommandExt::pre_exec(command, give_up) };
    }
    command
}
