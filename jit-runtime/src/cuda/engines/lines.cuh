#ifndef GPU_JIT_LINES
#define GPU_JIT_LINES
namespace gpu_jit {
template <class T> struct Line {
  T* start;
  i64 stride, length;
  __device__ T* at(i64 i) const { return start + i * stride; }
};

template <class T, class O> INLINE void running_sum(const Line<const T>& x, const Line<O>& out) {
  decltype(widen(O())) sum = 0;
  _Pragma("unroll 4") for (i64 i = 0; i < x.length; i++) store(out.at(i), sum = add(sum, (decltype(sum))load(x.at(i))));
}

// Each round takes four neighbours a thread. A butterfly gives a thread the sum before it, and its warp's.
template <int THREADS, class T, class O> INLINE void scan(const Line<const T>& x, const Line<O>& out) {
  typedef decltype(widen(O())) C;
  __shared__ C warps[THREADS / 32];
  C carry = 0;
  _Pragma("unroll 1") for (i64 first = 0; first < x.length; first += 4 * THREADS) {
    const i64 own = first + 4 * threadIdx.x;
    C sums[4], total = 0, before = 0;
    UNROLL for (int l = 0; l < 4; l++) sums[l] = total = add(total, own + l < x.length ? (C)load(x.at(own + l)) : (C)0);
    UNROLL for (int far = 1; far < 32; far *= 2) {
      const C other = exchange(total, far);
      if (threadIdx.x & far) before = add(before, other);
      total = add(total, other);
    }
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
    __syncthreads();
    C round = 0;
    UNROLL for (int w = 0; w < THREADS / 32; w++) {
      if (w == threadIdx.x / 32) before = add(before, round);
      round = add(round, warps[w]);
    }
    UNROLL for (int l = 0; l < 4; l++) if (own + l < x.length) store(out.at(own + l), add(carry, add(before, sums[l])));
    carry = add(carry, round);
  }
}

template <bool ADD, class T> INLINE void scatter(const Line<const i64>& indices, const Line<const T>& source, const Line<T>& out) {
  _Pragma("unroll 4") for (i64 i = 0; i < indices.length; i++) {
    const i64 index = load(indices.at(i));
    const auto value = load(source.at(i));
    if ((u64)index < (u64)out.length) store(out.at(index), ADD ? add(load(out.at(index)), value) : value);
  }
}

// Whether `a` at `i` comes before `b` at `j`. NaN is greatest, and of equals the first comes first.
template <bool LARGEST, class C> INLINE bool precedes(C a, i64 i, C b, i64 j) {
  const bool above = a > b || (a != a && b == b), below = a < b || (b != b && a == a);
  return above == below ? i < j : above == LARGEST;
}

// An element and its place, which is negative where there is none.
template <bool LARGEST, class C> struct Best {
  C value;
  i64 place;
  __device__ void offer(C other, i64 at) {
    if (at >= 0 && (place < 0 || precedes<LARGEST>(other, at, value, place))) value = other, place = at;
  }
  __device__ void join_warp() {
    UNROLL for (int far = 1; far < 32; far *= 2) {
      const C other = exchange(value, far);
      offer(other, exchange(place, far));
    }
  }
};

// Each thread keeps the best of its own elements. After a pick, the winner's warp finds the winner its next.
template <int THREADS, bool LARGEST, class T>
INLINE void pick(const Line<const T>& x, const Line<T>& values, const Line<i64>& indices) {
  typedef Best<LARGEST, decltype(widen(T()))> B;
  __shared__ B warps[2][THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  B own = {0, -1};
  _Pragma("unroll 4") for (i64 i = threadIdx.x; i < x.length; i += THREADS) own.offer(load(x.at(i)), i);
  _Pragma("unroll 1") for (i64 k = 0; k < values.length; k++) {
    B best = own;
    best.join_warp();
    if (lane == 0) warps[k & 1][warp] = best;
    __syncthreads();
    best = warps[k & 1][lane % (THREADS / 32)];
    best.join_warp();
    if (threadIdx.x == 0) store(values.at(k), best.value), store(indices.at(k), best.place);
    const int winner = best.place % THREADS;
    if (winner / 32 != warp) continue;
    B next = {0, -1};
    for (i64 i = winner + lane * THREADS; i < x.length; i += 32 * THREADS) {
      const auto value = load(x.at(i));
      if (precedes<LARGEST>(best.value, best.place, value, i)) next.offer(value, i);
    }
    next.join_warp();
    if (threadIdx.x == winner) own = next;
  }
}

template <bool LARGEST, class T> INLINE void rank(const Line<const T>& x, const Line<T>& values, const Line<i64>& indices, i64 place) {
  const auto value = load(x.at(place));
  i64 before = 0;
  _Pragma("unroll 8") for (i64 i = 0; i < x.length; i++) before += precedes<LARGEST>(load(x.at(i)), i, value, place);
  if (before < values.length) store(values.at(before), value), store(indices.at(before), place);
}
}  // namespace gpu_jit
#endif
