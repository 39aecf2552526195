/* The operations of the kernel IR. The polynomials are weighted minimax fits. What is rare, and all
   of f64, goes to the C library a lane at a time. */
#define INF __builtin_inff()
#define SIGN(x) ((vu32)(x) & 0x80000000)
#define WITH_SIGN(size, x) ((vf32)((vu32)(size) | SIGN(x)))
#define POLY(x, ...) ({ const f32 c_[] = {__VA_ARGS__}; vf32 x_ = (x), p_ = F(c_[0]); \
  UNROLLED for (unsigned i_ = 1; i_ < sizeof c_ / sizeof *c_; i_++) p_ = fmadd(p_, x_, F(c_[i_])); p_; })
#define MASK(comparison) CONVERT(comparison, vi32)

#define ARITHMETIC(T) \
  INLINE v##T add_##T(v##T a, v##T b) { return a + b; } \
  INLINE v##T mul_##T(v##T a, v##T b) { return a * b; } \
  INLINE v##T relu_##T(v##T x) { return select_##T(MASK(x < 0), splat_##T(0), x); }
#define INTEGER(T, U) ARITHMETIC(T) \
  INLINE v##T min_##T(v##T a, v##T b) { return select_##T(MASK(a < b), a, b); } \
  INLINE v##T max_##T(v##T a, v##T b) { return select_##T(MASK(a > b), a, b); } \
  INLINE v##T abs_##T(v##T x) { return select_##T(MASK(x < 0), -x, x); } \
  INLINE v##T shl_##T(v##T a, v##T b) { return (v##T)((v##U)a << ((v##U)b & 8 * sizeof(T) - 1)) & (v##T)((v##U)b < 8 * sizeof(T)); } \
  INLINE v##T shr_##T(v##T a, v##T b) { \
    return select_##T(MASK((v##U)b < 8 * sizeof(T)), a >> (v##T)((v##U)b & 8 * sizeof(T) - 1), a >> 8 * sizeof(T) - 1 >> 1); } \
  INLINE v##T div_##T(v##T a, v##T b) { return LANES(v##T, quotient(a[l], b[l])); } \
  INLINE v##T fmod_##T(v##T a, v##T b) { return LANES(v##T, b[l] ? a[l] - quotient(a[l], b[l]) * b[l] : 0); } \
  INLINE v##T pow_##T(v##T a, v##T b) { return LANES(v##T, power(a[l], b[l])); }

