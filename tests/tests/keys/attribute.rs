//! Where the attribute goes, what it takes, and what a body may return.

use gpu_jit::prelude::*;
use gpu_jit::{Error, ErrorKind, cache};
use gpu_jit_tests::cpu;

use crate::{counting, read, refused, traced, traces, vector};

#[test]
fn results_have_the_shape_of_what_the_body_returns() {
    type Nested = (Value, [Value; 1], Vec<Value>, Option<Value>);
    #[gpu_jit(run)]
    fn nested(g: &Graph, x: &Tensor, count: i64) -> Nested {
        let x = g.input(x);
        (-x, [x * 3], (0..count).map(|n| x + n).collect(), (count > 0).then_some(x))
    }
    let x = vector(&[2.0], &cpu());
    let (first, [second], list, last) = nested(&x, 2).unwrap();
    let all: Vec<_> = [first, second].into_iter().chain(list).chain(last).flat_map(|one| read(Ok(one))).collect();
    assert_eq!(all, [-2.0, 6.0, 2.0, 3.0, 2.0]);
    assert!(matches!(nested(&x, 0).unwrap(), (_, _, list, None) if list.is_empty()));
}

#[test]
fn a_body_keeps_its_own_error_type_and_no_error_is_cached() {
    #[derive(Debug, PartialEq)]
    enum Mine {
        Negative,
        Theirs(ErrorKind),
    }
    impl From<Error> for Mine {
        fn from(error: Error) -> Self {
            Self::Theirs(error.kind())
        }
    }
    #[gpu_jit(run)]
    fn first(g: &Graph, x: &Tensor, count: i64) -> Result<Value, Mine> {
        traced();
        if count < 0 {
            return Err(Mine::Negative);
        }
        Ok(g.input(x).narrow(0, 0, count))
    }
    let x = counting([3], &cpu());
    for _ in 0..2 {
        assert_eq!(
            [-1, 4].map(|count| first(&x, count).unwrap_err()),
            [Mine::Negative, Mine::Theirs(ErrorKind::Graph)]
        );
        assert_eq!(first(&x, 2).unwrap().shape(), [2]);
    }
    assert_eq!(traces(), 5);
}

#[test]
fn a_mistake_in_a_body_names_its_line_its_operation_and_both_shapes() {
    const LINE: u32 = line!() + 3;
    #[gpu_jit(run)]
    fn product(g: &Graph, a: &Tensor, b: &Tensor) -> Value {
        let product = g.input(a).matmul(g.input(b));
        product.relu().reshape([77])
    }
    let result = product(&counting([2, 3], &cpu()), &counting([4, 5], &cpu()));
    refused(result, &[&format!("attribute.rs:{LINE}:"), "matmul", "[2, 3]", "[4, 5]"]);
}

#[test]
fn a_value_of_another_call_is_an_error() {
    thread_local!(static KEPT: std::cell::Cell<Option<Value>> = const { std::cell::Cell::new(None) });
    #[gpu_jit(run)]
    fn keeps(g: &Graph, x: &Tensor) -> Value {
        let x = g.input(x);
        x + KEPT.replace(Some(x)).unwrap_or(x)
    }
    assert_eq!(read(keeps(&vector(&[1.0], &cpu()))), [2.0]);
    refused(keeps(&counting([2], &cpu())), &["gone"]);
}

