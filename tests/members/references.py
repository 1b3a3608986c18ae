"""Slow learners written from the papers, in float64. A row is a list of (field, slot, value)."""

import math
from collections import defaultdict
from itertools import combinations

import numpy as np
from scipy.special import expit, logit
from scipy.stats import norm

BIAS = "bias"


class FTRLReference:
    """McMahan et al. 2013, algorithm 1. The intercept is a feature without regularisation."""

    def __init__(self, settings, layout, _):
        self.s, self.layout = settings, layout
        self.z, self.n = defaultdict(float), defaultdict(float)

    def alpha(self, i):
        return self.s.leaf_alpha if i != BIAS and i < self.layout.leaf_slots else self.s.alpha

    def weight(self, i):
        l1, l2 = (0, 0) if i == BIAS else (self.s.l1, self.s.l2)
        if abs(self.z[i]) <= l1:
            return 0.0
        return -(self.z[i] - math.copysign(l1, self.z[i])) / (
            (self.s.beta + math.sqrt(self.n[i])) / self.alpha(i) + l2
        )

    def learn(self, row, label, weight):
        features = [(BIAS, 1.0), *((slot, x) for _, slot, x in row)]
        score = self.layout.base_logit + sum(self.weight(i) * x for i, x in features)
        for i, x in features if weight else ():
            g = weight * (expit(score) - label) * x
            shared = i != BIAS and not self.s.per_coordinate
            n = self.n[BIAS] if shared else self.n[i] + g * g
            sigma = (math.sqrt(n) - math.sqrt(self.n[i])) / self.alpha(i)
            self.z[i] += g - sigma * self.weight(i)
            self.n[i] = n
        return score


class FactorReference:
    """Juan et al. 2016, algorithm 1, pair by pair; with one field it is Rendle's FM."""

    def __init__(self, settings, layout, learner):
        self.s = settings
        self.v = learner.embeddings().astype(float)
        self.w = defaultdict(float, {BIAS: layout.base_logit})
        self.w_sum, self.v_sum = defaultdict(lambda: 1.0), defaultdict(lambda: 1.0)

    def learn(self, row, label, weight):
        row = [(field if self.v.shape[1] > 1 else 0, slot, x) for field, slot, x in row]
        linear = [(BIAS, 1.0), *((slot, x) for _, slot, x in row)]
        score = sum(self.w[i] * x for i, x in linear)
        slopes = defaultdict(lambda: np.zeros(self.v.shape[1:]))
        for (f1, j1, x1), (f2, j2, x2) in combinations(row, 2):
            score += self.v[j1, f2] @ self.v[j2, f1] * x1 * x2
            slopes[j1][f2] += self.v[j2, f1] * x1 * x2
            slopes[j2][f1] += self.v[j1, f2] * x1 * x2
        kappa = weight * (expit(score) - label)
        for i, x in linear:
            self.w_sum[i] += (kappa * x) ** 2
            self.w[i] -= self.s.linear_step * kappa * x / math.sqrt(self.w_sum[i])
        for _, j, _ in row:
            gradient = kappa * slopes[j]
            self.v_sum[j] += (gradient**2).sum()
            self.v[j] -= self.s.step / math.sqrt(self.v_sum[j]) * (gradient + weight * self.s.l2 * self.v[j])
        return score


class ProbitReference:
    """Graepel et al. 2010, equations 5 to 8, with beta = 1. It knows no row weights but 1."""

    def __init__(self, settings, layout, _):
        self.mean = defaultdict(float, {BIAS: norm.ppf(expit(layout.base_logit))})
        leaves = dict.fromkeys(range(layout.leaf_slots), settings.leaf_variance)
        self.variance = defaultdict(lambda: settings.variance, leaves)

    def learn(self, row, label, weight):
        assert weight == 1
        features = [(BIAS, 1.0), *((slot, x) for _, slot, x in row)]
        mean = sum(self.mean[i] * x for i, x in features)
        total = math.sqrt(1 + sum(self.variance[i] * x * x for i, x in features))
        y = 2 * label - 1
        t = y * mean / total
        v = norm.pdf(t) / norm.cdf(t)
        for i, x in features:
            self.mean[i] += y * x * self.variance[i] / total * v
            self.variance[i] *= 1 - x * x * self.variance[i] / total**2 * v * (v + t)
        return logit(norm.cdf(mean / total))
