//! The operations that a definition records, each with its meaning on values.

use super::definition::Recorded;
use super::{Definition, Var};
use crate::{Attention, Axes, Conv, DType, Value};

/// Each row is a method's name and parameters, and what it gives once those are values.
macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident: $ty:ty),*) = $body:expr;)*) => {
        impl Definition {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self, $($parameter: $ty),*) -> Var {
                let arguments = [$($parameter.source(self)),*];
                $(let $parameter = $parameter.keep();)*
                self.record(stringify!($name), &arguments, move |_, values| {
                    $(let $parameter = $parameter(values);)*
                    Ok($body)
                })
            }
        )*}
    };
}

/// Methods that pass their parameters on to the `Value` method of the same name.
macro_rules! forwarded {
    ($parameters:tt: $($name:ident)*) => { $(forwarded!(@one $name $parameters);)* };
    (@one $name:ident ($($parameter:ident: $ty:ty),*)) => {
        operations! {
            #[doc = concat!("[`Value::", stringify!($name), "`].")]
            $name(x: Var $(, $parameter: $ty)*) = x.$name($($parameter),*);
        }
    };
}

forwarded!((): abs sign sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf);
forwarded!((): asin acos atan relu6 hardsigmoid logsigmoid selu);
forwarded!((slope: Var): leaky_relu);
forwarded!((alpha: f64): elu);
forwarded!((beta: f64, threshold: f64): softplus);
forwarded!((): floor ceil trunc round isnan isinf isfinite logical_not bitwise_not);
forwarded!((): relu gelu gelu_tanh silu sigmoid mish hardswish t);
forwarded!((other: Var): pow fmod remainder floor_divide trunc_divide atan2 minimum maximum eq ne lt le gt ge matmul);
forwarded!((other: Var): logical_and logical_or logical_xor);
forwarded!((other: Var): bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift);
forwarded!((if_true: Var, if_false: Var): where_);
forwarded!((min: Var, max: Var): clamp);
forwarded!((mask: Var, value: Var): masked_fill);
forwarded!((dtype: DType): to_dtype);
forwarded!((axis: i64): softmax log_softmax cumsum unsqueeze);
forwarded!((axes: &[i64]): permute squeeze flip);
forwarded!((first: i64, second: i64): transpose flatten);
forwarded!((shape: &[Var]): reshape expand);
forwarded!((axis: i64, start: Var, length: Var): narrow);
forwarded!((counts: &[i64], value: f64): pad);
forwarded!((diagonal: i64): tril triu);
forwarded!((axis: i64, index: Var): gather index_select);
forwarded!((axis: i64, index: Var, source: Var): scatter scatter_add);
forwarded!((table: Var): embedding);
forwarded!((weight: Var, bias: Option<Var>): linear);
forwarded!((weight: Option<Var>, bias: Option<Var>, eps: f64): layer_norm);
forwarded!((weight: Option<Var>, eps: f64): rms_norm);

fn over(axes: Vec<i64>, keepdim: bool) -> Axes {
    if keepdim { crate::keepdim(axes) } else { axes.into() }
}

macro_rules! reductions {
    ($($name:ident($($parameter:ident)?))*) => {
        operations! {$(
            #[doc = concat!("[`Value::", stringify!($name), "`].")]
            $name(x: Var, axes: &[i64], $($parameter: f64,)? keepdim: bool) = x.$name(over(axes, keepdim) $(, $parameter)?);
        )*}
    };
}
reductions!(sum() prod() mean() amax() amin() argmax() argmin() all() any() logsumexp() var(correction) std(correction));

operations! {
    /// `a + b`.
    add(a: Var, b: Var) = a + b;
    /// `a - b`.
    sub(a: Var, b: Var) = a - b;
    /// `a * b`.
    mul(a: Var, b: Var) = a * b;
    /// `a / b`.
    div(a: Var, b: Var) = a / b;
    /// `-x`.
    neg(x: Var) = -x;
    /// [`Value::cat`].
    cat(values: &[Var], axis: i64) = Value::cat(values, axis);
    /// [`Value::stack`].
    stack(values: &[Var], axis: i64) = Value::stack(values, axis);
    /// [`Value::conv2d`].
    conv2d(x: Var, weight: Var, bias: Option<Var>, stride: &[i64], padding: &[i64]) =
        x.conv2d(weight, Conv::new().bias(bias).stride(stride).padding(padding));
    /// [`Value::scaled_dot_product_attention`].
    scaled_dot_product_attention(q: Var, k: Var, v: Var, mask: Option<Var>, causal: bool) = {
        let options = Attention::new().mask(mask);
        q.scaled_dot_product_attention(k, v, if causal { options.causal() } else { options })
    };
}
