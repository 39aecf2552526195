//! Which values are the same key.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::marker::PhantomData;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use gpu_jit::cache::Cache;
use gpu_jit::prelude::*;
use gpu_jit::{KeyWriter, TensorDesc, register_key};
use gpu_jit_tests::cpu;

use crate::{counting, read, traced, traces, vector};

/// Checks that the keys of each list are equal, and differ from those of every other.
macro_rules! classes {
    ($([$first:expr $(, $same:expr)*])*) => {
        let cache = Cache::new("classes", 1000);
        $(
            assert_eq!(cache.get(&$first), None, "{}", stringify!($first));
            cache.insert(&$first, stringify!($first)).unwrap();
            $(assert_eq!(cache.get(&$same), Some(stringify!($first)), "{}", stringify!($same));)*
        )*
    };
}

#[test]
fn numbers_carry_their_type_and_every_bit() {
    classes! {
        [1u8] [1u16] [1u32] [1u64] [1u128] [1usize] [1i8] [1i16] [1i32] [1i64] [1i128] [1isize] [true] ['\u{1}']
        [-1i64] [u32::MAX as i64] [1u64 << 32] [1u64 << 63] [1u128 << 64] [1u128 << 96] [1u128 << 127] [0u128]
        [0f32] [-0f32] [0f64] [-0f64] [f16::ZERO] [bf16::ZERO] [f32::from_bits(1)]
        [f32::NAN, f32::NAN] [-f32::NAN]
    }
}

#[test]
fn containers_carry_their_lengths() {
    let pairs = || (0..40).map(|n| (n, n));
    classes! {
        ["a", String::from("a"), Cow::Borrowed("a"), Box::<str>::from("a"), Rc::new("a"), Arc::new(&"a")]
        [""] ["\0"] ["\0a"] ["a\0"] ["abcdefgh"] ["abcdefghi"] [Path::new("b"), Path::new("b").to_owned()]
        [("ab", "c")] [("a", "bc")] [()] [((),)] [(1, (2, 3))] [((1, 2), 3)] [(1, 2, 3)]
        [[1, 2, 3], vec![1, 2, 3], &[1, 2, 3][..]] [[vec![1], vec![2, 3]]] [[vec![1, 2], vec![3]]]
        [Vec::<u8>::new()] [Vec::<i8>::new()] [None::<u8>] [None::<i8>] [Some(None::<u8>)] [Some(0u8)] [0u8]
        [pairs().collect::<BTreeMap<_, _>>(), pairs().collect::<HashMap<_, _>>(), pairs().rev().collect::<HashMap<_, _>>()]
        [BTreeMap::from([(1, 2)])] [BTreeMap::from([(2, 1)])] [BTreeSet::from([1, 2, 3]), HashSet::from([3, 2, 1])]
        [(0..1)] [(0..=1)] [(0, 1)] [PhantomData::<u8>] [PhantomData::<i8>]
    }
}

#[test]
fn a_tensor_is_keyed_by_all_but_its_data_and_offset() {
    let (x, device) = (counting([2, 2], &cpu()), cpu());
    classes! {
        [x, x.copy().unwrap(), counting([3, 2], &device).narrow(0, 1, 2).unwrap()]
        [x.t()] [x.clone().constant()] [x.reshape([4]).unwrap()] [counting([2, 2], &Device::interpreter())]
        [Tensor::zeros([2, 2], DType::I32, &device).unwrap()]
        [x.desc(), TensorDesc::new([2, 2], DType::F32, &device).unwrap()]
        [Dyn::new(&x, [0]), Dyn::new(&counting([9, 2], &device), [0])] [Dyn::new(&x, [1])]
        [device] [Device::interpreter()] [DType::F32] [DType::F16] [Heur::A]
        [Runtime(1f32), Runtime(2f32)] [Runtime(1f64)]
    }
}

