"""`trainer privacy` against dp-accounting, published values and closed forms."""

import json
import math
import random

import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy.stats import norm
from support.programs import trainer


def ask(rate, steps, delta, **given):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    done = trainer("privacy", f"--sampling-rate={rate}", f"--steps={steps}", f"--delta={delta}", *flags, "--json")
    return json.loads(done.stdout)


def epsilon(rate, sigma, steps, delta):
    return ask(rate, steps, delta, noise_multiplier=sigma)["epsilon"]


def oracle(rate, sigma, steps, delta):
    step = privacy_loss_distribution.from_gaussian_mechanism(sigma, sampling_prob=rate)
    return step.self_compose(steps).get_epsilon_for_delta(delta)


@pytest.mark.parametrize(
    ("case", "published"),
    [
        ((0.01, 0.7, 120, 1e-5), 2.461238),  # TensorFlow Privacy's tests
        ((1, 0.7, 2, 1e-5), 10.122495),  # the same
        ((0.2, 0.5, 3, 0.15594), 1.0),  # dp-accounting's tests
        ((0.04, 1.5, 2249, 1e-5), 6.777396 - 0.01),  # Opacus's tests: an upper bound with an error of 0.01
    ],
)
def test_published_values(case, published):
    assert epsilon(*case) == pytest.approx(published, abs=1e-3)


def random_case(seed):
    draw = random.Random(seed)
    rate, sigma, steps, delta = (10 ** draw.uniform(*span) for span in [(-4, 0), (-0.1, 0.7), (0, 3.5), (-8, -2)])
    return rate, sigma, int(steps), delta


@pytest.mark.parametrize(
    "case",
    [(1e-5, 1, 10**6, 1e-8), (1e-4, 0.6, 10**6, 1e-7), (0.999, 3, 50, 0.5), (0.01, 50, 100, 1e-6), (1, 20, 500, 1e-6)]
    + [random_case(seed) for seed in range(12)],
)
def test_epsilon_agrees_with_dp_accounting_and_is_not_lower(case):
    assert -1e-4 < epsilon(*case) - oracle(*case) < 2e-3


@pytest.mark.parametrize(
    ("rate", "sigma", "delta"), [(0.5, 1, 1e-5), (1e-3, 0.4, 1e-9), (0.1, 2, 1e-30), (0.9, 0.1, 0.1)]
)
def test_one_step_keeps_to_its_exact_delta(rate, sigma, delta):
    def exact_delta(at):
        weight = math.expm1(at) + rate
        output = sigma**2 * math.log(weight / rate) + 0.5
        return rate * norm.sf((output - 1) / sigma) - weight * norm.sf(output / sigma)

    found = epsilon(rate, sigma, 1, delta)
    assert exact_delta(found) <= delta < exact_delta(found - 0.01)


@pytest.mark.parametrize("delta", [1e-10, 1e-30])
def test_many_steps_keep_their_precision_at_a_tiny_delta(delta):
    """At a rate of all but 1, the convolution must give what the closed form for a rate of 1 does."""
    assert 0 <= epsilon(1 - 1e-12, 100, 10**4, delta) - epsilon(1, 100, 10**4, delta) < 2e-3


@pytest.mark.parametrize("sigma", [1e-3, 1e-12, 1e-50])
def test_with_next_to_no_noise_each_draw_costs_its_whole_loss(sigma):
    """All five steps take the record with probability 1e-5, and four or more with 4.6e-4."""
    assert epsilon(0.1, sigma, 5, 1e-4) == pytest.approx(4 / (2 * sigma**2), rel=0.01)


def test_extremes_have_answers():
    assert epsilon(0.1, 1e300, 10, 1e-5) == 0
    assert epsilon(0.1, 1e-300, 10, 1e-5) is None
    assert 9e10 < epsilon(0.4, 1, 10**12, 1e-5) < 1e11
    assert ask(1e-9, 10, 1e-5, epsilon=1)["epsilon"] == 0


@pytest.mark.parametrize(("rate", "steps", "target"), [(0.01, 1000, 8), (0.2, 10, 0.5), (1, 3, 1), (1e-4, 10**6, 1)])
def test_calibration_returns_the_safe_end(rate, steps, target):
    found = ask(rate, steps, 1e-6, epsilon=target)
    assert found["epsilon"] == epsilon(rate, found["noise_multiplier"], steps, 1e-6) <= target
    assert target - 0.01 < oracle(rate, found["noise_multiplier"], steps, 1e-6) < target + 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sampling-rate": 64}, "--sampling-rate is 64; it must be above 0 and at most 1"),
        ({"sampling-rate": "nan"}, "--sampling-rate is nan"),
        ({"steps": 0}, "--steps is 0"),
        ({"delta": 0}, "--delta is 0"),
        ({"epsilon": -1}, "--epsilon is -1"),
        ({"epsilon": None}, "give either"),
        ({"noise-multiplier": 1}, "give either"),
    ],
)
def test_bad_questions_are_refused(change, message):
    flags = {"sampling-rate": 0.1, "steps": 5, "delta": 1e-5, "epsilon": 1} | change
    assert message in trainer("privacy", *(f"--{k}={v}" for k, v in flags.items() if v is not None), status=2).stderr
