"""Settings that no search chooses: those of an effort, the usual ones, and a sample's, scaled up."""

from ctr.errors import SettingError
from ctr.model.applicability import check_applicable
from ctr.model.plan import Plan
from ctr.model.settings import Settings
from ctr.training.job import Job

# About the passes that the search chooses on real logs of this many rows, by kind of member.
_USUAL_ROWS = 40_000
_USUAL_EPOCHS = {"ftrl": 3, "fm": 1, "ffm": 4, "probit": 2, "net": 2}
_QUICK_MEMBERS = {"members": ("gbdt", "ftrl", "ffm"), "ftrl.inputs": "raw"}
# Fewer trees that take longer steps.
_QUICK_BOOSTING = {"learning_rate": 0.15, "trees": 150}


def for_quick_run(settings: Settings, job: Job) -> Settings:
    """Return the settings without FM and the leaf trees, unless the user has given a setting of theirs.

    On splits of nine real logs that saved a fifth of the time, and cost at most 0.3%.
    """
    if not job.is_tunable("members"):
        return settings
    lean = settings.changed(job.tunable(_QUICK_MEMBERS))
    try:
        check_applicable(lean, job.overrides)
    except SettingError:
        return settings
    return lean


def with_shorter_tree_steps(settings: Settings, job: Job, plan: Plan) -> Settings:
    """Return the settings with shorter steps for boosted trees, if the effort pays for more of them.

    A large dense log keeps its steps: it takes hundreds of trees as it is, and its networks matter more.
    """
    if plan.added_members == job.thresholds.dense_members:
        return settings
    share = job.thresholds.tree_step_share
    changes = {}
    for name in settings.members:
        table = settings.of_member(name)
        if table.kind == "gbdt" and job.stops_early(name, settings):
            changes[name] = {"learning_rate": share * table.learning_rate}
    return settings.changed(job.tunable(changes))


def for_more_rows(settings: Settings, job: Job, growth: float) -> Settings:
    """Extrapolate settings that were tuned on a sample to `growth` times as many rows."""
    changes = {
        name: settings.kind_of(name).tuning.for_more_rows(settings.of_member(name), growth)
        for name in settings.members
    }
    return settings.changed(job.tunable(changes))


def usual_settings(settings: Settings, job: Job, plan: Plan) -> Settings:
    """Return the settings for a large log of which no sample is searched."""
    kinds = {name: settings.of_member(name).kind for name in settings.members}
    epochs = {name: {"epochs": _USUAL_EPOCHS[kind]} for name, kind in kinds.items() if kind in _USUAL_EPOCHS}
    settings = for_more_rows(settings.changed(job.tunable(epochs)), job, max(plan.rows / _USUAL_ROWS, 1))
    if job.thresholds.tries_settings:
        return settings
    return settings.changed(job.tunable({name: _QUICK_BOOSTING for name in kinds if kinds[name] == "gbdt"}))