#[test]
fn the_derive_handles_structs_enums_generics_skip_and_with() {
    #[derive(CacheKey)]
    struct Meters(u32);
    #[derive(CacheKey)]
    struct Feet(u32);
    #[derive(CacheKey)]
    enum Tree<'a, T, const N: usize> {
        Empty,
        Bare,
        Leaf(&'a T),
        Fork { left: Box<Self>, right: Box<Self> },
    }
    struct NoKey;
    #[derive(CacheKey)]
    struct Partly<I: Iterator, Unkeyed> {
        item: I::Item,
        #[cache_key(skip)]
        _skipped: Unkeyed,
        #[cache_key(with = Duration::as_secs)]
        time: Duration,
    }
    type Small = Tree<'static, u8, 1>;
    let fork = |left, right| Small::Fork { left: Box::new(left), right: Box::new(right) };
    let partly =
        |item, millis| Partly::<std::ops::Range<u8>, _> { item, _skipped: NoKey, time: Duration::from_millis(millis) };
    classes! {
        [Meters(1), Meters(1)] [Meters(2)] [Feet(1)] [1u32]
        [Small::Empty] [Small::Bare] [Tree::<u8, 2>::Empty] [Tree::<i8, 1>::Empty] [Small::Leaf(&1)] [Small::Leaf(&2)]
        [fork(Small::Empty, Small::Bare)] [fork(Small::Bare, Small::Empty)]
        [partly(1, 1000), partly(1, 1999)] [partly(1, 2000)] [partly(2, 1000)]
    }
}

#[test]
fn a_key_written_by_hand_is_framed_by_its_type() {
    struct Bytes<const KIND: u8>(&'static [u8]);
    impl<const KIND: u8> CacheKey for Bytes<KIND> {
        fn key<'a>(&'a self, key: &mut KeyWriter<'a>) {
            self.0.iter().for_each(|byte| key.field("byte", byte));
        }
    }
    classes! {
        [Bytes::<0>(&[1]), Bytes::<0>(&[1])] [Bytes::<1>(&[1])] [1u8]
        [[Bytes::<0>(&[1, 2]), Bytes(&[3])]] [[Bytes::<0>(&[1]), Bytes(&[2, 3])]]
    }
}

#[test]
fn a_tensor_in_a_computed_key_is_still_bound() {
    #[derive(CacheKey)]
    struct Locked(#[cache_key(with = unlock)] std::sync::Mutex<Tensor>);
    fn unlock(tensor: &std::sync::Mutex<Tensor>) -> Tensor {
        tensor.lock().unwrap().clone()
    }
    #[gpu_jit(run)]
    fn negated(g: &Graph, locked: &Locked) -> Value {
        -g.input(unlock(&locked.0))
    }
    assert_eq!([1.0, 2.0].map(|x| read(negated(&Locked(vector(&[x], &cpu()).into())))), [[-1.0], [-2.0]]);
}

#[test]
fn functions_are_keyed_by_identity_and_closures_by_what_they_capture() {
    #[gpu_jit(run)]
    fn apply(g: &Graph, x: &Tensor, f: Func<impl Fn(Value) -> Value, impl CacheKey>) -> Value {
        traced();
        f(g.input(x))
    }
    #[gpu_jit(run)]
    fn point(g: &Graph, x: &Tensor, f: fn(Value) -> Value) -> Value {
        traced();
        f(g.input(x))
    }
    let x = vector(&[-2.0], &cpu());
    for built in [8, 0] {
        let plus = |step: f32| apply(&x, Func::keyed(step, move |x| x + step));
        let named = [apply(&x, Func(Value::relu)), apply(&x, Func(Value::abs))];
        let closures = [apply(&x, Func(|x| x * 3)), apply(&x, Func(|x| x * 4)), plus(1.0), plus(5.0)];
        let all = named.into_iter().chain(closures).chain([point(&x, Value::relu), point(&x, Value::abs)]);
        assert_eq!(all.flat_map(read).collect::<Vec<_>>(), [0.0, 2.0, -6.0, -8.0, -1.0, 3.0, 0.0, 2.0]);
        assert_eq!(traces(), built);
    }
}

register_key!(std::net::Ipv4Addr, |address| address.octets());

#[test]
fn a_registered_key_serves_every_function() {
    use std::net::Ipv4Addr;
    #[derive(CacheKey)]
    struct Peers(Vec<Ipv4Addr>);
    #[graph_cache]
    fn last(address: Ipv4Addr) -> u8 {
        traced();
        address.octets()[3]
    }
    #[graph_cache]
    fn total(peers: &Peers, other: Option<&Ipv4Addr>) -> u32 {
        traced();
        peers.0.iter().chain(other).map(|address| address.to_bits()).sum()
    }
    let [one, two] = [1, 2].map(Ipv4Addr::from_bits);
    assert_eq!(([one, two, one].map(last), traces()), ([1, 2, 1], 2));
    let calls = [(one, None), (two, None), (two, Some(&one)), (one, None)];
    assert_eq!((calls.map(|(peer, other)| total(&Peers(vec![peer]), other)), traces()), ([1, 2, 3, 1], 3));
}
