//! Fusion definitions.

use gpu_jit::Result;
use gpu_jit::fusion::Fusion;
use gpu_jit::prelude::*;
use gpu_jit_tests::{assert_close, cpu, devices, tensor, values};

use crate::{assert_says, zeros};

fn scaled_rows(factor: f64) -> Fusion {
    let defined = Fusion::define(|fd| {
        let (x, bias) = (fd.define_tensor(2, DType::F32), fd.define_tensor(1, DType::F32));
        let y = fd.mul(fd.add(x, bias), fd.define_constant(factor));
        fd.add_output(y);
        fd.add_output(fd.sum(y, &[-1], false));
    });
    defined.unwrap()
}

#[test]
fn equal_definitions_share_an_id_and_their_plans() -> Result<()> {
    let (ours, theirs) = (scaled_rows(3.0), std::thread::spawn(|| scaled_rows(3.0)).join().unwrap());
    assert_eq!(ours.id(), theirs.id());
    let found = Fusion::from_id(ours.id()).unwrap();
    for (count, device) in (1..).zip(devices()) {
        for (fusion, [rows, columns]) in [(&ours, [2, 3]), (&theirs, [5, 7]), (&found, [4, 2])] {
            let x = tensor(&vec![1.0; rows * columns], [rows, columns], DType::F32, &device);
            let outputs = fusion.execute(&[&x, &tensor(&vec![0.5; columns], [columns], DType::F32, &device)])?;
            assert_eq!((outputs[0].shape(), values(&outputs[0])), (x.shape(), vec![4.5; rows * columns]));
            assert_eq!(values(&outputs[1]), vec![4.5 * columns as f64; rows]);
        }
        assert_eq!(found.builds(), count);
    }
    assert_eq!(Fusion::from_id(usize::MAX), None);
    Ok(())
}

#[test]
fn definitions_that_differ_in_anything_have_other_ids() {
    let constant = |number: gpu_jit::Operand| Fusion::define(|fd| fd.add_output(fd.define_constant(number)));
    let input = |rank, dtype| Fusion::define(|fd| fd.add_output(fd.define_tensor(rank, dtype)));
    let reduced =
        |axis, keepdim| Fusion::define(|fd| fd.add_output(fd.sum(fd.define_tensor(2, DType::F32), &[axis], keepdim)));
    let constants = [0.0.into(), (-0.0).into(), 0.into(), false.into(), f64::NAN.into()].map(constant);
    let others = [
        input(1, DType::F32),
        input(2, DType::F32),
        input(1, DType::F16),
        reduced(0, true),
        reduced(0, false),
        reduced(1, true),
    ];
    let ids: Vec<_> = constants.into_iter().chain(others).map(|fusion| fusion.unwrap().id()).collect();
    assert_eq!(ids.iter().collect::<std::collections::BTreeSet<_>>().len(), ids.len());
}

#[test]
fn a_definition_prints_as_the_rust_that_defines_it() -> Result<()> {
    macro_rules! with_text {
        ($code:expr) => {
            ($code?, stringify!($code))
        };
    }
    let (fusion, text) = with_text!(Fusion::define(|fd| {
        let t0 = fd.define_tensor(2, DType::BF16);
        let t1 = fd.define_scalar();
        let t2 = fd.define_constant(f64::from_bits(0xfff0000000000000));
        let t3 = fd.clamp(t0, t2, t1);
        let t4 = fd.size(t0, 1);
        let t5 = fd.define_constant(-1_i64);
        let t6 = fd.reshape(t3, &[t4, t5]);
        let t7 = fd.layer_norm(t6, None, None, 1e-5);
        let t8 = fd.var(t7, &[0], 0.0, true);
        fd.add_output(t8);
    }));
    let dense = |text: &str| text.split_whitespace().collect::<String>();
    assert_eq!(dense(&fusion.to_string()), dense(text));
    Ok(())
}

#[test]
fn scalars_and_sizes_come_with_each_execution() -> Result<()> {
    let fusion = Fusion::define(|fd| {
        let x = fd.define_tensor(2, DType::F32);
        let turned = fd.reshape(fd.mul(x, fd.define_scalar()), &[fd.size(x, 1), fd.define_constant(-1)]);
        fd.add_output(fd.div(turned, fd.size(x, 0)));
    })?;
    for (rows, factor) in [(2, 3.0), (5, -1.0)] {
        let x = tensor(&vec![1.0; rows * 3], [rows, 3], DType::F32, &cpu());
        let y = fusion.execute_with(&[&x], &[factor])?.remove(0);
        assert_eq!((y.shape(), y.dtype()), (&[3, rows][..], DType::F32));
        assert_close(&y, &vec![factor / rows as f64; rows * 3]);
    }
    assert_eq!(fusion.builds(), 1);
    Ok(())
}

#[test]
fn mistakes_are_errors() {
    let (fusion, x) = (scaled_rows(5.0), zeros(&[2, 3], DType::F32));
    let refused = |tensors: &[&Tensor], says: &[&str]| {
        let error = fusion.execute(tensors).unwrap_err();
        assert_says(&error, says);
        assert!(!error.to_string().contains(".rs"), "a line of the library is blamed: {error}");
    };
    refused(&[&x], &["takes 2 tensors, but was given 1"]);
    refused(&[&x, &x], &["tensor 1 must be f32 of rank 1, but is f32 of rank 2"]);
    refused(&[&x, &zeros(&[3], DType::I32)], &["is i32 of rank 1"]);
    refused(&[&x, &zeros(&[4], DType::F32)], &["add", "4 and 3"]);

    let wrong = Fusion::define(|fd| fd.add_output(fd.softmax(fd.define_tensor(2, DType::F32), 2))).unwrap();
    assert_says(&wrong.execute(&[&x]).unwrap_err(), &["`t1 = softmax(t0, 2)`", "axis 2"]);

    let mut stale = None;
    Fusion::define(|fd| stale = Some(fd.define_scalar())).unwrap();
    assert_says(&Fusion::define(|fd| _ = fd.cat(&[stale.unwrap()], 0)).unwrap_err(), &[file!(), "another definition"]);
}
