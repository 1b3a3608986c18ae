import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import ctr
from ctr.evaluation import recalibrate
from ctr.model.choosing import ChoiceRule

SCORES = np.array([0.02, 0.05, 0.03, 0.03])


@pytest.fixture
def call(market):
    rows = market.offered.head(market.ads).astype(object)
    rows = rows.where(rows.notna(), None)
    own = ["ad_id", "campaign", "price"]
    return rows.drop(columns=own).iloc[0].to_dict(), rows[own].to_dict("records")


def chance_by_definition(order, explore):
    left = sorted(range(len(SCORES)), key=lambda index: -SCORES[index])
    for index in order:
        if "epsilon" in explore:
            yield explore["epsilon"] / len(left) + (1 - explore["epsilon"]) * (index == left[0])
        else:
            weights = SCORES ** (1 / explore["temperature"])
            yield weights[index] / weights[left].sum()
        left.remove(index)


@pytest.mark.parametrize("explore", [{"epsilon": 0.4}, {"epsilon": 1}, {"temperature": 0.5}])
@pytest.mark.parametrize("top", [1, 3])
def test_propensities_are_the_frequencies_of_the_choices(explore, top):
    counts, reported = Counter(), {}
    for seed in range(20_000):
        choice = ChoiceRule.of(top=top, explore=explore, seed=seed).choose(SCORES, {}, [], "")
        counts[tuple(choice.order)] += 1
        reported[tuple(choice.order)] = choice.propensities
    assert set(counts) == set(itertools.permutations(range(len(SCORES)), top))
    for order, propensities in reported.items():
        np.testing.assert_allclose(propensities, list(chance_by_definition(order, explore)))
    expected = [20_000 * reported[order].prod() for order in counts]
    assert chisquare(list(counts.values()), expected).pvalue > 0.001


@given(
    st.lists(st.floats(0, 1e300), min_size=1, max_size=30),
    st.sampled_from([None, {"epsilon": 0.5}, {"temperature": 1e-6}, {"temperature": 1e6}]),
    st.integers(1, 40),
    st.text(),
)
def test_any_scores_give_distinct_choices_with_possible_chances(scores, explore, top, seed):
    choice = ChoiceRule.of(top=top, explore=explore, seed=seed).choose(np.array(scores), {}, [], "")
    assert len(set(choice.order)) == len(choice.propensities) == min(top, len(scores))
    assert ((choice.propensities > 0) & (choice.propensities <= 1)).all()


@given(st.lists(st.sampled_from([0.1, 0.2, 0.3]), max_size=100), st.integers(1, 100))
def test_of_equal_candidates_the_earlier_comes_first(scores, top):
    choice = ChoiceRule.of(top=top).choose(np.array(scores), {}, [], "")
    assert choice.order.tolist() == sorted(range(len(scores)), key=lambda index: -scores[index])[:top]


def test_candidates_go_by_probability_times_value(market, call):
    context, candidates = call
    probabilities = market.model.rank(context, candidates)
    bids = [3, 0, 1.5, 40, 1]
    with_bids = [candidate | {"bid": bid} for candidate, bid in zip(candidates[:-1], bids, strict=False)]
    choice = market.model.choose(context | {"bid": 1}, [*with_bids, candidates[-1]], value="bid", top=3)
    np.testing.assert_array_equal(choice.probabilities, probabilities)
    assert choice.order.tolist() == np.argsort(-probabilities * bids)[:3].tolist()
    assert choice.propensities.tolist() == [1, 1, 1]
    assert len(market.model.choose(context, [], value="bid", explore={"epsilon": 0.1}).order) == 0


def test_a_seed_repeats_a_choice_and_no_seed_does_not(market, call):
    def orders(**seed):
        return {tuple(market.model.choose(*call, explore={"epsilon": 1}, **seed).order) for _ in range(20)}

    assert len(orders(seed="request 7")) == 1
    assert len(orders()) > 1


def test_times_multiplies_two_models(market, call):
    choice = market.model.choose(*call, times=market.weak)
    np.testing.assert_allclose(choice.probabilities, market.model.rank(*call) * market.weak.rank(*call))
    assert choice.model_version == f"{market.model.version}*{market.weak.version}"


def test_the_version_survives_saving_and_changes_with_the_scores(market, tmp_path):
    ctr.save(market.model, tmp_path / "model.ctr")
    assert ctr.load(tmp_path / "model.ctr", scoring_only=True).version == market.model.version
    learned = market.model.copy()
    learned.learn(market.log.head(1))
    otherwise = market.model.copy()
    otherwise.learn(market.log.head(1).assign(click=1 - market.log.click[0]))
    ctr.save(learned, tmp_path / "model.ctr")
    assert ctr.load(tmp_path / "model.ctr", scoring_only=True).version == learned.version
    recalibrated = recalibrate(market.model, market.log)
    models = (market.model, market.weak, learned, otherwise, recalibrated, ctr.compact(market.model))
    assert len({model.version for model in models}) == len(models)


@pytest.mark.parametrize(
    "options",
    [
        {"top": 0}, {"top": 1.5}, {"top": True}, {"top": "3"}, {"value": 3}, {"seed": 0.5}, {"explore": 0.1},
        {"explore": {}}, {"explore": {"eps": 0.1}}, {"explore": {"epsilon": 0.1, "temperature": 1}},
        {"explore": {"epsilon": 1.1}}, {"explore": {"epsilon": np.nan}}, {"explore": {"temperature": 0}},
    ],
)  # fmt: skip
def test_a_bad_option_is_refused(market, call, options):
    with pytest.raises(ctr.SettingError, match="must be"):
        market.model.choose(*call, **options)


@pytest.mark.parametrize("bid", [-1, None, "dear", True, float("inf")])
def test_a_bad_value_is_refused_with_its_candidate(market, call, bid):
    context, candidates = call
    candidates[2]["bid"] = bid
    with pytest.raises(ctr.DataError, match="candidate 3: the value 'bid'"):
        market.model.choose(context | {"bid": 1}, candidates, value="bid")


def test_one_error_names_every_absent_field_where_it_belongs(market, call):
    context, candidates = call
    context["sites"] = context.pop("site")
    del context["device"], candidates[1]["price"], candidates[3]["price"], candidates[4]["ad_id"]
    with pytest.raises(ctr.DataError) as error:
        market.model.choose(context, candidates, value="bid")
    assert str(error.value) == (
        "neither the context nor any candidate has the fields 'site', 'device', 'bid'; "
        "candidates 2, 4: there is no field 'price'; candidate 5: there is no field 'ad_id'; "
        "for 'site', did you mean 'sites'?"
    )
