/* A band of queries against a block of keys at a time, with a running softmax. Lanes run along the
   queries, so keys and values are read where they lie and no step reduces across lanes. */
const i64 top = band * BAND, height = imin(BAND, queries - top);
const i64 seen = imin(keys, top + height + causal);
if (Q_IS_F32 && q_d == 1) transpose(query, BAND, q + top * q_m, q_m, depth, BAND, height);
else for (i64 d = 0; d < depth; d++) for (i64 i = 0; i < BAND; i++) query[d * BAND + i] = i < height ? get_T(q + (top + i) * q_m + d * q_d)[0] : 0;
for (i64 i = 0; i < (width + TILE_SLACK) * V; i++) sums[i] = F(0);
const i64 key_n = Q_IS_F32 ? k_n : depth, key_d = Q_IS_F32 ? k_d : 1;
const i64 value_n = Q_IS_F32 ? v_n : width, value_e = Q_IS_F32 ? v_e : 1;
for (i64 j = 0; j < BLOCK; j++) key_rows[j] = j * key_n;
for (i64 e = 0; e < width; e++) value_rows[e] = e * value_e;
vf32 peak[V], total[V];
EACH_TILE(1, V) peak[v] = F(-INF), total[v] = F(0);

for (i64 first = 0; first < seen; first += BLOCK) {
  const i64 count = imin(BLOCK, seen - first);
  const f32 *key = (const f32 *)(k + first * k_n), *value = (const f32 *)(values + first * v_n);
  if (!Q_IS_F32) {
    for (i64 j = 0; j < count; j++) {
      WIDEN(widened + j * depth, k + (first + j) * k_n, k_d, depth);
      WIDEN(widened + BLOCK * depth + j * width, values + (first + j) * v_n, v_e, width);
    }
    key = widened, value = widened + BLOCK * depth;
  }

  TILES(&(Product){(f32 *)scores, BAND, 0, key, key_rows, count, query, depth, key_d, 1});

  vf32 highest[V], kept[V], base[V], added[V];
  EACH_TILE(1, V) highest[v] = peak[v], added[v] = F(0);
  for (i64 j = 0; j < count; j++) EACH_TILE(1, V) {
    vf32 score = scores[j * V + v] * scale;
    const i64 row = top + v * W;
    if (HAS_MASK) {
      t_M part[W] = {0};
      if (mask_m) for (int l = 0; l < imin(W, queries - row); l++) part[l] = mask[(row + l) * mask_m + (first + j) * mask_n];
      score = MASKED(score, mask_m ? ld_M(part, W) : get_M(mask + (first + j) * mask_n));
    }
    if (first + j > row + causal) score = select_f32(ramp_test(row + causal - first - j, 1), score, F(-INF));
    scores[j * V + v] = score, highest[v] = above(score, highest[v]);
  }
  EACH_TILE(1, V) {
    base[v] = select_f32(highest[v] == -INF, F(0), highest[v]);
    kept[v] = exp2_flushed((peak[v] - base[v]) * 1.44269504f), peak[v] = highest[v];
  }
  for (i64 j = 0; j < count; j++) EACH_TILE(1, V) added[v] += scores[j * V + v] = exp2_flushed((scores[j * V + v] - base[v]) * 1.44269504f);
  EACH_TILE(1, V) total[v] = fmadd(total[v], kept[v], added[v]);

  if (first) for (i64 e = 0; e < width; e++) EACH_TILE(1, V) sums[e * V + v] *= kept[v];
  TILES(&(Product){(f32 *)sums, BAND, 1, value, value_rows, width, (f32 *)scores, count, value_n, 1});
}

EACH_TILE(1, V) total[v] = select_f32(total[v] == 0, F(0), 1 / total[v]);
for (i64 e = 0; e < width; e++) EACH_TILE(1, V) sums[e * V + v] *= total[v];
const i64 pitch = (width + W - 1) / W * W;
transpose(result, pitch, sums, BAND, height, width, width);
for (i64 i = 0; i < height; i++)
  for (i64 e = 0; e < width; e += W) st_O(out + (top + i) * out_m + e, ld_f32(result + i * pitch + e, W), imin(W, width - e));
