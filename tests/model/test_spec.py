import pytest

from ctr.errors import SettingError
from ctr.model.spec import Spec
from ctr.training.schedule import as_spec


def test_survives_toml(tmp_path):
    spec = Spec().updated(
        {"columns": {"label": 'a "b"', "ignore": ["x"]}, "features.crosses": [["a", "b"]], "ffm.factors": 8}
    )
    for only_given in (False, True):
        (tmp_path / "spec.toml").write_text(spec.to_toml(only_given))
        assert Spec.read(tmp_path / "spec.toml") == spec


def test_a_table_keeps_its_members_own_defaults():
    assert Spec().updated({"ffm": {"step": 0.3}}).ffm.factors == Spec().ffm.factors != Spec().fm.factors


def test_a_given_setting_is_not_searched_even_at_its_default():
    assert Spec().is_open("ftrl.alpha")
    assert not Spec().updated({"ftrl.alpha": Spec().ftrl.alpha}).is_open("ftrl.alpha")
    assert not Spec().with_epochs(2).is_open("ftrl.alpha")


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
        ({"members": ["ftrl"], "features.prior": 7}, "needs one of the members gbdt"),
        ({"members": ["fm"], "features.crosses": [["a", "b"]]}, "needs one of the members"),
    ],
)
def test_a_misspelt_or_inapplicable_setting_is_an_error(settings, message):
    with pytest.raises(SettingError, match=message):
        as_spec(settings)


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "spec.toml").write_text("[ftrl\n")
    for name in ("spec.toml", "absent.toml"):
        with pytest.raises(SettingError, match=name):
            Spec.read(tmp_path / name)