#[test]
fn it_goes_on_traits_generic_types_and_every_receiver() {
    trait Layer: CacheKey {
        fn step(&self) -> f64;

        #[gpu_jit(run)]
        fn forward(&self, g: &Graph, x: &Tensor) -> Value {
            g.input(x) + self.step()
        }
    }
    #[derive(CacheKey)]
    struct By<const N: u8>;
    impl<const N: u8> Layer for By<N> {
        fn step(&self) -> f64 {
            N.into()
        }
    }
    impl<const N: u8> By<N> {
        #[gpu_jit(run)]
        fn associated(g: &Graph, x: &Tensor) -> Value {
            g.input(x) + Self.step()
        }

        #[gpu_jit(run)]
        fn owned(self, x: Tensor, g: &Graph) -> Value {
            g.input(&x) + self.step()
        }

        #[gpu_jit(run)]
        fn shared(self: std::sync::Arc<Self>, g: &Graph, x: impl std::borrow::Borrow<Tensor> + CacheKey) -> Value {
            g.input(x.borrow()) + self.step()
        }
    }
    let x = vector(&[0.0], &cpu());
    let layers: [&dyn Layer; 2] = [&By::<1>, &By::<2>];
    assert_eq!(layers.map(|layer| read(layer.forward(&x))), [[1.0], [2.0]]);
    assert_eq!([By::<1>::associated(&x), By::<2>::associated(&x)].map(read), [[1.0], [2.0]]);
    assert_eq!([By::<1>.owned(x.clone()), std::sync::Arc::new(By::<2>).shared(&x)].map(read), [[1.0], [2.0]]);
}

#[test]
fn the_expansion_takes_none_of_the_users_names() {
    macro_rules! define {
        ($name:ident, $ty:ty) => {
            #[gpu_jit(run)]
            fn $name(g: &Graph, call: $ty, key: f32, result: f32, r#type: f32) -> Value {
                g.input(call) * key + result + r#type + CACHE + Function + Settings
            }
        };
    }
    const CACHE: f32 = 100.0;
    #[expect(non_upper_case_globals)]
    const Function: f32 = 1000.0;
    #[expect(non_upper_case_globals)]
    const Settings: f32 = 10000.0;
    define!(clash, &Tensor);
    assert_eq!(read(clash(&vector(&[1.0], &cpu()), 2.0, 3.0, 4.0)), [11109.0]);
}

#[test]
fn heur_says_where_candidates_come_from() {
    macro_rules! product {
        ($($settings:tt)*) => {{
            #[gpu_jit($($settings)*)]
            fn product(g: &Graph, x: &Tensor) -> [Value; 2] {
                let x = g.input(x);
                [x, x.matmul(x)]
            }
            product(&counting([64, 64], &cpu())).unwrap().0.steps()[0].clone()
        }};
    }
    let (plain, wide) = (product!(), product!(heur = [A, B], tf32));
    assert!(wide.candidates().len() > plain.candidates().len());
    let first = [plain, product!(heur = B), product!(heur = FALLBACK)].map(|step| step.chosen().mode());
    assert_eq!(first, [Heur::A, Heur::B, Heur::FALLBACK]);
}

#[test]
fn autotune_times_the_candidates() {
    #[gpu_jit(heur = B, autotune)]
    fn tuned(g: &Graph, x: &Tensor) -> [Value; 2] {
        let x = g.input(x);
        [x, x.matmul(x)]
    }
    assert!(tuned(&counting([64, 64], &cpu())).unwrap().0.steps()[0].chosen().time_ms().is_some());
}

#[test]
fn the_oldest_plan_goes_and_outlives_its_entry() {
    #[gpu_jit(capacity = 2)]
    fn shifted(g: &Graph, x: &Tensor, by: i32) -> [Value; 2] {
        traced();
        let x = g.input(x);
        [x, x + by]
    }
    let x = vector(&[0.0], &cpu());
    let (plan, [x_id, _]) = shifted(&x, 1).unwrap();
    let built = [2, 1, 3, 2, 1].map(|by| shifted(&x, by).map(|_| traces()).unwrap());
    assert_eq!(built, [2, 0, 1, 0, 1]);
    assert_eq!((cache::clear("shifted"), cache::find("shifted").unwrap().evictions), (1, 2));
    let on_another_thread = move || plan.bind().input(x_id, &x).run().map(|mut all| all.remove(0));
    assert_eq!(read(std::thread::spawn(on_another_thread).join().unwrap()), [1.0]);
}

