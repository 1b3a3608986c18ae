import pytest

import ctr
from tests.online.news import KEYS, SHOWN, SMALL, news


@pytest.fixture(scope="package")
def log():
    return news(5000)


@pytest.fixture(scope="package")
def past(log):
    return log[: 3500 * SHOWN]


@pytest.fixture(scope="package")
def future(log):
    return log[3500 * SHOWN :]


def saved(folder, rows, settings):
    ctr.save(ctr.train(rows, SMALL | {"features.activity": KEYS} | settings, label="click"), folder / "m.ctr")
    return folder / "m.ctr"


@pytest.fixture(scope="package")
def model_file(past, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("news"), past, {})


@pytest.fixture(scope="package")
def slate_file(past, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("slates"), past, {"columns.slate": "request"})


@pytest.fixture
def model(model_file):
    return ctr.load(model_file)


@pytest.fixture
def slate_model(slate_file):
    return ctr.load(slate_file)


@pytest.fixture(params=["model_file", "slate_file"])
def either_file(request):
    return request.getfixturevalue(request.param)
