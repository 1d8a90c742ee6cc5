// The routers, which turn a token's logits into a weight for each expert. All but the chosen experts' are zero.

// Marks the `count` highest scores. Of equal scores, the first wins.
static void mark_best(const float* scores, int size, int count, bool* marked) {
  int best[count], found = 0;  // kept in order, the highest first
  for (int i = 0; i < size; ++i) {
    marked[i] = false;
    if (found == count && !(scores[i] > scores[best[count - 1]])) continue;
    int at = found < count ? found++ : count - 1;
    for (; at && scores[i] > scores[best[at - 1]]; --at) best[at] = best[at - 1];
    best[at] = i;
  }
  for (int i = 0; i < found; ++i) marked[best[i]] = true;
}

// Leaves only the groups whose two best scores sum highest to choose from.
static void close_groups(const Router* router, float* scores) {
  const int size = router->experts / router->groups;
  float sums[router->groups];
  bool open[router->groups];
  for (int group = 0; group < router->groups; ++group) {
    float first = -INFINITY, second = -INFINITY;
    for (const float* score = scores + group * size; score < scores + (group + 1) * size; ++score) {
      second = fmaxf(second, fminf(first, *score));
      first = fmaxf(first, *score);
    }
    sums[group] = first + second;
  }
  mark_best(sums, router->groups, router->active_groups, open);
  for (int e = 0; e < router->experts; ++e) scores[e] = open[e / size] ? scores[e] : -INFINITY;
}

static void route(const Op* op, const float* logits, float* weights) {
  const Router* router = &op->router;
  const int experts = router->experts;
  float scores[experts], largest = logits[0], spoilt = 0;
  for (int e = 0; e < experts; ++e) {
    largest = logits[e] > largest ? logits[e] : largest;
    spoilt += logits[e] * 0.0f;  // becomes NaN if a logit is not finite, which the choice would hide
  }
  for (int e = 0, left = experts; left > 0; e += LANES, left -= LANES) {
    const Floats x = load_some(logits + e, left);
    const Floats weight = router->sigmoid ? 1.0f / (1.0f + exponential(-x)) : exponential(x - largest);
    store_some(weights + e, weight, left);
    store_some(scores + e, router->sigmoid ? weight + load_some(op->y + e, left) : x, left);
  }
  if (router->groups > 1) close_groups(router, scores);
  bool chosen[experts];
  mark_best(scores, experts, router->active, chosen);

  float total = 1e-20f;
  for (int e = 0; e < experts; ++e) total += chosen[e] || !router->renormalise ? weights[e] : 0;
  const float factor = router->sigmoid && !router->renormalise ? 1 : 1 / total;
  for (int e = 0; e < experts; ++e) weights[e] = spoilt + (chosen[e] ? weights[e] * factor : 0);
}
