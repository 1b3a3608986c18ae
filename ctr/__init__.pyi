from .errors import CTRError as CTRError
from .errors import DataError as DataError
from .errors import ModelFileError as ModelFileError
from .errors import SettingError as SettingError
from .estimators import Blender as Blender
from .estimators import CTRClassifier as CTRClassifier
from .estimators import FFMClassifier as FFMClassifier
from .estimators import FMClassifier as FMClassifier
from .estimators import FTRLClassifier as FTRLClassifier
from .estimators import LeafEncoder as LeafEncoder
from .estimators import NetClassifier as NetClassifier
from .estimators import ProbitClassifier as ProbitClassifier
from .evaluation import Evaluation as Evaluation
from .evaluation import evaluate as evaluate
from .evaluation.grouped import mrr as mrr
from .evaluation.grouped import ndcg as ndcg
from .model.compaction import compact as compact
from .model.model import Model as Model
from .model.spec import Spec as Spec
from .model.store import load as load
from .model.store import save as save
from .schema import ReadOptions as ReadOptions
from .training import blend as blend
from .training import train as train
from .training import train_folds as train_folds
from .training.checks.leaks import LeakWarning as LeakWarning

__version__: str
