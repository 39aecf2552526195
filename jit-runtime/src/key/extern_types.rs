//! Keys for other crates' types, to which the orphan rule denies an impl of `CacheKey`.
//!
//! The macros write each value as `Part(&value).write(..)`. That is the inherent method if the type has
//! `CacheKey`, and else the one of [`Fallback`], which asks for [`Extern`].

use std::any::type_name;
use std::rc::Rc;
use std::sync::Arc;

use super::CacheKey;
use super::writer::{KeyWriter, Tag};
use crate::trace::inputs::{Dyn, ForeignTensor, via};

/// Registers a key function for another crate's type. The type can then be an argument of any cached
/// function or a field of any derived key, bare or in an `Option`, a slice, a `Vec` or a pointer.
///
/// ```
/// use std::time::Duration;
///
/// gpu_jit::register_key!(Duration, |duration| duration.as_nanos());
///
/// #[gpu_jit::graph_cache]
/// fn samples(length: Duration) -> u128 {
///     length.as_millis() * 16
/// }
/// assert_eq!(samples(Duration::from_secs(1)), 16_000);
/// ```
#[macro_export]
macro_rules! register_key {
    ($type:ty, $function:expr $(,)?) => {
        const _: () = {
            pub struct Registration;
            impl $crate::__private::Extern<Registration> for $type {
                fn write<'a>(&'a self, key: &mut $crate::KeyWriter<'a>) {
                    key.registered(self, $function);
                }
            }
        };
    };
}

/// The key of a type that has no `CacheKey`. `Via` is a type of the crate that gave it one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a cache key",
    label = "this has no `CacheKey`",
    note = "add `#[derive(CacheKey)]` to a type of your own, and the bound `T: CacheKey` to a type parameter",
    note = "for another crate's type, write `gpu_jit::register_key!(Type, key_function)`",
    note = "pass a closure as `Func(f)`, or as `Func::keyed(captured_values, f)` if it captures",
    note = "or leave it out, with `key = path` on the function or `#[cache_key(skip)]` on the field"
)]
pub trait Extern<Via> {
    /// As `CacheKey::key`.
    fn write<'a>(&'a self, key: &mut KeyWriter<'a>);

    /// As `CacheKey::key_mut`.
    fn write_mut<'a>(&'a mut self, key: &mut KeyWriter<'a>) {
        Self::write(self, key);
    }
}

impl<'a> KeyWriter<'a> {
    #[doc(hidden)]
    pub fn registered<T: ?Sized, K: CacheKey>(&mut self, value: &'a T, function: impl FnOnce(&'a T) -> K) {
        self.framed(Some((typeid::of::<T>(), type_name::<T>())), |key| key.temporary("", &function(value)));
    }
}

macro_rules! externs {
    ($([$($generics:tt)*] $via:ty, $name:ty, |$this:ident, $key:ident| $walk:expr $(, $walk_mut:expr)?;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Extern<$via> for $name {
            fn write<'a>(&'a self, $key: &mut KeyWriter<'a>) {
                let $this = self;
                $walk
            }

            $(fn write_mut<'a>(&'a mut self, $key: &mut KeyWriter<'a>) {
                let $this = self;
                $walk_mut
            })?
        }
    )*};
}

externs! {
    [T: ForeignTensor + ?Sized] via::Loan, T, |this, key| key.tensor(this), key.tensor_mut(this);
    [V, T: Extern<V> + ?Sized] via::Inner<V>, &T, |this, key| T::write(this, key);
    [V, T: Extern<V> + ?Sized] via::Inner<V>, &mut T, |this, key| T::write(this, key), T::write_mut(this, key);
    [V, T: Extern<V> + ?Sized] via::Inner<V>, Box<T>, |this, key| T::write(this, key), T::write_mut(this, key);
    [V, T: Extern<V> + ?Sized] via::Inner<V>, Rc<T>, |this, key| T::write(this, key);
    [V, T: Extern<V> + ?Sized] via::Inner<V>, Arc<T>, |this, key| T::write(this, key);
    [V, T: Extern<V>] via::Inner<V>, Dyn<T>, |this, key|
        key.freeing(this.axes, |key| this.tensor.write(key)),
        key.freeing(this.axes, |key| this.tensor.write_mut(key));
    [V, T: Extern<V>] via::Inner<V>, Option<T>, |this, key|
        key.optional::<T, _>(this.as_ref(), |key, value| value.write(key)),
        key.optional::<T, _>(this.as_mut(), |key, value| value.write_mut(key));
    [V, T: Extern<V>] via::Inner<V>, [T], |this, key|
        key.items::<T, _>(Tag::Sequence, this.iter(), |key, item| item.write(key)),
        key.items::<T, _>(Tag::Sequence, this.iter_mut(), |key, item| item.write_mut(key));
    [V, T: Extern<V>] via::Inner<V>, Vec<T>, |this, key| <[T]>::write(this, key), <[T]>::write_mut(this, key);
    [V, T: Extern<V>, const N: usize] via::Inner<V>, [T; N], |this, key|
        <[T]>::write(this, key),
        <[T]>::write_mut(this, key);
}

/// A borrowed argument or field.
pub struct Part<Borrow>(pub Borrow);

impl<'a, T: CacheKey + ?Sized> Part<&'a T> {
    /// Writes it to the key.
    #[inline(always)]
    pub fn write(self, name: &str, key: &mut KeyWriter<'a>) {
        key.field(name, self.0);
    }
}

impl<'a, T: CacheKey + ?Sized> Part<&'a mut T> {
    /// Writes it to the key.
    #[inline(always)]
    pub fn write(self, name: &str, key: &mut KeyWriter<'a>) {
        key.field_mut(name, self.0);
    }
}

/// What `Part::write` means for a type that has no `CacheKey`.
pub trait Fallback<'a, T: ?Sized> {
    /// Writes it to the key.
    fn write<Via>(self, name: &str, key: &mut KeyWriter<'a>)
    where
        T: Extern<Via>;
}

impl<'a, T: ?Sized> Fallback<'a, T> for Part<&'a T> {
    fn write<Via>(self, name: &str, key: &mut KeyWriter<'a>)
    where
        T: Extern<Via>,
    {
        key.within(name, |key| self.0.write(key));
    }
}

impl<'a, T: ?Sized> Fallback<'a, T> for Part<&'a mut T> {
    fn write<Via>(self, name: &str, key: &mut KeyWriter<'a>)
    where
        T: Extern<Via>,
    {
        key.within(name, |key| self.0.write_mut(key));
    }
}
