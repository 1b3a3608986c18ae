import pickle

import numpy as np
import pytest

import ctr
from ctr.errors import SettingError
from ctr.features import FeatureSettings
from ctr.model.spec import Spec
from ctr.training.job import Job


def test_survives_toml(tmp_path):
    spec = Spec().updated(
        {"columns": {"label": 'a "b"', "ignore": ["x"]}, "features.crosses": [["a", "b"]], "ffm.factors": 8}
    )
    for only_given, expected in ((True, spec), (False, Spec.of_model(spec.settings))):
        (tmp_path / "spec.toml").write_text(spec.to_toml(only_given))
        assert Spec.read(tmp_path / "spec.toml") == expected


def test_specs_that_are_equal_train_alike(ads):
    plain = Spec().updated({"members": ["ftrl"], "search": False})
    five = {"features.auto_crosses": 5}
    given, built = plain.updated(five), Spec(members=["ftrl"], search=False, features={"auto_crosses": 5})
    assert given == built
    crosses = [ctr.train(ads[0], spec, label="click").spec.features.crosses for spec in (given, built)]
    assert crosses[0] == crosses[1] != ()
    # Naming a default keeps training from changing it, so that is another spec.
    assert plain.updated({"features.auto_crosses": plain.features.auto_crosses}) != plain
    assert Spec().updated({"ftrl.alpha": Spec().ftrl.alpha}) != Spec()


def test_numpy_values_are_settings_too():
    spec = Spec().updated(
        {"ftrl.epochs": np.int64(2), "ftrl.l1": np.float32(0.5), "members": np.array(["ftrl"])}
    )
    assert spec == Spec().updated({"ftrl.epochs": 2, "ftrl.l1": 0.5, "members": ["ftrl"]})


def test_a_members_own_settings_do_not_leak_to_another_of_its_kind():
    spec = Spec().updated(
        {"members": ["ffm", "wide"], "wide": {"kind": "ffm", "factors": 16}, "ffm.step": 0.1}
    )
    assert (spec.ffm.factors, spec.ffm.step, spec.wide.factors, spec.wide.step) == (4, 0.1, 16, 0.2)


def test_a_table_keeps_its_members_own_defaults():
    assert Spec().updated({"ffm": {"step": 0.3}}).ffm.factors == Spec().ffm.factors != Spec().fm.factors


def test_a_given_setting_is_not_searched_even_at_its_default():
    default = {"alpha": Spec().ftrl.alpha}
    assert Job.of(Spec()).is_tunable("ftrl.alpha")
    for spec in (Spec().updated({"ftrl": default}), Spec(ftrl=default), Spec().with_epochs(2)):
        assert not Job.of(spec).is_tunable("ftrl.alpha")


def test_a_spec_is_a_value():
    spec = Spec(bags=1, ftrl={"l1": 2})
    assert pickle.loads(pickle.dumps(spec)) == spec == Spec().updated({"bags": 1, "ftrl.l1": 2})
    assert len({spec, Spec(bags=1, ftrl={"l1": 2}), Spec(ftrl={"l1": 2})}) == 2
    assert eval(repr(spec)) == spec
    with pytest.raises(AttributeError):
        spec.seed = 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ftrl.alhpa": 1}, "unknown setting 'ftrl.alhpa'; did you mean 'alpha'"),
        ({"member": ["ftrl"]}, "did you mean 'members'"),
        ({"members": ["ftlr"]}, "did you mean 'ftrl'"),
        ({"members": ["ftrl", "ftrl"]}, "each member once"),
        ({"members": []}, "each member once"),
        ({"members": "ftrl"}, "must be a list"),
        ({"ftrl": 3}, "must be a table"),
        ({"seed.x": 3}, "one value"),
        ({"ftrl.alpha": -1}, "ftrl.alpha must be at least"),
        ({"ftrl.alpha": float("nan")}, "finite"),
        ({"ftrl.epochs": 1.5}, "whole number"),
        ({"ftrl.epochs": True}, "whole number"),
        ({"negative_rate": 2}, "from 1e-06 to 1"),
        ({"memory": "lots"}, "such as 500MB"),
        ({"memory": "1MB"}, "at least 64MB"),
        ({"gbdt.kind": "forest"}, "cannot change"),
        ({"members": ["ftrl"], "ffm.step": 0.1}, "ffm.step is set, but the members are ftrl"),
        ({"members": ["ftrl"], "leaves.trees": 5}, "no learner takes leaves"),
        ({"members": ["ftrl"], "ftrl.inputs": "both"}, "add a tree member"),
        ({"members": ["ftrl"], "bags": 3}, "gbdt"),
        ({"members": ["ftrl"], "features.prior": 7}, "needs trees"),
        ({"members": ["fm"], "features.crosses": [["a", "b"]]}, "no member takes crosses"),
        ({"members": ["fm"], "features.auto_crosses": 5}, "no member takes crosses"),
        ({"members": ["ftrl"], "ftrl.leaf_alpha": 0.1}, "ftrl.leaf_alpha is set, but it needs trees"),
        ({"members": ["probit"], "probit.leaf_variance": 0.1}, "needs trees"),
        ({"members": ["forest"], "forest.learning_rate": 0.5}, "no use for it"),
        ({"members": ["gbdt"], "lock_free": True}, "needs an online member"),
        ({"members": ["wide"], "wide.factors": 8}, "needs a kind"),
        ({"members": ["wide"], "wide.kind": "fffm"}, "did you mean 'ffm'"),
        ({"members": ["a/b"], "a/b": {"kind": "fm"}}, "cannot be named"),
        ({"members": ["stack"], "stack.kind": "fm"}, "cannot be named"),
    ],
)
def test_a_misspelt_or_inapplicable_setting_is_an_error(settings, message):
    with pytest.raises(SettingError, match=message):
        Job.of(settings)


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "spec.toml").write_text("[ftrl\n")
    for name in ("spec.toml", "absent.toml"):
        with pytest.raises(SettingError, match=name):
            Spec.read(tmp_path / name)


def test_a_table_object_gives_only_the_settings_that_it_changes():
    spec = Spec(features=FeatureSettings(bins=8))
    assert spec == Spec(features={"bins": 8})
    assert Spec().updated({"features": FeatureSettings(bins=8)}) == spec


@pytest.mark.parametrize("members", [["ftrl"], ["fm"]])
def test_a_model_retrained_with_fewer_members_has_a_spec_that_trains_again(members, ads, tmp_path):
    rows = ads[0][:1500]
    settings = {"members": ["gbdt", "ftrl", "fm"], "search": False, "gbdt.trees": 5, "bags": 2}
    first = ctr.train(rows, settings | {"features.crosses": [["site", "device"]]}, label="click")
    second = ctr.train(rows, first.spec.updated({"members": members}))
    (tmp_path / "spec.toml").write_text(second.spec.to_toml())
    third = ctr.train(rows, Spec.read(tmp_path / "spec.toml"))
    assert third.predict(rows).tolist() == second.predict(rows).tolist()
