//! Declaring a C library's interface once, for both the loader and the check against its header.

use std::error::Error;

use libloading::os::unix::Library;

use crate::{PinError, Result};

/// Loads a library for good: a driver's threads and exit handlers outlive any use of it.
pub(super) fn load(name: &str) -> Result<Library> {
    if cfg!(target_feature = "crt-static") {
        let why = format!("this build is statically linked, so it cannot load {name}");
        return Err(PinError::unavailable(why));
    }
    let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: loading CUDA or GDRCopy runs nothing that makes demands on the caller.
    unsafe { Library::open(Some(name), flags) }.map_err(|error| unusable(&error))
}

/// The loader's own message names the file, and the symbol if one is missing.
pub(super) fn unusable(error: &libloading::Error) -> PinError {
    PinError::unavailable(error.source().unwrap_or(error).to_string())
}

/// Declares types, constants and a struct `Functions`, in which the optional ones may be `None`.
macro_rules! interface {
    (
        library $file:literal;
        types { $($alias:ident = $aliased:ty;)* }
        constants { $($constant:ident: $kind:ty = $value:literal;)* }
        functions { $($name:ident($($argument:ty),*) -> $result:ty;)* }
        optional { $($extra:ident($($extra_argument:ty),*) -> $extra_result:ty;)* }
    ) => {
        $(#[allow(non_camel_case_types)] type $alias = $aliased;)*
        $(pub(super) const $constant: $kind = $value;)*

        #[derive(Debug)]
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $($extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)*
        }

        impl Functions {
            fn load() -> $crate::Result<Self> {
                use $crate::sys::library::{load, unusable};
                let library = load($file)?;
                Ok(Self {
                    // SAFETY: the type is the header's, and the library is never unloaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|e| unusable(&e))?,)*
                    // SAFETY: the same.
                    $($extra: unsafe { library.get(stringify!($extra)) }.ok().map(|found| *found),)*
                })
            }
        }

        #[cfg(test)]
        pub(super) const DECLARED: $crate::sys::headers::Declared = $crate::sys::headers::Declared {
            sizes: &[$((stringify!($alias), size_of::<$alias>())),*],
            constants: &[$((stringify!($constant), $value)),*],
            functions: &[
                $((stringify!($name), &[$(stringify!($argument)),*], stringify!($result)),)*
                $((stringify!($extra), &[$(stringify!($extra_argument)),*], stringify!($extra_result)),)*
            ],
        };
    };
}

pub(super) use interface;
