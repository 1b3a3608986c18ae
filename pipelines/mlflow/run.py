"""Log a model to MLflow with its settings and test metrics, and load it back.

    python pipelines/mlflow/run.py model.ctr test.csv

It needs `pip install mlflow`, and logs to the server or database that MLFLOW_TRACKING_URI names.
"""

import argparse
from pathlib import Path

import mlflow
import pandas as pd

import ctr
from ctr.evaluation import evaluate_model


def log_model(path: str, test: str) -> str:
    """Log a saved model in a new run, and return the model's URI."""
    model = ctr.load(path)
    result = evaluate_model(model, test)
    with mlflow.start_run():
        mlflow.log_params(pd.json_normalize(model.spec.to_dict()).iloc[0].to_dict())
        mlflow.log_metrics({name: metric.value for name, metric in result.metrics.items()})
        mlflow.set_tag("model_version", model.version)
        # No signature is logged: ctr checks the columns itself, and takes an id as a number or as text.
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(Path(__file__).with_name("model.py")),
            artifacts={"model": path},
            pip_requirements=[],  # ctr-stack is installed from its source, so MLflow cannot fetch it
            metadata={"ctr-stack": ctr.__version__},
        )
    return logged.model_uri


def load_model(uri: str) -> ctr.Model:
    """Return the whole model, which can rank, explain and go on learning."""
    (path,) = Path(mlflow.artifacts.download_artifacts(uri), "artifacts").iterdir()
    return ctr.load(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("test")
    options = parser.parse_args()

    uri = log_model(options.model, options.test)
    print(f"Logged {uri}")
    # Tools that know only MLflow score a frame like this. Reading it as text keeps long ids exact.
    rows = pd.read_csv(options.test, dtype=str, nrows=3)
    print("First scores:", *mlflow.pyfunc.load_model(uri).predict(rows))
    print("Loaded version", load_model(uri).version)


if __name__ == "__main__":
    main()