#[test]
fn a_key_function_is_walked_in_place_of_the_arguments() {
    struct Model {
        weight: Tensor,
        hidden: Tensor,
    }
    fn key<'a>(model: &'a Model, x: &'a Tensor, label: &str, _: &bool) -> impl CacheKey + 'a {
        (&model.weight, x, label.len())
    }
    #[gpu_jit(run, key = key)]
    fn forward(g: &Graph, model: &Model, x: &Tensor, label: &str, sneak: bool) -> Value {
        traced();
        g.input(x) * g.input(if sneak { &model.hidden } else { &model.weight }) + label.len() as i64
    }
    let one = |value| vector(&[value], &cpu());
    for (weight, label, expected) in [(2.0, "a", (7.0, 1)), (5.0, "b", (16.0, 0)), (5.0, "bc", (17.0, 1))] {
        let model = Model { weight: one(weight), hidden: one(0.0) };
        assert_eq!((read(forward(&model, &one(3.0), label, false))[0], traces()), expected);
        refused(forward(&model, &one(3.0), "long", true), &["not among the arguments"]);
        traces();
    }
}

#[test]
fn the_crate_can_have_another_name() {
    mod renamed {
        pub use gpu_jit as jit;
    }
    #[derive(CacheKey)]
    #[cache_key(crate = renamed::jit)]
    struct Step(i32);
    #[gpu_jit(run, crate = renamed::jit)]
    fn stepped(g: &Graph, x: &Tensor, step: Step) -> Value {
        g.input(x) + step.0
    }
    assert_eq!(read(stepped(&vector(&[1.0], &cpu()), Step(2))), [3.0]);
}

#[test]
fn stacked_attributes_mean_one_cache_and_one_build() {
    #[graph_cache(capacity = 3)]
    #[gpu_jit(run)]
    fn stacked_over(g: &Graph, x: &Tensor) -> Value {
        traced();
        -g.input(x)
    }
    #[gpu_jit(run)]
    #[gpu_jit::graph_cache(capacity = 3)]
    fn stacked_under(g: &Graph, x: &Tensor) -> Value {
        traced();
        -g.input(x)
    }
    for value in [1.0, 2.0] {
        let x = vector(&[value], &cpu());
        assert_eq!([stacked_over(&x), stacked_under(&x)].map(read), [[-value]; 2]);
    }
    let caches = cache::list().into_iter().filter(|info| info.name.contains("::stacked_attributes_"));
    assert_eq!((caches.map(|info| (info.capacity, info.misses)).collect(), traces()), (vec![(3, 1); 2], 2));
}

#[test]
fn a_graph_that_is_already_built_is_not_built_again() {
    thread_local!(static BUILT: std::cell::OnceCell<Plan> = const { std::cell::OnceCell::new() });
    #[gpu_jit(heur = [A, B])]
    fn own(device: &Device) -> gpu_jit::Result<(Graph, [Value; 2])> {
        let g = Graph::new(device);
        let x = g.tensor("x", [2], [1]);
        let values = [x, x.exp()];
        let (plan, _) = g.build(values, &Options::new())?;
        BUILT.with(|built| _ = built.set(plan));
        Ok((g, values))
    }
    let (plan, _) = own(&cpu()).unwrap();
    assert!(BUILT.with(|built| built.get().unwrap().ptr_eq(&plan)));
}

#[test]
fn a_hit_allocates_nothing() {
    #[derive(CacheKey)]
    struct Model {
        weights: Vec<Tensor>,
        name: String,
    }
    #[gpu_jit(dynamic)]
    fn planned(g: &Graph, model: &Model, x: Host<f32>) -> [Value; 2] {
        let x = g.input(x);
        [x, x + model.name.len() as i64]
    }
    #[gpu_jit(run)]
    fn bump(g: &Graph, model: &Model, x: &mut Tensor, by: Runtime<f32>) {
        g.update(g.input(x), g.input(&model.weights[0]) + g.scalar(by));
    }
    let model = Model { weights: (0..300).map(|_| vector(&[1.0], &cpu())).collect(), name: "a model".into() };
    let mut x = vector(&[0.0], &cpu());
    let mut both = || {
        planned(&model, Host::new(&[1.0])).unwrap();
        bump(&model, &mut x, Runtime(2.0)).unwrap();
    };
    (0..2).for_each(|_| both());
    assert_eq!(allocation_counter::measure(both).count_total, 0);
    assert_eq!(read(Ok(x)), [3.0]);
}