INLINE i64 quotient(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
APART i64 power(i64 base, i64 exponent) {
  i64 result = exponent >= 0 || base == 1 || base == -1;
  for (u64 bits = exponent; bits; bits >>= 1, base *= base) result *= bits & 1 ? base : 1;
  return result;
}
INTEGER(i32, u32) INTEGER(u32, u32) INTEGER(i64, u64) ARITHMETIC(f32) ARITHMETIC(f64)

/* A float as an integer: towards zero, saturating, and 0 for NaN. */
INLINE i64 saturated(f64 x, i64 low, i64 high) { return x != x ? 0 : x <= (f64)low ? low : x >= (f64)high ? high : (i64)x; }

INLINE vf32 max_f32(vf32 a, vf32 b) { return (vf32)((vi32)above(a, b) | (a != a)); }
INLINE vf32 min_f32(vf32 a, vf32 b) { return (vf32)((vi32)below(a, b) | (a != a)); }
INLINE vf64 max_f64(vf64 a, vf64 b) { return LANES(vf64, a[l] > b[l] || a[l] != a[l] ? a[l] : b[l]); }
INLINE vf64 min_f64(vf64 a, vf64 b) { return LANES(vf64, a[l] < b[l] || a[l] != a[l] ? a[l] : b[l]); }
INLINE vf32 abs_f32(vf32 x) { return (vf32)((vu32)x & 0x7fffffff); }

/* The low four bits as a number, less what is the same in every lane. Sixteen lanes hold all the results. */
INLINE vf32 nibble_less(vi32 bits, vf32 less) {
#ifdef AVX512
  return INSTRUCTION("vpermps", bits, CONVERT(IOTA, vf32) - less);
#else
  return CONVERT(bits & 15, vf32) - less;
#endif
}

/* The reduction of all lanes, in every lane. */
#define ACROSS(op, T, x) ({ v##T t_ = (x); \
  UNROLLED for (int half = W / 2; half; half /= 2) t_ = op##_##T(t_, (v##T)SHUFFLE((vi32)t_, (vi32)t_, IOTA ^ half)); \
  splat_##T(t_[0]); })
#define ACROSS_WIDE(op, T, x) ({ v##T x_ = (x), t_ = splat_##T(x_[0]); \
  for (int lane = 1; lane < W; lane++) t_ = op##_##T(t_, splat_##T(x_[lane])); t_; })

INLINE vf32 round_f32(vf32 x) {
  vf32 size = abs_f32(x);
  return WITH_SIGN(select_f32(size < 0x1p23f, size + 0x1p23f - 0x1p23f, size), x);
}
INLINE vf32 floor_f32(vf32 x) { vf32 r = round_f32(x); return select_f32(r > x, r - 1, r); }
INLINE vf32 ceil_f32(vf32 x) { return -floor_f32(-x); }
INLINE vf32 trunc_f32(vf32 x) { return WITH_SIGN(floor_f32(abs_f32(x)), x); }

INLINE vf32 sqrt_f32(vf32 x) {
#ifdef AVX2
  return __builtin_ia32_sqrtps256(x);
#elif defined(AVX512)
  __asm__("vsqrtps %0, %0" : "+v"(x));
  return x;
#else
  return LANES(vf32, __builtin_sqrtf(x[l]));
#endif
}
INLINE vf32 rsqrt_f32(vf32 x) { return 1 / sqrt_f32(x); }

/* Adding this leaves a float's nearest integer, plus f32's exponent bias, in its low bits. */
#define ROUNDER (0x1.8p23f + 127)
INLINE vf32 two_to(vf32 rounded) { return (vf32)((vu32)rounded << 23); }
INLINE vf32 expm1_near_0(vf32 r) {
  return fmadd(POLY(r, 0.00138147897f, 0.00836872868f, 0.0416683853f, 0.166665211f, 0.49999994f), r * r, r);
}
INLINE vf32 exp_fraction(vf32 x, vf32 n) { return expm1_near_0(fmadd(n, F(2.12194440e-4f), fmadd(n, F(-0.693359375f), x))) + 1; }
/* In two factors, so that subnormal results and overflow come out right. */
INLINE vf32 scaled(vf32 x, vf32 rounded) {
#ifdef AVX512
  return INSTRUCTION("vscalefps", x, rounded - ROUNDER);
#else
  vi32 n = (vi32)rounded - (vi32)F(ROUNDER - 254), half = n >> 1;
  return x * (vf32)(half << 23) * (vf32)(n - half << 23);
#endif
}
INLINE vf32 exp_f32(vf32 x) {
  x = below(F(89), above(F(-104), x));
  vf32 rounded = fmadd(x, F(1.44269504f), F(ROUNDER));
  return scaled(exp_fraction(x, rounded - ROUNDER), rounded);
}
INLINE vf32 exp2_f32(vf32 x) {
  x = below(F(129), above(F(-151), x));
  vf32 rounded = x + ROUNDER;
  return scaled(expm1_near_0((x - (rounded - ROUNDER)) * 0.693147181f) + 1, rounded);
}
INLINE vf32 expm1_f32(vf32 x) { return select_f32(abs_f32(x) < 0.346f, WITH_SIGN(abs_f32(expm1_near_0(x)), x), exp_f32(x) - 1); }

/* For x <= 128, where 0 will do for a subnormal result. */
INLINE vf32 exp2_flushed(vf32 x) {
  x = above(F(-127), x);
  vf32 rounded = x + ROUNDER;
  return POLY(x - (rounded - ROUNDER), 0.00132647657f, 0.00967151113f, 0.0555073358f, 0.240222424f, 0.693147004f, 1) * two_to(rounded);
}
INLINE vf32 one_plus_exp2(vf32 x) { return 1 + exp2_flushed(below(F(128), x)); }
INLINE vf32 sigmoid_f32(vf32 x) { return 1 / one_plus_exp2(x * -1.44269504f); }
INLINE vf32 silu_f32(vf32 x) { return x / one_plus_exp2(x * -1.44269504f); }
INLINE vf32 gelu_tanh_f32(vf32 x) { return x / one_plus_exp2(x * fmadd(x * x, F(-0.102943240f), F(-2.30220820f))); }
INLINE vf32 tanh_f32(vf32 x) {
  vf32 size = abs_f32(x), s = x * x;
  vf32 small = fmadd(POLY(s, -0.00571750337f, 0.0206510499f, -0.0537436642f, 0.133314937f, -0.333332837f) * s, size, size);
  return WITH_SIGN(select_f32(size < 0.625f, small, 1 - 2 / one_plus_exp2(size * 2.88539008f)), x);
}

/* The normal distribution's mass above a >= 0. The polynomial falls without limit, so large `a` gives 0. */
INLINE vf32 normal_tail(vf32 a) {
  return exp2_flushed(POLY(a, -9.39805659e-07f, 1.62574015e-05f, -7.61664196e-05f, -0.000397750351f, 0.00738919526f,
                           -0.0527039468f, -0.459148556f, -1.15111065f, -1));
}
INLINE vf32 gelu_f32(vf32 x) { vf32 tail = normal_tail(abs_f32(x)); return x * select_f32(x > 0, 1 - tail, tail); }
INLINE vf32 erf_f32(vf32 x) {
  vf32 size = abs_f32(x);
  vf32 small = size * POLY(x * x, -0.00065495976f, 0.0050874399f, -0.0268221088f, 0.112831429f, -0.376126051f, 1.12837911f);
  return WITH_SIGN(select_f32(size < 0.8f, small, 1 - 2 * normal_tail(size * 1.41421356f)), x);
}

/* scale * log(m) + unit * e, where x = m * 2^e and m is near 1. */
INLINE vf32 logarithm(vf32 x, f32 scale, f32 unit) {
  vi32 tiny = x < 0x1p-126f, bits = (vi32)select_f32(tiny, x * 0x1p24f, x), e = bits - 0x3f3504f3 >> 23;
  vf32 f = (vf32)(bits - (e << 23)) - 1;
  vf32 m = fmadd(POLY(f, -0.0786020756f, 0.128814042f, -0.131284043f, 0.141812146f, -0.166245967f, 0.200022861f,
                      -0.250008076f, 0.333333164f, -0.5f), f * f, f);
  vf32 result = fmadd(CONVERT(e - (tiny & 24), vf32), F(unit), m * scale);
  return select_f32(x > 0 & x < INF, result, select_f32(x == 0, F(-INF), (vf32)((vi32)x | (x < 0))));
}
INLINE vf32 log_f32(vf32 x) { return logarithm(x, 1, 0.693147181f); }
INLINE vf32 log2_f32(vf32 x) { return logarithm(x, 1.44269504f, 1); }
INLINE vf32 log1p_f32(vf32 x) {
  vf32 u = 1 + x, plain = log_f32(u);
  return select_f32(u == 1, x, select_f32(u > 0 & u < INF, plain + (x - (u - 1)) / u, plain));
}

#define BY_LANE(name, T, each) INLINE v##T name##_##T(v##T xs) { return LANES(v##T, ({ T x = xs[l]; each; })); }
#define LIBM(name) BY_LANE(name, f64, __builtin_##name(x))
#define LIBM_BOTH(name) LIBM(name) BY_LANE(name, f32, __builtin_##name##f(x))
#define LIBM_BINARY(name) \
  INLINE vf32 name##_f32(vf32 a, vf32 b) { return LANES(vf32, __builtin_##name##f(a[l], b[l])); } \
  INLINE vf64 name##_f64(vf64 a, vf64 b) { return LANES(vf64, __builtin_##name(a[l], b[l])); }
LIBM_BOTH(sin) LIBM_BOTH(cos) LIBM_BOTH(tan) LIBM_BINARY(pow) LIBM_BINARY(fmod) LIBM_BINARY(atan2)
LIBM(floor) LIBM(ceil) LIBM(trunc) LIBM(sqrt) LIBM(exp) LIBM(exp2) LIBM(expm1)
LIBM(log) LIBM(log2) LIBM(log1p) LIBM(tanh) LIBM(erf)
BY_LANE(abs, f64, __builtin_fabs(x))
BY_LANE(round, f64, __builtin_rint(x))
BY_LANE(rsqrt, f64, 1 / __builtin_sqrt(x))
BY_LANE(sigmoid, f64, 1 / (1 + __builtin_exp(-x)))
BY_LANE(silu, f64, x / (1 + __builtin_exp(-x)))
BY_LANE(gelu, f64, 0.5 * x * __builtin_erfc(x * -0.70710678118654752))
BY_LANE(gelu_tanh, f64, x / (1 + __builtin_exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))))
