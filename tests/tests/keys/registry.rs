//! `#[graph_cache]`, the list of caches, and the cache as a type.

use gpu_jit::cache::{self, Cache};
use gpu_jit::prelude::*;
use gpu_jit_tests::cpu;

use crate::{alone, counting, refused, traced, traces};

#[test]
fn a_cached_function_keeps_values_and_no_errors() {
    #[graph_cache]
    fn parse(text: &str) -> Result<i32, std::num::ParseIntError> {
        traced();
        text.parse()
    }
    assert_eq!(["1", "2", "1", "x", "x"].map(|text| parse(text).ok()), [Some(1), Some(2), Some(1), None, None]);
    assert_eq!(traces(), 4);
}

#[test]
fn a_cached_function_cannot_read_the_data_that_its_key_leaves_out() {
    #[graph_cache]
    fn first(x: &Tensor) -> gpu_jit::Result<f32> {
        Ok(x.to_vec()?[0])
    }
    refused(first(&counting([2], &cpu())), &["data of `x`"]);
}

#[test]
fn a_method_is_listed_with_its_figures_and_cleared_by_name() {
    #[derive(CacheKey)]
    struct Meter<T>(T);
    impl<T: CacheKey> Meter<T> {
        #[gpu_jit(run, capacity = 2)]
        fn measure(&self, g: &Graph, x: &Tensor) -> Value {
            traced();
            -g.input(x)
        }
    }
    let call = |size| Meter(0u8).measure(&counting([size], &cpu())).unwrap();
    assert!(cache::find("Meter::measure").is_none());
    [1, 2, 2, 3, 3, 3, 3].into_iter().for_each(|size| drop(call(size)));
    let info = cache::list().into_iter().find(|info| info.name.ends_with("::Meter::measure")).unwrap();
    assert!(info.name.starts_with("keys::registry::") && !info.build_time.is_zero(), "{info}");
    assert_eq!((info.len, info.capacity, info.hits, info.misses, info.evictions), (2, 2, 4, 3, 1));
    assert_eq!((info.plans().len(), traces()), (2, 3));

    assert_eq!(["easure", "Meter::measure"].map(cache::clear), [0, 1]);
    assert_eq!(cache::find("measure").unwrap().len, 0);
    call(3);
    assert_eq!(traces(), 1);
}

#[test]
fn the_cache_is_a_bounded_map_that_is_listed_while_it_lives() {
    let squares = Cache::new("squares", 2);
    [(1, 0), (2, 4), (1, 1), (3, 9)].into_iter().for_each(|(key, value)| squares.insert(&key, value).unwrap());
    assert_eq!(([1, 2, 3].map(|key| squares.get(&key)), squares.len()), ([Some(1), None, Some(9)], 2));
    squares.insert(&1, -1).unwrap();
    assert_eq!(squares.get_or_build(&1, || Ok::<_, gpu_jit::Error>(0)).unwrap(), -1);
    assert_eq!(squares.get_or_build(&4, || Ok::<_, gpu_jit::Error>(16)).unwrap(), 16);
    cache::find("squares").unwrap().clear();
    assert!(squares.is_empty() && squares.get(&1).is_none());
    drop(squares);
    assert!(cache::find("squares").is_none());
}

#[test]
fn every_cache_is_cleared_at_once() {
    #[graph_cache]
    fn same(n: u8) -> u8 {
        traced();
        n
    }
    if alone("registry::every_cache_is_cleared_at_once", &[]).is_none() {
        let own = Cache::new("own", 1);
        own.insert(&1, same(1)).unwrap();
        cache::clear_all();
        assert_eq!((own.get(&1), same(1), traces()), (None, 1, 2));
    }
}
