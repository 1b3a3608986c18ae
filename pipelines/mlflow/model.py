"""The MLflow model that `run.py` logs. MLflow stores this file, so nothing is pickled."""

import mlflow

import ctr


class ClickModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.model = ctr.load(context.artifacts["model"], scoring_only=True)

    def predict(self, context, model_input, params=None):
        return self.model.predict(model_input)


mlflow.models.set_model(ClickModel())
