//! Finding a library, and tables of its functions.

use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Result, err};

/// One of NVIDIA's libraries.
pub(super) struct Wanted<'a> {
    /// For people.
    pub title: &'a str,
    /// Its name between `lib` and `.so`.
    pub stem: &'a str,
    /// The major versions that will do, best first.
    pub majors: &'a [u32],
    /// How to get it.
    pub remedy: &'a str,
}

impl Wanted<'_> {
    /// The copy that the process already uses, or the first in `GPU_JIT_CUDA_PATH`, on the loader's
    /// path or in the toolkit. It is never unloaded.
    pub fn open(&self) -> Result<&'static Library> {
        let plain = format!("lib{}.so", self.stem);
        let versioned: Vec<_> = self.majors.iter().map(|major| format!("{plain}.{major}")).collect();
        // cudarc asks for the plain name. We search for no file by it: that may be any version, or the driver's stub.
        let mut found = [&plain].into_iter().chain(&versioned).find_map(|name| already_loaded(name));

        let listed = std::env::var_os("GPU_JIT_CUDA_PATH").unwrap_or_default();
        let toolkit = std::env::var_os("CUDA_HOME").map_or_else(|| "/usr/local/cuda".into(), PathBuf::from);
        let listed = std::env::split_paths(&listed).filter(|folder| !folder.as_os_str().is_empty());
        let mut refusal = String::new();
        for folder in listed.chain([PathBuf::new(), toolkit.join("lib64")]) {
            for path in versioned.iter().map(|name| folder.join(name)) {
                if found.is_some() {
                    break;
                }
                // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
                match unsafe { Library::new(&path) } {
                    Ok(library) => {
                        self.load_companions(&folder);
                        found = Some(library);
                    }
                    Err(error) if path.is_absolute() && path.exists() => refusal = format!(" ({})", cause(&error)),
                    Err(_) => {}
                }
            }
        }
        let (title, file, remedy) = (self.title, versioned.join(" or "), self.remedy);
        let library = found.ok_or_else(|| err!(Unavailable, "{title} ({file}) was not found{refusal}: {remedy}"))?;
        Ok(Box::leak(Box::new(library)))
    }

    /// NVRTC asks the loader for `libnvrtc-builtins`, which lies beside it and perhaps off the loader's path.
    fn load_companions(&self, folder: &Path) {
        let prefix = format!("lib{}-builtins.so.", self.stem);
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                // SAFETY: as for the library itself.
                std::mem::forget(unsafe { Library::new(entry.path()) });
            }
        }
    }
}

fn cause(error: &dyn std::error::Error) -> String {
    error.source().unwrap_or(error).to_string()
}

#[cfg(target_os = "linux")]
fn already_loaded(name: &str) -> Option<Library> {
    use libloading::os::unix;
    const RTLD_NOLOAD: i32 = 4;
    // SAFETY: with this flag nothing is loaded, so no code runs.
    unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | RTLD_NOLOAD) }.ok().map(Library::from)
}

#[cfg(not(target_os = "linux"))]
fn already_loaded(_: &str) -> Option<Library> {
    None
}

/// Declares a table of C functions, and `bind`, which fills it from a library. Handles are `usize`.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($parameter:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(in crate::cuda) struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl $table {
            fn bind(wanted: &super::library::Wanted) -> crate::error::Result<Self> {
                let library = wanted.open()?;
                Ok(Self {$(
                    // SAFETY: the type is that of the library's header, and the library is never unloaded.
                    $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| {
                        let (title, remedy) = (wanted.title, wanted.remedy);
                        crate::error::err!(Unavailable, "{title} is too old to have {}: {remedy}", stringify!($name))
                    })?,
                )*})
            }
        }
    };
}
pub(super) use functions;
