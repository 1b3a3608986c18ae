# What type checkers and editors see of the exports that __init__.py resolves on first use.

from ctr.errors import CTRError as CTRError
from ctr.errors import DataError as DataError
from ctr.errors import ModelFileError as ModelFileError
from ctr.errors import SettingError as SettingError
from ctr.estimators import Blender as Blender
from ctr.estimators import CTRClassifier as CTRClassifier
from ctr.estimators import FFMClassifier as FFMClassifier
from ctr.estimators import FMClassifier as FMClassifier
from ctr.estimators import FTRLClassifier as FTRLClassifier
from ctr.estimators import LeafEncoder as LeafEncoder
from ctr.estimators import ProbitClassifier as ProbitClassifier
from ctr.evaluation import Evaluation as Evaluation
from ctr.evaluation import evaluate as evaluate
from ctr.evaluation.grouped import mrr as mrr
from ctr.evaluation.grouped import ndcg as ndcg
from ctr.model import Model as Model
from ctr.schema import ReadOptions as ReadOptions
from ctr.spec import Spec as Spec
from ctr.store import load as load
from ctr.store import save as save
from ctr.training import train as train
from ctr.training import train_folds as train_folds
from ctr.training.leaks import LeakWarning as LeakWarning

__version__: str
