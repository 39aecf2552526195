#[test]
#[ignore]
fn lab() {
    let device = gpu_jit_tests::cuda().unwrap();
    for line in std::fs::read_to_string(std::env::var("LAB").unwrap()).unwrap().lines().filter(|l| !l.is_empty()) {
        println!("=== {line}");
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let (mode, text) = line.split_once(' ').unwrap();
            let script = crate::script::Script::new(text);
            if mode.starts_with("sm_") {
                let (target, name) = mode.split_once(':').unwrap();
                let module = script.compile(target);
                module.save(format!("/tmp/cu/dump/{name}")).unwrap();
                println!("{module}\n{:?}", crate::cubin::frame_sizes(&module));
                return;
            }
            use gpu_jit::Heur::*;
            let plan = script.check(&device, &gpu_jit::Options::new().heur([A, B, FALLBACK]), |plan| match mode {
                "all" => {
                    let s = plan.steps().len() - 1;
                    plan.steps()[s]
                        .candidates()
                        .iter()
                        .enumerate()
                        .filter(|c| c.1.refusal().is_none())
                        .map(|c| plan.pick(s, c.0).unwrap())
                        .collect()
                }
                "gen" => vec![plan.filter(|c| c.engine() == "generated").unwrap()],
                _ => vec![plan.clone()],
            });
            println!("{plan}");
        }));
    }
}
